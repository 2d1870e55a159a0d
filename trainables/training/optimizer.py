"""The optimizer, and the list of tensors that a step changes.

No operation reads a value back from the device, so an update can be captured in a CUDA graph. The updates are the
functional forms of torch's optimizers, because the classes import `torch._dynamo`, which takes as long as torch itself.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from trainables.methods.contract import Method
from trainables.runtime.device import DeviceConfig
from trainables.training_recipe import PRETRAINED_LR_FACTOR, TrainingRecipe

MOMENTUM = 0.9  # of SGD
ADAMW_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False}  # torch's defaults
# Each overflow skips an update and halves the scale, so the initial scale is lower than torch.amp.GradScaler's.
INITIAL_LOSS_SCALE, LOSS_SCALE_GROWTH_INTERVAL = 2.0**10, 500
METHOD_PREFIX = "method/"  # of the checkpoint keys of the method's own tensors


class StateGroup(NamedTuple):
    """Named tensors that a step changes in place, on a similar scale. A tensor's checkpoint key is prefix + name."""

    prefix: str
    tensors: dict[str, Tensor]


@dataclass
class ParameterGroup:
    """Named parameters that share a learning rate and a weight decay."""

    parameters: dict[str, nn.Parameter]
    lr_factor: float
    weight_decay: float
    learning_rate: Tensor | None = None  # of the latest update


class Optimizer:
    """A fused optimizer that takes its learning rates as tensors, with loss scaling for float16."""

    def __init__(
        self,
        apply_update: Callable[..., None],
        parameter_groups: list[ParameterGroup],
        state_groups: list[StateGroup],
        device_config: DeviceConfig,
    ) -> None:
        """`apply_update` takes the parameters, their gradients, and their tensors in each of `state_groups`."""
        self._apply_update, self.parameter_groups, self.state_groups = apply_update, parameter_groups, state_groups
        self.lr_factors = tuple(group.lr_factor for group in parameter_groups)
        self._parameters = [parameter for group in parameter_groups for parameter in group.parameters.values()]
        self.scaler_state: dict[str, Tensor] = {}  # empty unless the precision is float16
        if device_config.dtype == torch.float16:
            self.scaler_state = {
                "scale": torch.full((), INITIAL_LOSS_SCALE, device=device_config.device),
                "growth_tracker": torch.zeros((), dtype=torch.int32, device=device_config.device),
            }

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def reset_state(self) -> None:
        for group in self.state_groups:
            torch._foreach_zero_(list(group.tensors.values()))

    def compute_gradients(self, loss: Tensor) -> None:
        self.clear_gradients()
        (loss * self.scaler_state["scale"] if self.scaler_state else loss).backward()

    def update_parameters(self, learning_rates: Iterable[Tensor]) -> None:
        """Apply one update. With loss scaling, the device skips it if a gradient has overflowed."""
        if not self.scaler_state:
            self._update_groups(learning_rates, None)
            return
        # These are the operations of GradScaler, whose state is private and so could not be in `get_state_tensors`.
        scale, growth_tracker = self.scaler_state.values()
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        has_overflow = torch.zeros_like(scale)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, has_overflow, scale.reciprocal())
        self._update_groups(learning_rates, has_overflow)
        torch._amp_update_scale_(scale, growth_tracker, has_overflow, 2.0, 0.5, LOSS_SCALE_GROWTH_INTERVAL)

    @torch.no_grad()
    def _update_groups(self, learning_rates: Iterable[Tensor], has_overflow: Tensor | None) -> None:
        for group, learning_rate in zip(self.parameter_groups, learning_rates, strict=True):
            group.learning_rate = learning_rate
            parameters = {name: item for name, item in group.parameters.items() if item.grad is not None}
            self._apply_update(
                list(parameters.values()),
                [parameter.grad for parameter in parameters.values()],
                *([state.tensors[name] for name in parameters] for state in self.state_groups),
                lr=learning_rate,
                weight_decay=group.weight_decay,
                found_inf=has_overflow,
                fused=True,
                maximize=False,
            )


def _apply_sgd(parameters: list[Tensor], gradients: list[Tensor], momenta: list[Tensor | None], **options: Any) -> None:
    sgd(parameters, gradients, momenta, momentum=MOMENTUM, dampening=0, nesterov=True, **options)


def _apply_adamw(
    parameters: list[Tensor],
    gradients: list[Tensor],
    momenta: list[Tensor],
    second_moments: list[Tensor],
    update_counts: list[Tensor],
    **options: Any,
) -> None:
    adamw(parameters, gradients, momenta, second_moments, [], update_counts, **ADAMW_OPTIONS, **options)


def build_optimizer(method: Method, device_config: DeviceConfig) -> Optimizer:
    """Return the optimizer of the method's recipe.

    Its state is allocated here. Zeros give the same first update as no state, and a checkpoint then always has the
    same keys.
    """
    recipe, parameters = method.settings.get_recipe(), dict(method.named_parameters())
    state = {"momentum": {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}}
    if recipe.optimizer == "adamw":
        state["second_moment"] = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        state["update_count"] = {name: item.new_zeros((), dtype=torch.float32) for name, item in parameters.items()}
    state_groups = [StateGroup(f"{prefix}/", tensors) for prefix, tensors in state.items()]
    apply_update = _apply_adamw if recipe.optimizer == "adamw" else _apply_sgd
    return Optimizer(apply_update, _build_parameter_groups(method, recipe), state_groups, device_config)


def _build_parameter_groups(method: Method, recipe: TrainingRecipe) -> list[ParameterGroup]:
    """Group the parameters by learning rate factor and weight decay, with the backbone's first.

    SGD decays every parameter, as the papers do. AdamW exempts biases, norms and a transformer's embeddings.
    """
    backbone_lr_factor = recipe.backbone_lr_factor
    if backbone_lr_factor is None:
        backbone_lr_factor = PRETRAINED_LR_FACTOR if method.backbone.pretrained else 1.0
    backbone_parameters = set(method.backbone.parameters())
    exempt_parameters = _find_decay_exemptions(method) if recipe.optimizer == "adamw" else set()
    groups: dict[tuple[bool, bool], dict[str, nn.Parameter]] = {(True, False): {}, (False, False): {}}
    for name, parameter in method.named_parameters():
        groups.setdefault((parameter in backbone_parameters, parameter in exempt_parameters), {})[name] = parameter
    return [
        ParameterGroup(
            parameters, backbone_lr_factor if is_backbone else 1.0, 0.0 if is_exempt else recipe.weight_decay
        )
        for (is_backbone, is_exempt), parameters in groups.items()
    ]


def _find_decay_exemptions(method: nn.Module) -> set[nn.Parameter]:
    """Return the vectors, and the parameters that a timm network lists in `no_weight_decay`."""
    parameters = {parameter for parameter in method.parameters() if parameter.ndim < 2}
    for module in method.modules():
        if hasattr(module, "no_weight_decay"):
            names = cast(Any, module).no_weight_decay()
            parameters |= {parameter for name, parameter in module.named_parameters() if name in names}
    return parameters


def get_state_tensors(method: nn.Module, optimizer: Optimizer) -> list[StateGroup]:
    """Return the tensors that a step changes, not copies of them, in non-empty groups.

    A checkpoint saves them, and `GraphedStep` restores them to run one step both eagerly and from its graph.
    """
    buffers = dict(method.named_buffers())
    groups = [
        StateGroup(METHOD_PREFIX, {name: parameter.detach() for name, parameter in method.named_parameters()}),
        *optimizer.state_groups,
        StateGroup(METHOD_PREFIX, {name: buffer for name, buffer in buffers.items() if buffer.is_floating_point()}),
        StateGroup(METHOD_PREFIX, {name: buffer for name, buffer in buffers.items() if not buffer.is_floating_point()}),
        StateGroup("loss_scaler/", optimizer.scaler_state),
    ]
    return [group for group in groups if group.tensors]
