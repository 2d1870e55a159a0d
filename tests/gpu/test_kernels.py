"""The Triton kernels compared with PyTorch's layers in float64. With no GPU, Triton's interpreter runs them."""

import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn

from tests.runs import build_spec
from trainables.kernels import validation
from trainables.loaders.augmentation import apply_train_transform, sample_transform_params
from trainables.models.backbones import ImageBackbone
from trainables.models.view_norm import NormOptions, apply_norm_and_relu, convert_to_view_norm
from trainables.runtime.device import DeviceConfig, upload_arrays
from trainables.settings import TrainingSettings
from trainables.training.trainer import build_trainer

batch_norm = pytest.importorskip("trainables.kernels.batch_norm", reason="Triton is not installed")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
NORM_VARIANTS = ["norm_only", "relu", "residual"]


@pytest.fixture(autouse=True)
def kernel_launches(monkeypatch):
    """The input shape of each forward launch of the fused batch norm, except those of its validation."""
    monkeypatch.setattr(validation, "_failures", [])
    monkeypatch.setattr(validation, "_valid_keys", set())
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    shapes, launch_forward = [], batch_norm.launch_forward

    def record_launch(layer, x, *arguments):
        if "forward" in vars(layer):
            shapes.append(x.shape)
        return launch_forward(layer, x, *arguments)

    monkeypatch.setattr(batch_norm, "launch_forward", record_launch)
    return shapes


def assert_close(actual, expected, tolerance):
    for index, (result, reference) in enumerate(zip(actual, expected, strict=True)):
        assert torch.dist(result.double(), reference.double()) <= tolerance * reference.double().norm() + 1e-7, index


def compare_norm_with_float64(shape, view_count, variant):
    layer = nn.BatchNorm2d(shape[1], momentum=0.3, device=DEVICE)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    reference, options = deepcopy(layer).double(), NormOptions(view_count, is_fused=True)
    convert_to_view_norm(layer, options)
    x, residual, first_gradient, second_gradient = torch.randn((4, *shape), device=DEVICE)
    x = 2 * x + 30  # a naive variance would cancel
    results = []
    for module, dtype in ((layer, torch.float32), (reference, torch.float64)):
        inputs = [tensor.to(dtype).requires_grad_() for tensor in (x, residual)][: 1 + (variant == "residual")]
        if module is reference:
            y = torch.cat([module(view) for view in inputs[0].chunk(view_count)]) + sum(inputs[1:])
            outputs = [y if variant == "norm_only" else y * (results[0][0] > 0)] * 2
        else:
            outputs = (
                [module(inputs[0])] * 2 if variant == "norm_only" else apply_norm_and_relu(module, options, *inputs)
            )
        loss = (outputs[0] * first_gradient + outputs[1] * second_gradient).sum()
        results.append([outputs[0], *torch.autograd.grad(loss, [*inputs, *module.parameters()]), *module.buffers()])
    assert_close(*results, 1e-4)
    assert_close(results[0][:1], [y if variant == "norm_only" else y.relu()], 1e-4)


@pytest.mark.parametrize("variant", NORM_VARIANTS)
@pytest.mark.parametrize("launch_count", [1, 2, 3])
def test_batch_norm_matches_float64_on_random_shapes(launch_count, variant, kernel_launches, monkeypatch):
    monkeypatch.setattr(batch_norm, "SINGLE_LAUNCH_MAX_ROWS", 10**6 if launch_count == 1 else 0)
    monkeypatch.setattr(batch_norm, "TWO_LAUNCH_MAX_ROWS", 10**6 if launch_count == 2 else 0)
    monkeypatch.setattr(batch_norm, "MIN_ROWS_PER_SPLIT", 10)
    rng = np.random.default_rng([launch_count, NORM_VARIANTS.index(variant)])
    for view_count in (1, 3):
        batch_size, channel_count, height, width = rng.integers([3, 1, 1, 1], [9, 90, 8, 8]).tolist()
        compare_norm_with_float64((view_count * batch_size, channel_count, height, width), view_count, variant)
    assert len(kernel_launches) == 2


@pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no GPU")
@pytest.mark.parametrize("shape", [(108, 64, 56, 56), (108, 1024, 14, 14), (108, 256, 8, 8), (108, 2048, 1, 1)])
def test_batch_norm_matches_float64_at_the_shapes_of_resnet50(shape, kernel_launches):
    compare_norm_with_float64(shape, 3, "residual")
    assert kernel_launches == [shape]


def build_network(name):
    if name == "bottleneck":
        return timm.models.ResNet(timm.models.resnet.Bottleneck, (2, 1, 1, 1), 0, channels=(4, 4, 8, 8))
    if name == "attention":
        block_args = {"attn_layer": "se"}
        return timm.models.ResNet(timm.models.resnet.BasicBlock, (1,) * 4, 0, channels=(16,) * 4, block_args=block_args)
    if name == "norm_act":
        return nn.Sequential(
            nn.Conv2d(3, 8, 3, bias=False), timm.layers.BatchNormAct2d(8, act_layer=nn.SiLU), nn.Flatten()
        )
    return timm.models.ResNet(timm.models.resnet.BasicBlock, (2, 1, 1, 1), 0, channels=(8,) * 4)


def compare_backbone_with_float64(name, prepare_network=lambda network: None, *, create_graph=False):
    network = build_network(name).to(DEVICE)
    for parameter in network.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.5, 1)
    reference = deepcopy(network).double()
    backbone = ImageBackbone(network, 0, pretrained=False, mean=[0.0] * 3, std=[1.0] * 3).to(DEVICE)
    backbone.norm_options.is_fused = True
    images, results = torch.rand(12, 3, 16, 16, device=DEVICE), []
    for module in (network, reference):
        prepare_network(module)
        is_fused = module is network
        features = backbone(images, 2) if is_fused else torch.cat([module(view) for view in images.double().chunk(2)])
        gradients = torch.autograd.grad(features.sin().sum(), list(module.parameters()), create_graph=create_graph)
        if create_graph:
            penalty = sum(gradient.square().sum() for gradient in gradients)
            gradients = torch.autograd.grad(penalty, list(module.parameters()))
        results.append([features, torch.cat([gradient.flatten() for gradient in gradients]), *module.buffers()])
    assert_close(*results, 1e-3)
    return sum(isinstance(module, nn.BatchNorm2d) and module.training for module in network.modules())


@pytest.mark.parametrize("name", ["basic", "bottleneck", "attention", "norm_act"])
def test_fused_backbone_matches_one_float64_pass_per_view(name, kernel_launches):
    assert compare_backbone_with_float64(name) == len(kernel_launches)


def test_fused_resnet_respects_hooks_and_frozen_norms(kernel_launches):
    def prepare_network(network):
        network.layer1[0].act1.register_forward_hook(lambda module, inputs, output: output + 1)
        network.layer2[0].bn1.eval()

    assert compare_backbone_with_float64("basic", prepare_network) == len(kernel_launches)


def test_fused_resnet_has_second_derivatives():
    compare_backbone_with_float64("basic", create_graph=True)
    assert validation.get_fallback_notice() is None


def test_multi_tensor_cast_gives_the_gradients_of_autocast():
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(32, 4))
    network[0].unused = nn.Linear(2, 2)
    backbone = ImageBackbone(network, 4, pretrained=False, mean=[0.0] * 3, std=[1.0] * 3).to(DEVICE)
    images, gradients = torch.rand(6, 3, 4, 4, device=DEVICE), []
    for backbone.norm_options.is_fused in (True, False):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = backbone(images).float().sin().sum()
        gradients.append(torch.autograd.grad(loss, list(network.parameters()), allow_unused=True))
    torch.testing.assert_close(*gradients)
    assert sum(gradient is None for gradient in gradients[0]) == 2


@pytest.mark.parametrize("image_size", [16, 45])
def test_strong_view_matches_pytorch(image_size):
    rng, settings = np.random.default_rng(image_size), TrainingSettings(image_size=image_size, invert=0.5)
    pixels = torch.randint(256, (16, settings.stored_size, settings.stored_size, 3), dtype=torch.uint8, device=DEVICE)
    pixels[0] = pixels[0, :, :, :1].clone()  # a gray image has no hue
    params = upload_arrays(sample_transform_params(rng, len(pixels), "strong", settings), DEVICE)
    actual, expected = (apply_train_transform(pixels, params, is_fused=is_fused) for is_fused in (True, False))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)
    assert (len(validation._valid_keys), validation.get_fallback_notice()) == (1, None)


@pytest.mark.parametrize(
    "failure", ["RuntimeError: Failed to find C compiler", "relative error", "ModuleNotFoundError"]
)
def test_failing_kernel_falls_back_to_pytorch(failure, monkeypatch):
    def launch_incorrect_backward(x, y, output_gradients, statistics, weight, bias, has_relu):
        if "compiler" in failure:
            raise RuntimeError("Failed to find C compiler")
        return output_gradients[0], None, weight, bias

    if failure == "ModuleNotFoundError":
        monkeypatch.setitem(sys.modules, batch_norm.__name__, None)
    monkeypatch.setattr(batch_norm, "launch_backward", launch_incorrect_backward)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    states = []
    for is_fused in (True, False):
        trainer = build_trainer(build_spec("dance", augment="weak"), DeviceConfig(DEVICE, uses_fused_kernels=is_fused))
        trainer.train_until(3)
        states.append(trainer.get_state() | {"seconds": 0})
    np.testing.assert_equal(*states)
    assert failure in validation.get_fallback_notice()


def test_kernels_compile_for_ampere_and_hopper_with_no_device(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", "80", "90"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    assert output.splitlines() == ["sm_80: 23 variants", "sm_90: 23 variants"]
