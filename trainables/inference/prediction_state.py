"""Detection and restoration of the tensors outside the backbone that a method's prediction reads."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trainables.inference.evaluator import use_evaluation_mode
from trainables.methods.contract import Method, Problem
from trainables.models.backbones import Backbone

PROBE_BATCH_SIZE = 8


class _ReadRecorder(TorchFunctionMode):
    """Records the arguments of every torch operation. The references prevent their ids from being reused."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[int, object] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.arguments |= {id(leaf): leaf for leaf in tree_leaves((args, kwargs))}
        return func(*args, **(kwargs or {}))


def find_prediction_tensors(method: Method, device: torch.device) -> dict[str, Tensor]:
    """Return the parameters, buffers and other tensor attributes that `logits` and `unknown_score` read."""
    with _ReadRecorder() as recorder:
        _predict_probe(method, device)
    return {name: tensor for name, tensor in _list_head_tensors(method) if id(tensor) in recorder.arguments}


def find_missing_tensors(method: Method, names: Container[str], device: torch.device) -> list[str]:
    """Return the parameters and buffers that prediction reads, and that are not among `names`."""
    state = method.state_dict()
    return [name for name in find_prediction_tensors(method, device) if name in state and name not in names]


def restore_method(
    method_class: type[Method],
    settings: Method.Settings,
    backbone: Backbone,
    problem: Problem,
    tensors: Mapping[str, Tensor],
    device: torch.device,
) -> Method:
    """Build a method in its last stage, with the head tensors of a model file."""
    method = method_class(settings, backbone, problem).to(device)
    method.stage = len(method.stages()) - 1
    heads = {name: value for name, value in tensors.items() if not name.startswith(("backbone.", "adapter."))}
    state, modules = method.state_dict(), dict(method.named_modules(remove_duplicate=False))
    for name, tensor in heads.items():
        path, _, attribute = name.rpartition(".")
        # `load_state_dict` accepts neither an unregistered attribute nor a tensor whose shape changed in training.
        if path in modules and (name not in state or state[name].shape != tensor.shape):
            value = tensor.to(device)
            is_parameter = isinstance(getattr(modules[path], attribute, None), nn.Parameter)
            setattr(modules[path], attribute, nn.Parameter(value, requires_grad=False) if is_parameter else value)
    method.load_state_dict(heads, strict=False)
    return method


def is_same_prediction(trained_method: Method, restored_method: Method, device: torch.device) -> bool:
    """A prediction that uses random numbers cannot be compared, and counts as the same."""
    expected, repeated, actual = (
        _predict_probe(method, device) for method in (trained_method, trained_method, restored_method)
    )
    is_deterministic = torch.allclose(expected, repeated, rtol=0, atol=0, equal_nan=True)
    return not is_deterministic or torch.allclose(expected, actual, rtol=1e-3, atol=1e-4, equal_nan=True)


def _predict_probe(method: Method, device: torch.device) -> Tensor:
    """Return the logits of fixed random features, with their unknown scores as the last column."""
    generator = torch.Generator().manual_seed(0)
    features = torch.rand(PROBE_BATCH_SIZE, method.backbone.width, generator=generator).to(device)
    with torch.no_grad(), use_evaluation_mode(method):
        logits = method.logits(features)
        return torch.column_stack([logits, method.unknown_score(features, logits)])


def _list_head_tensors(method: Method) -> Iterator[tuple[str, Tensor]]:
    for path, module in method.named_modules(remove_duplicate=False):
        if path.partition(".")[0] != "backbone":
            for name, value in (vars(module) | module._parameters | module._buffers).items():
                if isinstance(value, Tensor):
                    yield f"{path}.{name}".removeprefix("."), value
