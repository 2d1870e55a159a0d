import itertools
from copy import deepcopy
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.runs import build_spec
from trainables.models import winograd
from trainables.models.backbones import build_image_backbone, build_standard_network
from trainables.models.dense_conv import DenseConv, convert_to_dense_convs
from trainables.runtime.rng import fork_torch_rng


def get_reference_gradient(optimized, name, reference):
    """Return the reference layer's gradient, in the layout of the layer that replaced it."""
    gradient, layer = reference.get_parameter(name).grad, optimized.get_submodule(name.rpartition(".")[0])
    if not (isinstance(layer, DenseConv) and name.endswith("weight")):
        return gradient
    dropped_taps = [tap for tap in range(gradient[0, 0].numel()) if tap not in layer.retained_taps]
    assert not gradient.flatten(2)[:, :, dropped_taps].any()
    return gradient.flatten(2)[:, :, layer.retained_taps].transpose(1, 2)


# MobileNet has its activation inside the norm layer.
@pytest.mark.parametrize(("name", "image_size"), [("small", 16), ("resnet18", 32), ("mobilenetv3_small_050", 32)])
def test_single_pass_equals_reference_pass_per_view(name, image_size):
    spec = build_spec(backbone=name, image_size=image_size)
    optimized = build_image_backbone(spec.settings, None, spec.seed).double().train()
    with fork_torch_rng(spec.seed, "backbone"):
        reference = build_standard_network(spec.settings).double().train()
    generator = torch.Generator().manual_seed(0)
    views = [
        torch.rand(5, 3, image_size, image_size, dtype=torch.float64, generator=generator) * scale
        for scale in (1, 0.3, 0.7)
    ]
    weights = torch.randn(15, optimized.width, dtype=torch.float64, generator=generator)

    loss = (optimized(torch.cat(views), 3) * weights).square().mean()
    expected = (
        (torch.cat([reference((view - optimized.mean) / optimized.std) for view in views]) * weights).square().mean()
    )
    loss.backward()
    expected.backward()

    torch.testing.assert_close(loss, expected)
    for key, parameter in optimized.network.named_parameters():
        torch.testing.assert_close(parameter.grad, get_reference_gradient(optimized.network, key, reference))
    for key, buffer in reference.named_buffers():
        torch.testing.assert_close(optimized.network.get_buffer(key), buffer)
    torch.testing.assert_close(
        optimized.eval()(views[0]), reference.eval()((views[0] - optimized.mean) / optimized.std)
    )


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_float32_error_is_comparable_to_reference_network(name):
    """Rounding to float32 flips a few ReLUs, so the tolerance is relative to the unmodified network's error."""
    spec = build_spec(backbone=name, image_size=32)
    with fork_torch_rng(spec.seed, "backbone"):
        reference = build_standard_network(spec.settings).train()
        for key, parameter in reference.named_parameters():
            if not parameter.any() and key.endswith("weight"):  # timm initializes each block's last norm to zero
                nn.init.constant_(parameter, 0.3)
        images, weights = torch.rand(26, 3, 32, 32), torch.randn(26, reference.num_features)
    optimized, exact = (
        build_image_backbone(spec.settings, reference.state_dict(), spec.seed).train(),
        deepcopy(reference).double(),
    )
    views = ((images - optimized.mean) / optimized.std).chunk(2)

    with mock.patch.object(winograd, "convolve_3x3", wraps=winograd.convolve_3x3) as convolve:
        features = [
            optimized(images, 2),
            torch.cat([*map(reference, views)]),
            torch.cat([exact(v.double()) for v in views]),
        ]
    losses = [(output * weights).square().mean() for output in features]
    sum(losses).backward()

    def flatten_gradients(network):
        names = [key for key, _ in optimized.network.named_parameters()]
        if network is optimized:
            return torch.cat([optimized.network.get_parameter(key).grad.flatten() for key in names])
        return torch.cat([get_reference_gradient(optimized.network, key, network).flatten() for key in names])

    assert {call.args[0].shape[-1] for call in convolve.call_args_list} == {2, 4, 8}
    assert losses[0].item() == pytest.approx(losses[2].item(), rel=1e-5)
    optimized_error, reference_error = (
        (flatten_gradients(network) - flatten_gradients(exact)).norm() / flatten_gradients(exact).norm()
        for network in (optimized, reference)
    )
    assert optimized_error < max(3 * reference_error, 0.01)


def test_cached_backbone_is_unaffected_by_previous_run(tmp_path):
    settings = build_spec().settings
    save_file(state := build_standard_network(settings).state_dict(), path := tmp_path / "weights.safetensors")
    first = build_image_backbone(settings, path, 0).train()
    first(torch.rand(4, 3, 16, 16), 2)
    for parameter in first.parameters():
        parameter.detach().add_(1)
    torch.testing.assert_close(
        build_image_backbone(settings, path, 1).state_dict(),
        build_image_backbone(settings, state, 1).state_dict(),
        rtol=0,
        atol=0,
    )


def test_dense_conv_equals_conv2d_for_every_small_shape():
    replaced_count = 0
    for size, kernel, stride, padding, dilation in itertools.product(
        (1, 2, 3), (1, 2, 3, 5), (1, 2), (0, 1, 2), (1, 2)
    ):
        if size + 2 * padding < dilation * (kernel - 1) + 1:
            continue
        network = nn.Sequential(nn.Conv2d(3, 4, kernel, stride, padding, dilation, bias=size != 2))
        feature_maps = torch.randn(2, 3, size, size)
        expected = network(feature_maps)
        convert_to_dense_convs(network, feature_maps)
        replaced_count += isinstance(network[0], DenseConv)
        torch.testing.assert_close(network(feature_maps), expected)
    assert replaced_count > 20


def test_resnet18_at_32_pixels_drops_taps_that_overlap_only_padding():
    network = build_image_backbone(build_spec(backbone="resnet18", image_size=32).settings, None, 0).network
    assert network.layer4[1].conv2.retained_taps == [4]
    assert network.layer4[0].conv1.retained_taps == [4, 5, 7, 8]
    assert isinstance(network.layer2[1].conv1, nn.Conv2d)
