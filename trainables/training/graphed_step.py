"""A stage's step, captured once as a CUDA graph and then replayed.

A step on digits is hundreds of small kernels, and launching them one by one takes Python far longer than the GPU takes
to run them. A graph launches them all at once: augmentation, the forward and backward passes, and the update.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import torch
from torch import Tensor, nn

from trainables.runtime.device import upload_arrays
from trainables.storage.array_dict import ArrayDict
from trainables.training.capture_check import CaptureChecker
from trainables.training.cuda_graph import CudaGraph, GraphPool
from trainables.training.loss_history import LossTerms
from trainables.training.optimizer import Optimizer, get_state_tensors

_State = list[list[Tensor]]  # the tensors of each group of `get_state_tensors`

EAGER_STEPS = 2  # one for cuDNN's autotuning and one for the checker; the next runs both eagerly and from the graph
TOLERANCE = 0.05  # relative to a step's change to the state; atomic sums in bfloat16 differ far less
INPUT_ALIGNMENT = 256  # bytes


class GraphedStep:
    """A step function that runs eagerly at first, and then from a CUDA graph if that gives the same result."""

    def __init__(
        self,
        step: Callable[[dict[str, Tensor]], LossTerms],
        method: nn.Module,
        optimizer: Optimizer,
        pool: GraphPool,
        *,
        is_verified: bool,
    ) -> None:
        """`is_verified` skips the comparison, which this process has already made for the same code and shapes."""
        self._is_verified = is_verified
        self._step, self._method, self._optimizer = step, method, optimizer
        self._device = next(method.parameters()).device
        self._checker = CaptureChecker(method, self._device)
        self._graph: CudaGraph | None = CudaGraph(pool)
        self._step_count = 0
        self._inputs: _StaticInputs | None = None
        self._outputs: LossTerms = {}

    @property
    def is_capture_next(self) -> bool:
        return self._graph is not None and self._step_count == EAGER_STEPS

    @property
    def is_warm(self) -> bool:
        """Whether the steps from now on allocate no more memory."""
        return self._step_count > EAGER_STEPS

    @property
    def is_captured(self) -> bool:
        return self._graph is not None and self.is_warm

    def __call__(self, samples: ArrayDict) -> LossTerms:
        self._step_count += 1
        if self._graph is None or self._step_count == 1:
            return self._step(upload_arrays(samples, self._device))
        if self._step_count <= EAGER_STEPS:
            return self._run_eagerly(self._graph, samples)
        if self._step_count == EAGER_STEPS + 1:
            if not self._is_verified:
                return self._capture_and_compare(self._graph, samples)
            self._capture_step(self._graph, samples)
        return self._replay_step(self._graph, samples)

    def _capture_step(self, graph: CudaGraph, samples: ArrayDict) -> None:
        self._inputs = inputs = _StaticInputs(samples, self._device)
        inputs.upload_arrays(samples)
        with self._fork_rng():
            self._outputs = graph.capture_kernels(lambda: self._step(inputs.tensors))

    def _fork_rng(self) -> AbstractContextManager[None]:
        """Restore the generators after the block, so that the eager step and the replay use the same dropout masks."""
        return torch.random.fork_rng([self._device] if self._device.type == "cuda" else [])

    def _run_eagerly(self, graph: CudaGraph, samples: ArrayDict) -> LossTerms:
        inputs = upload_arrays(samples, self._device)
        with nullcontext() if self._is_verified else self._checker.trace_step():
            return graph.run_eagerly(lambda: self._step(inputs))

    def _replay_step(self, graph: CudaGraph, samples: ArrayDict) -> LossTerms:
        assert self._inputs
        self._inputs.upload_arrays(samples)
        graph.replay_kernels()
        return dict(zip(self._outputs, torch.stack(list(self._outputs.values())), strict=True))

    def _capture_and_compare(self, graph: CudaGraph, samples: ArrayDict) -> LossTerms:
        """Run the step eagerly and from the graph, and keep the eager result."""
        initial_state = self._copy_state()
        with self._fork_rng():
            terms = self._run_eagerly(graph, samples)
        if failure_reason := self._checker.failure_reason:
            return self._fall_back(failure_reason, terms)
        eager_state = self._copy_state()
        try:
            self._capture_step(graph, samples)
            self._restore_state(initial_state)
            replayed_terms = self._replay_step(graph, samples)
            is_close = all(replayed_terms[name].isclose(term, rtol=0.01, atol=1e-4) for name, term in terms.items())
            if not (is_close and self._is_same_change(initial_state, eager_state)):
                failure_reason = "its replay gave a different result"
        except RuntimeError as error:
            failure_reason = f"capturing it failed ({str(error).strip().splitlines()[0]})"
        self._restore_state(eager_state)
        return self._fall_back(failure_reason, terms) if failure_reason else terms

    def _fall_back(self, reason: str, terms: LossTerms) -> LossTerms:
        print(f"This step runs without a CUDA graph, which is slower, because {reason}.", flush=True)
        self._graph, self._inputs, self._outputs = None, None, {}
        return terms

    def _get_state(self) -> _State:
        return [list(group.tensors.values()) for group in get_state_tensors(self._method, self._optimizer)]

    def _copy_state(self) -> _State:
        return [[tensor.clone() for tensor in group] for group in self._get_state()]

    def _restore_state(self, state: _State) -> None:
        for group, saved_group in zip(self._get_state(), state, strict=True):
            torch._foreach_copy_(group, saved_group)

    def _is_same_change(self, initial_state: _State, eager_state: _State) -> bool:
        """Return whether the replay has changed each group of tensors as the eager step did."""
        return all(
            _compute_distance(replayed, eager) <= TOLERANCE * _compute_distance(initial, eager)
            for initial, eager, replayed in zip(initial_state, eager_state, self._get_state(), strict=True)
        )


class _StaticInputs:
    """The input tensors of a graph. They are views of one buffer, so that each step needs one copy to the device."""

    def __init__(self, example: ArrayDict, device: torch.device) -> None:
        padded_sizes = [-(-array.nbytes // INPUT_ALIGNMENT) * INPUT_ALIGNMENT for array in example.values()]
        *offsets, total_size = accumulate(padded_sizes, initial=0)
        self._buffer = torch.empty(total_size, dtype=torch.uint8, device=device)
        self._ranges: dict[str, slice] = {}
        self.tensors: dict[str, Tensor] = {}
        for (name, array), offset in zip(example.items(), offsets, strict=True):
            self._ranges[name] = byte_range = slice(offset, offset + array.nbytes)
            # `.data` gives each tensor its own version counter, as the tensors of an eager step have.
            self.tensors[name] = self._buffer[byte_range].view(torch.from_numpy(array).dtype).view(array.shape).data

    def upload_arrays(self, arrays: ArrayDict) -> None:
        staging = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        staging_bytes = staging.numpy()
        for name, array in arrays.items():
            staging_bytes[self._ranges[name]].view(array.dtype)[:] = array.ravel()
        self._buffer.copy_(staging, non_blocking=True)


def _compute_distance(first: list[Tensor], second: list[Tensor]) -> float:
    differences = torch._foreach_sub([tensor.float() for tensor in first], [tensor.float() for tensor in second])
    return float(torch.nn.utils.get_total_norm(differences))
