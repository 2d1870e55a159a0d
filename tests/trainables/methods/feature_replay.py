"""A `Trainer` in float64 that runs single steps on specified features, with a learning rate of 0."""

import numpy as np
import torch

from trainables.loaders.batch_loader import StepInputs
from trainables.methods.contract import Problem
from trainables.models.backbones import Adapter
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import Trainer


def to_tensor(values):
    return torch.from_numpy(np.array(values))


def assert_close(actual, expected):
    """The tolerance is the traces' rounding to 13 significant digits."""
    actual = actual.detach() if isinstance(actual, torch.Tensor) else actual
    np.testing.assert_allclose(actual, expected, rtol=5e-13, atol=5e-13)


class ReplayLoader:
    """A `BatchLoader` whose batch and target are set by the test."""

    def sample_batch(self, step, views):
        return {}

    def build_inputs(self, batch, views):
        return self.inputs

    def iter_eval_batches(self, indices=None):
        yield self.target if indices is None else self.target[indices]


def build_replay_trainer(method_class, class_count, image_count, **settings):
    """The features have 8 dimensions. The backbone is an adapter, which starts as the identity."""
    method = method_class(method_class.Settings(lr=0.0, **settings), Adapter(8), Problem(class_count, image_count, 0))
    return Trainer(method.double(), ReplayLoader(), DeviceConfig(torch.device("cpu")))


def replay_step(trainer, step):
    """Run the step `step["t"]`. Return its weighted loss terms, and the gradients of its features by trace key."""
    features = to_tensor([*step["source_features"], *step["target_features"]]).requires_grad_()
    trainer.loader.inputs = StepInputs(features, to_tensor(step["labels"]), to_tensor(step["target_indices"]))
    trainer.step = step["t"]
    trainer.train_until(step["t"] + 1)
    terms = {name: values[step["t"]] for name, values in trainer.losses.values.items()}
    return terms, dict(zip(("source_features", "target_features"), features.grad.chunk(2), strict=True))


def generate_step(rng, step, batch_size, class_count, image_count):
    return {
        "t": step,
        "source_features": rng.normal(size=(batch_size, 8)),
        "target_features": rng.normal(size=(batch_size, 8)),
        "labels": rng.integers(class_count, size=batch_size),
        "target_indices": rng.permutation(image_count)[:batch_size],
    }


def normalize_rows(rows):
    return np.array(rows) / np.linalg.norm(rows, axis=-1, keepdims=True)
