"""A DCGAN that learns to generate the mined negatives. It is the only model with a separate training loop."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.runtime.device import upload_array
from trainables.runtime.rng import create_rng

LATENT_SIZE, GAN_BATCH_SIZE = 100, 128


def _list_channel_counts(resolution: int) -> list[int]:
    """Return the channel counts of the hidden layers, starting with the 4×4 feature map."""
    return [512, 256, 128, 64] if resolution == 64 else [128, 64, 32]


def _build_batch_norm(channels: int) -> nn.Module:
    # With no running statistics, the networks are the same in training and evaluation mode.
    return nn.BatchNorm2d(channels, track_running_stats=False)


def _build_initialized_network(layers: list[nn.Module]) -> nn.Sequential:
    for layer in layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.BatchNorm2d):
            nn.init.normal_(layer.weight, float(isinstance(layer, nn.BatchNorm2d)), 0.02)
    return nn.Sequential(*layers)


def _resize_images(images: Tensor, image_size: int) -> Tensor:
    return F.interpolate(images, image_size, mode="bilinear", antialias=image_size < images.shape[-1])


class Generator(nn.Module):
    """The DCGAN generator. Its resolution is 32 pixels if `image_size` is at most 32, and otherwise 64."""

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.image_size, self.resolution = image_size, 32 if image_size <= 32 else 64
        layers: list[nn.Module] = []
        input_channels = LATENT_SIZE
        for width in _list_channel_counts(self.resolution):
            stride, padding = (1, 0) if input_channels == LATENT_SIZE else (2, 1)
            layers += [
                nn.ConvTranspose2d(input_channels, width, 4, stride, padding, bias=False),
                _build_batch_norm(width),
                nn.ReLU(),
            ]
            input_channels = width
        self.layers = _build_initialized_network(
            [*layers, nn.ConvTranspose2d(input_channels, 3, 4, 2, 1, bias=False), nn.Tanh()]
        )

    def forward(self, noise: Tensor) -> Tensor:
        """Return images with values from 0 to 1, at `resolution`."""
        return torch.add(self.layers(noise[..., None, None]), 1) / 2

    def generate_images(self, noise: Tensor) -> Tensor:
        """Return images resized to `image_size`, the input size of the backbone."""
        return _resize_images(self(noise), self.image_size)


def _build_discriminator(resolution: int) -> nn.Module:
    layers: list[nn.Module] = []
    input_channels = 3
    for width in reversed(_list_channel_counts(resolution)):
        layers.append(nn.Conv2d(input_channels, width, 4, 2, 1, bias=False))
        if input_channels != 3:  # DCGAN has no batch norm after the first layer
            layers.append(_build_batch_norm(width))
        layers.append(nn.LeakyReLU(0.2))
        input_channels = width
    return _build_initialized_network([*layers, nn.Conv2d(input_channels, 1, 4, bias=False), nn.Flatten(0)])


class GAN(nn.Module):
    """A generator and a discriminator. Adam's moments and the step count are buffers, so training can resume."""

    done: Tensor  # the number of completed steps; the name is a key in checkpoints

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.generator = Generator(image_size)
        self.discriminator = _build_discriminator(self.generator.resolution)
        self.register_buffer("done", torch.zeros((), dtype=torch.int64))
        for index, parameter in enumerate(self.requires_grad_(False).parameters()):
            self.register_buffer(f"moments{index}", torch.zeros(2, *parameter.shape))

    def fit_images(
        self, batches: Iterable[Tensor], extra_terms: Callable[[Tensor], dict[str, Tensor]], steps: int, seed: int
    ) -> Iterator[None]:
        """Train on the images in `batches`, of any number, and yield after each step. Only the GAN gets gradients.

        The generator's loss is −log D(fake), plus the `extra_terms` of the generated images at the backbone's size.
        """
        generator, first_step = self.requires_grad_(True).generator, int(self.done)
        real_images = torch.cat([_resize_images(batch, generator.resolution) for batch in batches])
        adam = torch.optim.Adam(self.parameters(), 2e-4, (0.5, 0.999), fused=True)
        for index, parameter in enumerate(self.parameters()):
            mean, square = self.get_buffer(f"moments{index}")
            adam.state[parameter] = {"step": self.done.float(), "exp_avg": mean, "exp_avg_sq": square}

        def update_network(network: nn.Module, loss: Tensor) -> None:
            loss.backward(inputs=list(network.parameters()))
            adam.step()  # skips the other network, which has no gradients
            adam.zero_grad()

        def compute_real_logits(images: Tensor) -> Tensor:
            logits: Tensor = self.discriminator(2 * images - 1)
            return logits

        for step in range(first_step, steps):
            rng = create_rng(seed, "gan", step)
            indices = rng.integers(len(real_images), size=GAN_BATCH_SIZE)
            real_batch = real_images[upload_array(indices, real_images.device)]
            noise = rng.standard_normal((GAN_BATCH_SIZE, LATENT_SIZE), np.float32)
            fake_batch = generator(upload_array(noise, real_images.device))
            real_loss = F.softplus(-compute_real_logits(real_batch)).mean()
            fake_loss = F.softplus(compute_real_logits(fake_batch.detach())).mean()
            update_network(self.discriminator, real_loss + fake_loss)
            terms = extra_terms(_resize_images(fake_batch, generator.image_size))
            update_network(generator, F.softplus(-compute_real_logits(fake_batch)).mean() + sum(terms.values()))
            self.done += 1
            yield
        self.requires_grad_(False)
