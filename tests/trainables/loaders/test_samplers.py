import numpy as np
import pytest
import torch

from tests.runs import build_spec, build_step_inputs
from trainables.loaders.samplers import BalancedSampler, sample_shuffled_batch
from trainables.runtime.device import DeviceConfig
from trainables.training.trainer import build_trainer


def test_imbalanced_source_classes_are_sampled_equally():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [3, 30, 300]))
    sampler = BalancedSampler(labels, seed=0)
    indices = np.concatenate([sampler.sample_batch(step, 36) for step in range(400)])
    assert np.bincount(labels[indices]) / len(indices) == pytest.approx([1 / 3] * 3, abs=0.015)
    assert len(set(indices)) == len(labels)


def test_target_epochs_repeat_no_image_and_have_no_short_batch():
    epochs = [np.stack([sample_shuffled_batch(50, 0, 4 * epoch + step, 12) for step in range(4)]) for epoch in range(2)]
    assert [len(set(epoch.flat)) for epoch in epochs] == [48, 48]
    assert not np.array_equal(*epochs)


def test_methods_with_same_seed_have_same_batches_and_heads():
    def get_images_and_head(method, seed):
        trainer = build_trainer(build_spec(method, seed), DeviceConfig(torch.device("cpu")))
        return build_step_inputs(trainer.loader, 7, trainer.method.views()).images[
            :16
        ], trainer.method.classifier.weight

    for reference, same_seed, other_seed in zip(
        get_images_and_head("dance", 0),
        get_images_and_head("dance_contrastive", 0),
        get_images_and_head("dance", 1),
        strict=True,
    ):
        assert torch.equal(reference, same_seed)
        assert not torch.equal(reference, other_seed)
