"""The forward pass of timm's standard ResNets, with each batch norm fused with its residual add and ReLU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainables.models.view_norm import NormOptions, apply_after_norm_and_relu, apply_norm_and_relu

# The children of a block with no attention, anti-aliasing or stochastic depth, by name without the trailing digit.
_FUSABLE_CHILDREN = {
    "conv": nn.Module,
    "downsample": nn.Module,
    "bn": nn.BatchNorm2d,
    "act": nn.ReLU,
    "drop_block": nn.Identity,
    "aa": nn.Identity,
}
# On a CPU, views of at least this many elements pass through the network one at a time. They gain nothing from sharing
# the reads of the weights, and larger tensors fragment the heap.
SEPARATE_VIEW_MIN_ELEMENTS = 2**21


def convert_to_fused_resnet(network: nn.Module, options: NormOptions) -> None:
    """Do nothing unless `network` is a timm ResNet. Classes and the state dict do not change."""
    if _is_timm_class(network, "ResNet"):
        vars(network)["forward_features"] = partial(_forward_features, network, options)


def _forward_features(network: Any, options: NormOptions, x: Tensor) -> Tensor:
    stages = [network.layer1, network.layer2, network.layer3, network.layer4]
    has_kernels = (options.is_fused and network.training) or x.is_cpu
    # Checked at each call, because a custom method may replace layers or add hooks.
    if not (has_kernels and _is_fusable(network, stages)):
        return type(network).forward_features(network, x)  # type: ignore[no-any-return]
    view_count = options.view_count
    if not x.is_cpu or view_count == 1 or x.numel() < view_count * SEPARATE_VIEW_MIN_ELEMENTS:
        return _apply_stages(network, stages, options, x)
    options.view_count = 1
    try:
        return torch.cat([_apply_stages(network, stages, options, view) for view in x.chunk(view_count)])
    finally:
        options.view_count = view_count


def _apply_stages(network: Any, stages: list[Any], options: NormOptions, x: Tensor) -> Tensor:
    x = shortcut = apply_after_norm_and_relu(network.maxpool, network.bn1, options, network.conv1(x))
    for block in (block for stage in stages for block in stage):
        x = apply_after_norm_and_relu(block.conv2, block.bn1, options, block.conv1(x))
        last_norm = block.bn2
        if _is_timm_class(block, "Bottleneck"):
            x, last_norm = apply_after_norm_and_relu(block.conv3, block.bn2, options, x), block.bn3
        if block.downsample is not None:
            shortcut = block.downsample(shortcut)
        x, shortcut = apply_norm_and_relu(last_norm, options, x, shortcut)
    return x


def _is_fusable(network: Any, stages: list[Any]) -> bool:
    if network.grad_checkpointing or any(type(stage) is not nn.Sequential for stage in stages):
        return False
    blocks = [block for stage in stages for block in stage]
    children = [("bn", network.bn1), ("act", network.act1)]
    children += [(name.rstrip("123"), child) for block in blocks for name, child in block.named_children()]
    return (
        all(_is_timm_class(block, "BasicBlock", "Bottleneck") and "forward" not in vars(block) for block in blocks)
        and all(_FUSABLE_CHILDREN.get(name) in (nn.Module, type(child)) for name, child in children)
        and not any(_has_hooks(module) for module in network.modules())
    )


def _has_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks)


def _is_timm_class(module: nn.Module, *names: str) -> bool:
    """Match by name, because importing timm takes seconds and the `small` backbone does not need it."""
    return type(module).__module__ == "timm.models.resnet" and type(module).__name__ in names
