"""Convolutions as matrix products, for feature maps so small that most of the kernel overlaps only padding.

At 32 pixels, a ResNet's last two stages have 2×2 and 1×1 feature maps. Every output then depends on every input, so the
convolution is one matrix product, with 4/9 or 1/9 of the multiplications. Taps (kernel positions) that never overlap an
input are dropped: they affect no output and get no gradient from the loss.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.models import winograd


class DenseConv(nn.Module):
    """A convolution for one input size, as a matrix product."""

    def __init__(self, conv: nn.Conv2d, tap_indices: Tensor, output_size: int) -> None:
        super().__init__()
        self.output_size = output_size  # its height and width
        self.kernel_size = conv.kernel_size
        self.input_positions = (tap_indices[0] >= 0).nonzero().flatten().tolist()
        retained_taps, taps = tap_indices[:, self.input_positions].unique(return_inverse=True)
        self.retained_taps = retained_taps.tolist()  # the indices of the kernel's taps that `weight` contains
        self.weight = nn.Parameter(conv.weight.detach().flatten(2)[:, :, retained_taps].transpose(1, 2).contiguous())
        self.bias = conv.bias
        self.supports_winograd = winograd.is_supported(conv) and conv.stride == (1, 1) and output_size == 2
        self.taps: Tensor
        self.register_buffer("taps", taps.flatten(), persistent=False)

    def forward(self, feature_maps: Tensor) -> Tensor:
        if self.supports_winograd and winograd.is_faster(feature_maps):
            return winograd.convolve_3x3(feature_maps, self.weight)
        if self.supports_winograd and feature_maps.is_cuda:
            # All nine taps are stored, and cuDNN is faster than gathering them.
            return F.conv2d(feature_maps, self.weight.unflatten(1, (3, 3)).permute(0, 3, 1, 2), padding=1)
        pixels = feature_maps.permute(0, 2, 3, 1).flatten(1, 2)
        if len(self.input_positions) < pixels.shape[1]:
            pixels = torch.stack([pixels[:, position] for position in self.input_positions], 1)
        weight = self.weight if self.output_size == 1 else self.weight.index_select(1, self.taps)
        channels = len(weight)
        flat_output = F.linear(pixels.flatten(1), weight.view(channels * self.output_size**2, -1))
        result = flat_output.view(-1, channels, self.output_size, self.output_size)
        result = result.contiguous(memory_format=torch.channels_last)
        return result if self.bias is None else result + self.bias.to(result.dtype).view(-1, 1, 1)


def convert_to_dense_convs(network: nn.Module, example: Tensor) -> Tensor:
    """Replace each convolution that is dense at the size of `example` with a `DenseConv`. Return `network(example)`."""
    calls: dict[nn.Module, list[tuple[torch.Size, torch.Size]]] = {}

    def record_shapes(conv: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.setdefault(conv, []).append((inputs[0].shape[2:], output.shape[2:]))

    convs = {name: layer for name, layer in network.named_modules() if type(layer) is nn.Conv2d}
    hooks = [conv.register_forward_hook(record_shapes) for conv in convs.values()]
    with torch.no_grad():
        output: Tensor = network.eval()(example)
    for hook in hooks:
        hook.remove()
    for name, conv in convs.items():
        if len(calls.get(conv, [])) != 1 or conv.groups != 1 or conv.padding_mode != "zeros":
            continue
        input_shape, output_shape = calls[conv][0]
        if max(input_shape) <= 3 and output_shape[0] == output_shape[1]:
            tap_indices = _compute_tap_indices(conv, input_shape)
            if (tap_indices >= 0).any() and ((tap_indices >= 0) == (tap_indices[0] >= 0)).all():
                network.set_submodule(name, DenseConv(conv, tap_indices, output_shape[0]))
    return output


def build_standard_state_dict(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict with each `DenseConv` weight in the shape of `nn.Conv2d`. Dropped taps are zeros."""
    state = dict(module.state_dict())
    for name, layer in module.named_modules():
        if isinstance(layer, DenseConv):
            output_channels, _, input_channels = layer.weight.shape
            weight = layer.weight.new_zeros(output_channels, input_channels, *layer.kernel_size)
            weight.flatten(2)[:, :, layer.retained_taps] = layer.weight.detach().transpose(1, 2)
            state[f"{name}.weight"] = weight
    return state


def _compute_tap_indices(conv: nn.Conv2d, size: torch.Size) -> Tensor:
    """Return, for each output position and input position, the index of the tap that connects them, or -1.

    It is computed by convolving unit impulses with a kernel whose taps are numbered.
    """
    numbered_kernel = torch.arange(1.0, conv.weight[0, 0].numel() + 1).view(1, 1, *conv.kernel_size)
    impulses = torch.eye(size.numel()).view(-1, 1, *size)
    responses = F.conv2d(impulses, numbered_kernel, None, conv.stride, conv.padding, conv.dilation)
    return responses.flatten(1).T.round().long() - 1
