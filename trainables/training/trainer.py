"""The training loop, which all methods share."""

import weakref
from collections.abc import Container, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainables.feed import Indices, Views
from trainables.inference.evaluator import extract_feature_batches, predict_target
from trainables.loaders.array_reader import DeviceDataCache
from trainables.loaders.batch_loader import BatchLoader, FeatureLoader, ImageLoader
from trainables.methods.contract import Batch, Method
from trainables.methods.registry import METHODS, build_method
from trainables.models.backbones import Adapter, Backbone, build_image_backbone
from trainables.run_spec import RunSpec
from trainables.runtime.coroutines import Coroutine, record_event, run_to_completion, wait_until
from trainables.runtime.device import DeviceConfig, upload_arrays
from trainables.runtime.rng import fork_torch_rng, seed_global_generators
from trainables.storage.array_dict import ArrayDict, add_prefix, filter_by_prefix
from trainables.storage.run_directory import RunOutputs
from trainables.training.cuda_graph import GraphPool
from trainables.training.graphed_step import GraphedStep
from trainables.training.loss_history import LossHistory, LossTerms
from trainables.training.optimizer import METHOD_PREFIX, build_optimizer, get_state_tensors
from trainables.training.stage_timeline import StageTimeline
from trainables.training.step_queue import StepQueue
from trainables.training.timing import DeviceClock, RunTimer

LOSS_CHECK_INTERVAL = 50  # steps


@dataclass(frozen=True)
class DeviceResources:
    """The objects that a worker provides to its trainers. The defaults suit the only trainer on a device."""

    data_cache: DeviceDataCache = field(default_factory=DeviceDataCache)
    clock: DeviceClock = field(default_factory=DeviceClock)
    tuned_shapes: set[Hashable] = field(default_factory=set)  # the step keys that cuDNN has autotuned
    verified_steps: set[Hashable] = field(default_factory=set)  # the step keys whose graph matched an eager step
    graph_pool: GraphPool = field(default_factory=GraphPool)  # of one slot; the others are shared by all slots


class Trainer:
    """The training loop and state of one run: its method, loader, optimizer and step count.

    The `launch_` methods are coroutines, so that a `Worker` can interleave several trainers. `unknown_scores`,
    `images`, `features` and the `collect_` methods implement `contract.Target`, which the method's hooks receive.
    """

    def __init__(
        self, method: Method, loader: BatchLoader, device_config: DeviceConfig, resources: DeviceResources | None = None
    ) -> None:
        self.method, self.loader, self.device_config = method.to(device_config.device), loader, device_config
        self._resources = resources or DeviceResources()
        self.step = 0
        self.timer, self.losses = RunTimer(self._resources.clock), LossHistory(device_config.device)
        self.optimizer = build_optimizer(method, device_config)
        self.graphed_step: GraphedStep | None = None
        self._queue = StepQueue(device_config.device)
        self.stages = method.stages()
        self.timeline = StageTimeline(self.stages, method.settings)
        self._views: Views | None = None

    def train_until(self, end_step: int) -> None:
        """The blocking form of `launch_steps`."""
        run_to_completion(self.launch_steps(end_step))

    def launch_steps(self, end_step: int, yield_steps: Container[int] = ()) -> Coroutine[None]:
        """Train up to `end_step`, or until a loss is found not to be finite.

        A checkpoint may be taken wherever this yields, after `wait_for_device`. It always yields before each of
        `yield_steps`, and before any stage that starts there.
        """
        self.method.train()
        while self.step < end_step and not self.losses.is_diverged:
            if self.step in yield_steps:
                yield None
            if self.step in self.timeline.starts or self._find_starting_period() is not None:
                yield from self.wait_for_device()
                if self.losses.is_diverged:
                    break
                yield from self._call_hooks()
            self.timer.start_timing()
            self._launch_step()
            if self.step % LOSS_CHECK_INTERVAL == 0:
                self.losses.start_transfer()
            if self.graphed_step and self.graphed_step.is_captured:
                self._queue.append_step()
                yield from self._queue.wait_for_space()
            else:
                yield None
        yield from self.wait_for_device()

    def wait_for_device(self) -> Coroutine[None]:
        """Wait for the launched steps and their losses. The timer then stops until training continues."""
        self.losses.start_transfer()
        yield from self._queue.wait_until_empty()
        self.losses.collect_transfers()
        self.timer.stop_timing()

    def sample_inputs(self, views: Views) -> ArrayDict:
        """Return all inputs that vary between the steps of a stage.

        `schedule` contains the progress, followed by the learning rate of each parameter group.
        """
        progress = self.step / self.method.settings.steps
        learning_rate = self.timeline.compute_learning_rate(self.method.stage, self.step)
        learning_rates = [factor * learning_rate for factor in self.optimizer.lr_factors]
        seed_global_generators(self.method.problem.seed, "step", self.step)
        return self.loader.sample_batch(self.step, views) | {"schedule": np.array([progress, *learning_rates])}

    def compute_gradients(self, views: Views, samples: dict[str, Tensor]) -> tuple[Batch, LossTerms]:
        """Run the forward and backward pass."""
        method = self.method
        inputs = self.loader.build_inputs(samples, views)
        with torch.no_grad():
            method.before_step()
        if not self.graphed_step:
            self.optimizer.clear_gradients()  # otherwise they fragment the memory that the activations reuse
        with torch.set_grad_enabled(not self.stages[method.stage].backbone_frozen):
            features = self._apply_backbone(self.device_config, inputs.images, len(views))
        features_by_view = _split_by_view(features, views)
        embeddings, logits = method.compute_training_outputs(features)
        batch = Batch(
            features=features_by_view,
            logits=_split_by_view(logits, views),
            labels=inputs.labels,
            target_indices=inputs.target_indices,
            progress=samples["schedule"][0].to(features.dtype),
            embeddings=_split_by_view(embeddings, views),
        )
        terms = method.loss(batch)
        self.optimizer.compute_gradients(torch.stack(list(terms.values())).sum())
        return batch, {name: term.detach() for name, term in terms.items()}

    def evaluate_target(self) -> RunOutputs:
        """The blocking form of `launch_evaluation`."""
        return run_to_completion(self.launch_evaluation())

    def launch_evaluation(self) -> Coroutine[RunOutputs]:
        """Predict the target. This changes no state that training reads, and keeps the graph."""
        logits, scores = yield from self._launch_prediction()
        yield from wait_until(record_event(self.device_config.device))
        is_mined = self.method.mined_images()
        mined_array = None if is_mined is None else is_mined.cpu().numpy().copy()
        return RunOutputs(logits.cpu().numpy(), scores.cpu().numpy(), dict(self.losses.values), mined_array)

    def release_graph(self) -> None:
        """Free the stage's graph and gradients. The next step creates them again."""
        self._views = self.graphed_step = None
        self.optimizer.clear_gradients()

    def unknown_scores(self) -> Tensor:
        return run_to_completion(self._launch_prediction())[1][: self.method.problem.target_images]

    def images(self, indices: Indices) -> Iterator[Tensor]:
        return self.loader.iter_eval_batches(indices)

    def features(self, images: Tensor) -> Tensor:
        # A training loop inside `start_stage` has no loss scaling, so its gradients would underflow in float16.
        needs_float32 = self.device_config.dtype == torch.float16 and torch.is_grad_enabled()
        return self._apply_backbone(
            replace(self.device_config, dtype=torch.float32) if needs_float32 else self.device_config, images
        )

    def collect_features(self) -> Coroutine[Tensor]:
        batches = self.images(np.arange(self.method.problem.target_images))
        return torch.cat((yield from extract_feature_batches(batches, self.features)))

    def collect_source(self) -> Coroutine[tuple[Tensor, Tensor]]:
        features = torch.cat((yield from extract_feature_batches(self.loader.iter_source_batches(), self.features)))
        return features, torch.from_numpy(self.loader.source_labels).to(features.device)

    def get_state(self) -> ArrayDict:
        """Return the contents of a checkpoint. On a CPU, the arrays share memory with the trainer's tensors."""
        # `state_dict` decides which of the method's tensors are persistent, and under which names.
        tensors = add_prefix(METHOD_PREFIX, self.method.state_dict()) | self._get_optimizer_tensors()
        return {
            "step": np.array(self.step),
            "seconds": np.array(self.timer.seconds),
            **add_prefix("loss/", self.losses.values),
            **{name: value.numpy(force=True) for name, value in tensors.items()},
        }

    def load_state(self, state: ArrayDict) -> None:
        """Resume from a result of `get_state`."""
        self.step, self.timer.total_seconds = int(state["step"]), float(state["seconds"])
        self.losses.values = filter_by_prefix("loss/", state)
        self.method.stage = self.timeline.find_resumed_stage(self.step)
        method_state = filter_by_prefix(METHOD_PREFIX, state)
        self.method.load_state_dict({name: torch.from_numpy(array) for name, array in method_state.items()})
        for key, tensor in self._get_optimizer_tensors().items():
            if key in state:  # with `precision: auto`, a device that needs no loss scaler may have written `state`
                tensor.copy_(torch.from_numpy(state[key]))

    def _get_optimizer_tensors(self) -> dict[str, Tensor]:
        """Return the state tensors that are not the method's, by checkpoint key."""
        groups = [group for group in get_state_tensors(self.method, self.optimizer) if group.prefix != METHOD_PREFIX]
        return {prefix + name: tensor for prefix, tensors in groups for name, tensor in tensors.items()}

    def _call_hooks(self) -> Coroutine[None]:
        """Start the stages and the period that begin at this step."""
        method = self.method
        self.timer.start_timing()
        for stage in self.timeline.list_starting_stages(self.step):
            self.release_graph()
            method.stage = stage
            if self.stages[stage].restart:
                self.optimizer.reset_state()
            seed_global_generators(method.problem.seed, "stage", stage)
            self._synchronize_if_untuned()
            yield from self._run_hook(method.eval().start_stage(self))
        if (period_index := self._find_starting_period()) is not None:
            seed_global_generators(method.problem.seed, "period", self.step)
            yield from self._run_hook(method.eval().start_period(self, period_index))
        method.train()

    def _run_hook(self, conditions: Iterable[object] | None) -> Coroutine[None]:
        for condition in conditions or ():
            yield condition if callable(condition) else None
            self.timer.start_timing()  # a checkpoint during the yield stops the timer

    def _find_starting_period(self) -> int | None:
        return self.timeline.find_starting_period(self.method.stage, self.step)

    def _launch_step(self) -> None:
        setup_context: AbstractContextManager[None] = nullcontext()
        if self._views is None:  # the first step of a stage, or after resuming
            self._views = self.method.views()
            if self.device_config.uses_cuda_graphs:
                self.graphed_step = self._build_graphed_step(self._views)
            if self._synchronize_if_untuned():
                setup_context = self._resources.clock.pause_timers()
        if is_capturing := self.graphed_step and self.graphed_step.is_capture_next:
            self.timer.stop_timing()
        samples = self.sample_inputs(self._views)
        with setup_context:
            if self.graphed_step:
                terms = self.graphed_step(samples)
            else:
                terms = self._run_step(self._views, upload_arrays(samples, self.device_config.device))
        if is_capturing and self.graphed_step and self.graphed_step.is_captured:
            self._resources.verified_steps.add(self._get_step_key())
        self.losses.append_terms(self.step, terms)
        self.step += 1

    def _build_graphed_step(self, views: Views) -> GraphedStep:
        # A weak reference avoids a reference cycle, so the graph is freed as soon as its trainer is.
        step = partial(Trainer._run_step, weakref.proxy(self), views)
        # Whether a custom method can be captured may depend on any of its settings, so each run is verified.
        is_built_in = type(self.method) in METHODS.values()
        is_verified = is_built_in and self._get_step_key() in self._resources.verified_steps
        return GraphedStep(step, self.method, self.optimizer, self._resources.graph_pool, is_verified=is_verified)

    def _get_step_key(self) -> Hashable:
        """Return a key for the step's code and shapes. Before the stage's views are known, it is `start_stage`'s."""
        views = [(name, getattr(view, "augment", None)) for name, view in (self._views or {}).items()]
        return type(self.method).__name__, self.method.settings.shape_key, self.method.stage, *views

    def _synchronize_if_untuned(self) -> bool:
        """Return whether cuDNN is about to autotune. It times its kernels, so the other runs' steps complete first."""
        key = self._get_step_key()
        if self.device_config.device.type != "cuda" or key in self._resources.tuned_shapes:
            return False
        self._resources.tuned_shapes.add(key)
        torch.cuda.synchronize()
        return True

    def _run_step(self, views: Views, samples: dict[str, Tensor]) -> LossTerms:
        """Run the part of a step that a graph captures. It must not read `self.step`, which is constant in a replay."""
        with self.device_config.allow_tf32():
            batch, terms = self.compute_gradients(views, samples)
        self.optimizer.update_parameters(samples["schedule"][1:].to(batch.progress.dtype))
        with torch.no_grad():
            self.method.after_step(batch)
        return terms

    def _apply_backbone(self, device_config: DeviceConfig, images: Tensor, view_count: int = 1) -> Tensor:
        # Only the backbone runs in 16 bits. Dividing by τ would multiply the rounding error by 20 in the heads.
        with device_config.enable_autocast():
            features: Tensor = self.method.backbone(images, view_count)
        return features.to(images.dtype)

    def _launch_prediction(self) -> Coroutine[tuple[Tensor, Tensor]]:
        """Return the logits and unknown scores of the target and held-out images."""
        if not self.graphed_step:
            self.optimizer.clear_gradients()  # saves memory; a graph needs its gradient tensors
        self.method.eval()
        logits, scores = [], []
        batches, target_count = self.loader.iter_eval_batches(), self.method.problem.target_images
        for prediction in predict_target(self.method, batches, self.features, target_count):
            if prediction:
                logits.append(prediction.logits)
                scores.append(prediction.unknown_scores)
            yield None
        return torch.cat(logits), torch.cat(scores)


def _split_by_view(rows: Tensor, views: Views) -> dict[str, Tensor]:
    return dict(zip(views, rows.chunk(len(views)), strict=True))


def build_trainer(spec: RunSpec, device_config: DeviceConfig, resources: DeviceResources | None = None) -> Trainer:
    """Return a trainer at step 0, with the loader, backbone and method that `spec` describes."""
    resources, device_config = resources or DeviceResources(), device_config.select_precision(spec.settings.precision)
    loader_class = FeatureLoader if spec.settings.freeze else ImageLoader
    loader = loader_class(spec, device_config.device, resources.data_cache, is_fused=device_config.uses_fused_kernels)
    seed_global_generators(spec.seed, "build")
    with fork_torch_rng(spec.seed, "heads"):
        backbone: Backbone
        if spec.settings.freeze:
            # An adapter is too small to gain from 16 bits.
            backbone, device_config = Adapter(loader.target.row_shape[0]), replace(device_config, dtype=torch.float32)
        else:
            backbone = build_image_backbone(spec.settings, spec.initial_weights, spec.seed)
            backbone.norm_options.is_fused = device_config.uses_fused_kernels
        return Trainer(build_method(spec, backbone, len(loader.target)), loader, device_config, resources)
