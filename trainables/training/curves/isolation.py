"""A context in which a method can predict between two steps without changing what the next step computes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from trainables.methods.contract import Method
from trainables.training.run_context import preserve_global_state


@contextmanager
def preserve_method_state(method: Method) -> Iterator[None]:
    """Undo the block's changes to the attributes, heads and backbone of a method whose predictions have side effects.

    The method object stays the same, because its hooks and closures refer to it, but its attributes are replaced by
    deep copies. The backbone has too many modules to copy quickly, so its tensors are restored in place.
    """
    backbone, attributes = method.backbone, dict(vars(method))
    backbone_tensors = [*backbone.parameters(), *backbone.buffers()]
    memo: dict[int, Any] = {id(shared): shared for shared in (method, *backbone.modules(), *backbone_tensors)}
    for module in method.modules():
        # `deepcopy` rejects a tensor that has a gradient function, such as a feature that `loss` has stored.
        tensors = [value for value in vars(module).values() if isinstance(value, Tensor) and not value.is_leaf]
        memo |= {id(tensor): tensor.detach().clone() for tensor in tensors}
    copied_attributes = copy.deepcopy(attributes, memo)
    saved_tensors = [(tensor.data, tensor.data.clone(), tensor.requires_grad) for tensor in backbone_tensors]
    try:
        vars(method).update(copied_attributes)
        with preserve_global_state():
            yield
    finally:
        vars(method).clear()
        vars(method).update(attributes)
        for tensor, (storage, values, requires_grad) in zip(backbone_tensors, saved_tensors, strict=True):
            tensor.data = storage.copy_(values)  # a CUDA graph refers to the original address
            tensor.requires_grad_(requires_grad)
