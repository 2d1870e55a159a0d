from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from trainables.models import winograd
from trainables.models.fast_conv import PointwiseConv, WinogradConv, convert_to_fast_convs


def compute_relative_error(actual, expected):
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7, 8, 14])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
def test_winograd_output_and_gradients_equal_direct_convolution(size, stride, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(winograd, "CHUNK_TILE_COUNT", 10)
    torch.manual_seed(size)
    image_count, input_channels, output_channels = np.random.default_rng(size).integers(1, 9, 3).tolist()
    feature_maps = torch.randn(image_count, input_channels, size, size, dtype=torch.float64, requires_grad=True)
    kernel = torch.randn(output_channels, input_channels, 3, 3, dtype=torch.float64, requires_grad=True)

    actual = winograd.convolve_3x3(feature_maps.to(dtype), kernel.to(dtype).permute(0, 2, 3, 1).flatten(1, 2), stride)
    expected = F.conv2d(feature_maps, kernel, stride=stride, padding=1)
    weights = torch.randn_like(expected)

    assert compute_relative_error(actual, expected) < tolerance
    gradients = [torch.autograd.grad((output * weights).sum(), [feature_maps, kernel]) for output in (actual, expected)]
    assert max(map(compute_relative_error, *gradients)) < tolerance


@pytest.mark.parametrize("seed", range(40))
def test_fast_conv_equals_conv2d_for_random_geometry(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    kernel, is_common_geometry = int(rng.choice([1, 3])), seed % 2 == 0
    options = {"stride": int(rng.integers(1, 3)), "padding": kernel // 2, "bias": bool(rng.random() < 0.3)}
    if not is_common_geometry:
        options |= {"padding": int(rng.integers(3)), "groups": int(rng.integers(1, 3))}
        options |= {"dilation": int(rng.integers(1, 3)), "padding_mode": rng.choice(["zeros", "reflect"])}
    reference = nn.Conv2d(64, 8, kernel, **options)
    convert_to_fast_convs(fast_conv := deepcopy(reference))
    height = int(rng.integers(5, 10))
    feature_maps = torch.randn(24, 64, height, height + int(rng.random() < 0.2), requires_grad=True)

    results = [layer(feature_maps) for layer in (fast_conv, reference)]

    assert compute_relative_error(*results) < 1e-5
    gradients = [
        torch.autograd.grad(result.square().sum(), [feature_maps, *layer.parameters()])
        for result, layer in zip(results, (fast_conv, reference), strict=True)
    ]
    assert max(map(compute_relative_error, *gradients)) < 1e-5


@pytest.mark.parametrize(("kernel", "conv_class"), [(3, WinogradConv), (1, PointwiseConv)])
def test_fast_conv_equals_conv2d_exactly_in_bfloat16(kernel, conv_class):
    reference, feature_maps = nn.Conv2d(64, 8, kernel, padding=kernel // 2, bias=False), torch.randn(24, 64, 4, 4)
    convert_to_fast_convs(fast_conv := deepcopy(reference))
    assert type(fast_conv) is conv_class
    assert winograd.is_faster(feature_maps)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fast_conv(feature_maps), reference(feature_maps))


@pytest.mark.parametrize("size", [(8, 8), (32, 14)])
def test_folded_stem_equals_conv2d(size):
    reference = nn.Conv2d(3, 5, 7, 2, 3).double()
    convert_to_fast_convs(stem := deepcopy(reference))
    images, results = torch.randn(2, 3, *size, dtype=torch.float64, requires_grad=True), []
    for layer, convolve in ((stem, stem.convolve_folded), (reference, reference)):
        output = convolve(images)
        results.append([output, *torch.autograd.grad(output.sin().sum(), [images, *layer.parameters()])])
    torch.testing.assert_close(*results)
