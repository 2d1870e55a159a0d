"""A simulated node that has a cache of its own, and reaches the driver's files only through a file service."""

import pickle
import shutil
from contextlib import contextmanager

import torch

from trainables.preparation.artifacts.fetcher import ArtifactFetcher
from trainables.preparation.artifacts.registry import ArtifactRegistry
from trainables.preparation.serialized_spec import SerializedRunSpec
from trainables.runtime.device import configure_device
from trainables.training.image_grid import render_negatives_grid
from trainables.training.trainer import build_trainer


class HiddenDriver:
    """A file service for `directory`, which exists at its path only while the driver reads or registers a file."""

    def __init__(self, directory):
        self.directory, self.registry, self.read_keys = directory, ArtifactRegistry(), []

    def send_spec(self, spec):
        return pickle.loads(pickle.dumps(SerializedRunSpec(spec, self.registry)))

    def hide_files(self):
        self.directory.rename(self.directory.with_suffix(".hidden"))

    @contextmanager
    def reveal_files(self):
        shutil.move(self.directory.with_suffix(".hidden"), self.directory)
        try:
            yield
        finally:
            self.hide_files()

    def read_chunks(self, key):
        self.read_keys.append(key.name)
        with self.reveal_files():
            chunks = list(self.registry.read_chunks(key))
        yield from chunks


def train_spec(spec):
    """Return everything that a run computes, as bytes."""
    trainer = build_trainer(spec, configure_device())
    trainer.train_until(spec.settings.steps)
    logits = trainer.evaluate_target().logits
    assert torch.from_numpy(logits).isfinite().all()
    return spec.hash, logits.tobytes(), render_negatives_grid(trainer.method, spec)


def train_on_node(serialized_spec, files):
    with serialized_spec.load_spec(serialized_spec.fetch_files(ArtifactFetcher(files))) as spec:
        return train_spec(spec)
