"""A ResNet with the CPU's batch norm kernel and Winograd convolutions, compared with timm's layers in float64."""

from copy import deepcopy
from unittest import mock

import pytest
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from trainables.kernels import cpu_batch_norm
from trainables.models import fused_resnet, view_norm, winograd
from trainables.models.backbones import ImageBackbone
from trainables.models.fast_conv import convert_to_fast_convs

VIEW_COUNT = 3


@pytest.fixture(autouse=True)
def _enable_kernels_for_small_inputs(monkeypatch):
    monkeypatch.setattr(view_norm, "CPU_KERNEL_MIN_ELEMENTS", 0)
    monkeypatch.setattr(cpu_batch_norm, "CHUNK_ELEMENT_COUNT", 700)
    monkeypatch.setattr(winograd, "is_faster", lambda feature_maps, stride: True)
    torch.manual_seed(0)


def build_networks(block=Bottleneck):
    """Return the optimized backbone, timm's network with the same state, and a batch of images."""
    reference = ResNet(block, (2, 1, 1, 1), 0, channels=(4, 4, 8, 8)).double()
    for tensor in (*reference.parameters(), *reference.buffers()):
        if tensor.dim() == 1:
            nn.init.uniform_(tensor, 0.2, 1)
    convert_to_fast_convs(network := deepcopy(reference).to(memory_format=torch.channels_last))
    backbone = ImageBackbone(network, 0, pretrained=False, mean=[0.0] * 3, std=[1.0] * 3)
    scales = torch.arange(1, 4 * VIEW_COUNT + 1).view(-1, 1, 1, 1)  # so that the views have different statistics
    return backbone, reference, scales * torch.rand(4 * VIEW_COUNT, 3, 18, 18, dtype=torch.float64)


def assert_training_pass_matches(backbone, reference, images, *, create_graph=False):
    results = []
    for module, features in (
        (backbone.network, backbone(images, VIEW_COUNT)),
        (reference, torch.cat([reference(view) for view in images.chunk(VIEW_COUNT)])),
    ):
        parameters = list(module.parameters())
        gradients = torch.autograd.grad(features.sin().sum(), parameters, create_graph=create_graph)
        if create_graph:
            gradients = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), parameters)
        results.append([features, *gradients, *module.buffers()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
def test_features_gradients_and_statistics_match_one_pass_per_view(block):
    backbone, reference, images = build_networks(block)
    with mock.patch.object(cpu_batch_norm, "launch_backward", wraps=cpu_batch_norm.launch_backward) as launch:
        assert_training_pass_matches(backbone, reference, images)
    assert launch.call_count == sum(isinstance(module, nn.BatchNorm2d) for module in reference.modules())


def test_large_views_pass_separately_with_same_result(monkeypatch):
    backbone, reference, images = build_networks()
    monkeypatch.setattr(fused_resnet, "SEPARATE_VIEW_MIN_ELEMENTS", images.numel() // VIEW_COUNT)
    with mock.patch.object(cpu_batch_norm, "launch_forward", wraps=cpu_batch_norm.launch_forward) as launch:
        assert_training_pass_matches(backbone, reference, images)
    assert {len(call.args[1]) for call in launch.call_args_list} == {len(images) // VIEW_COUNT}


def test_second_derivatives_match():
    assert_training_pass_matches(*build_networks(), create_graph=True)


@pytest.mark.parametrize("has_hook", [False, True])
def test_frozen_norms_and_hooks_are_respected(has_hook):
    backbone, reference, images = build_networks()
    for network in (backbone.network, reference):
        network.layer1[0].bn2.eval(), network.layer1[1].bn3.eval()
        if has_hook:
            network.layer1[0].act1.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_training_pass_matches(backbone, reference, images)


@torch.no_grad()
def test_evaluation_matches():
    backbone, reference, images = build_networks()
    with mock.patch.object(cpu_batch_norm, "launch_inference", wraps=cpu_batch_norm.launch_inference) as launch:
        torch.testing.assert_close(backbone.eval()(images), reference.eval()(images))
    assert launch.called


def test_only_outputs_of_residual_blocks_are_retained_until_backward_pass(monkeypatch):
    backbone, _, images = build_networks()
    launch_forward, storages = cpu_batch_norm.launch_forward, []

    def record_output(layer, x, residual, *arguments):
        y, statistics = launch_forward(layer, x, residual, *arguments)
        storages.append((StorageWeakRef(y.untyped_storage()), residual is not None))
        return y, statistics

    monkeypatch.setattr(cpu_batch_norm, "launch_forward", record_output)
    features = backbone(images, VIEW_COUNT)
    assert {(has_residual, storage.expired()) for storage, has_residual in storages} == {(True, False), (False, True)}
    features.sum().backward()
    assert all(storage.expired() for storage, _ in storages)
