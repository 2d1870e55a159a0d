"""Convolutions that use a faster algorithm where the device has one, and `nn.Conv2d.forward` elsewhere.

The algorithm is selected by shape, never by timing, so that a run is reproducible bit for bit.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables.models import winograd


class WinogradConv(nn.Conv2d):
    """A 3×3 convolution that uses the Winograd algorithm for the inputs on which it is faster."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        if winograd.is_faster(feature_maps, self.stride[0]):
            return winograd.convolve_3x3(feature_maps, self.weight.permute(0, 2, 3, 1).flatten(1, 2), self.stride[0])
        return super().forward(feature_maps)


class PointwiseConv(nn.Conv2d):
    """A 1×1 convolution computed as a matrix product in channels-last order, which has a faster backward pass."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        if not (winograd.is_cpu_full_precision(feature_maps) or (feature_maps.is_cuda and self.stride == (1, 1))):
            return super().forward(feature_maps)
        pixels = feature_maps.permute(0, 2, 3, 1)
        if self.stride != (1, 1):
            pixels = pixels[:, :: self.stride[0], :: self.stride[1]].contiguous()
        return F.linear(pixels, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class StemConv(nn.Conv2d):
    """A ResNet's first layer: 7×7, stride 2, on three channels, which are too few for a GPU's tensor cores."""

    def forward(self, feature_maps: Tensor) -> Tensor:
        if (
            feature_maps.is_cuda
            and torch.is_autocast_enabled("cuda")
            and not any(size % 2 for size in feature_maps.shape[2:])
        ):
            return self.convolve_folded(feature_maps.to(torch.get_autocast_dtype("cuda")))
        return super().forward(feature_maps)

    def convolve_folded(self, feature_maps: Tensor) -> Tensor:
        """Compute the same result as a 4×4 convolution with stride 1 on 16 channels."""
        return F.conv2d(_fold_pixels(feature_maps, (3, 3)), _fold_pixels(self.weight, (0, 1)), self.bias)


def _fold_pixels(feature_maps: Tensor, padding: tuple[int, int]) -> Tensor:
    """Pad to four channels and by `padding` along both axes, then move each 2×2 block into the channels."""
    padded = F.pad(feature_maps.permute(0, 2, 3, 1), (0, 1, *padding, *padding))
    blocks: Tensor = padded.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).transpose(2, 3)
    return blocks.flatten(3).permute(0, 3, 1, 2)


def convert_to_fast_convs(network: nn.Module) -> None:
    """Only the layers' classes change, so a checkpoint is the same on every device."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d:
            if winograd.is_supported(layer):
                layer.__class__ = WinogradConv
            elif (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1):
                layer.__class__ = PointwiseConv
            elif _is_stem(layer):
                layer.__class__ = StemConv


def _is_stem(conv: nn.Conv2d) -> bool:
    geometry = conv.in_channels, conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    return geometry == (3, (7, 7), (2, 2), (3, 3), (1, 1), 1) and conv.padding_mode == "zeros"
