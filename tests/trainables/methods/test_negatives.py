import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from tests.runs import build_spec, build_step_inputs
from trainables.models.gan import GAN, LATENT_SIZE, Generator
from trainables.runtime.device import DeviceConfig
from trainables.runtime.rng import create_rng, fork_torch_rng
from trainables.training.trainer import build_trainer


def sample_noise(count):
    return torch.from_numpy(create_rng(0, "test").standard_normal((count, LATENT_SIZE), np.float32))


def build_cpu_trainer(method="ovanet_negatives", **settings):
    return build_trainer(build_spec(method, **settings), DeviceConfig(torch.device("cpu")))


def train_first_half(**settings):
    trainer = build_cpu_trainer(**settings)
    trainer.train_until(6)
    return trainer


def test_negatives_are_sampled_only_from_images_above_threshold_at_midpoint():
    scores = train_first_half(method="ovanet").evaluate_target().unknown_scores
    trainer = train_first_half(negative_threshold=float(np.sort(scores)[-4]))
    assert trainer.evaluate_target().mined is None
    trainer.train_until(12)
    mined = trainer.evaluate_target().mined
    assert set(np.flatnonzero(mined)) == set(scores.argsort()[-3:])  # fewer than a batch
    negatives = build_step_inputs(trainer.loader, 7, trainer.method.views()).images[16:]
    mined_images = torch.cat(list(trainer.images(np.flatnonzero(mined))))
    assert [any(torch.equal(image, candidate) for candidate in mined_images) for image in negatives] == [True] * 8


@pytest.mark.parametrize("negatives", ["original", "augmentation", "generation"])
def test_training_equals_ovanet_when_nothing_is_mined(negatives):
    actual, expected = build_cpu_trainer(negative_threshold=1, negatives=negatives), build_cpu_trainer("ovanet")
    for trainer in (actual, expected):
        trainer.train_until(12)
    np.testing.assert_array_equal(actual.evaluate_target().logits, expected.evaluate_target().logits)
    assert actual.evaluate_target().mined.sum() == 0


def test_equations_2_and_3_match_their_formulas():
    method = build_cpu_trainer(negatives="generation", gan_entropy_weight=2, gan_agreement_weight=3).method.double()
    features = torch.randn(5, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    entropies, agreements = [], []
    for class_logits, ova_logits in zip(
        method.classifier(features).tolist(), method.one_vs_all(features).tolist(), strict=True
    ):
        probabilities = [math.exp(logit) / sum(map(math.exp, class_logits)) for logit in class_logits]
        entropies.append(-sum(p * math.log(p) for p in probabilities) / 4)
        agreements.append(
            -sum(math.log(1 / (1 + math.exp(ova_logits[k] - ova_logits[4 + k])) + 1e-8) for k in range(4)) / 4
        )
    actual = {name: term.item() for name, term in method.compute_generator_terms(features).items()}
    assert actual == pytest.approx({"entropy": 2 * np.mean(entropies), "agreement": 3 * np.mean(agreements)}, abs=1e-10)


@pytest.mark.parametrize("term", ["entropy", "agreement"])
def test_generator_term_trains_generator_and_leaves_ovanet_unchanged(term):
    base_settings = {"negatives": "generation", "negative_threshold": 0, "gan_steps": 2}
    base_settings |= {"gan_entropy_weight": 0, "gan_agreement_weight": 0}
    generators = []
    for settings in (base_settings, base_settings | {f"gan_{term}_weight": 0.1}):
        trainer = train_first_half(**settings)
        method = trainer.method.eval()
        initial_state = {name: value.clone() for name, value in method.state_dict().items()}
        method.zero_grad()
        method.stage = 1
        list(method.start_stage(trainer))
        changed_names = {
            name for name, value in method.state_dict().items() if not torch.equal(value, initial_state[name])
        }
        assert {name.partition(".")[0] for name in changed_names} == {"gan", "mined"}
        assert all(parameter.grad is None for parameter in method.parameters())
        generators.append(method.gan.generator)
    assert not torch.equal(*(generator.layers[0].weight for generator in generators))

    fake_images = method.gan.generator.requires_grad_().generate_images(sample_noise(8))
    gradients = torch.autograd.grad(
        method.compute_generator_terms(trainer.features(fake_images))[term], method.gan.generator.parameters()
    )
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


def test_gan_learns_from_20_images():
    digits = torch.tensor(load_digits().images[:20] / 16).float()[:, None].expand(-1, 3, -1, -1)
    with fork_torch_rng(0, "test"):
        gan = GAN(8)

    def compute_correlation():
        return np.corrcoef(gan.generator.generate_images(sample_noise(64)).mean(0).flatten(), digits.mean(0).flatten())[
            0, 1
        ]

    assert compute_correlation() < 0.3
    list(gan.fit_images([digits], lambda fake_images: {}, 40, seed=0))
    assert compute_correlation() > 0.6


def test_resuming_during_gan_training_gives_identical_state():
    settings = {"negatives": "generation", "negative_threshold": 0, "gan_steps": 4}
    uninterrupted, interrupted, resumed = (
        train_first_half(**settings),
        train_first_half(**settings),
        build_cpu_trainer(**settings),
    )
    gan_steps = interrupted.launch_steps(12)
    for _ in range(2):
        next(gan_steps)
    assert (interrupted.step, interrupted.method.gan.done) == (6, 2)
    resumed.load_state(interrupted.get_state())
    for trainer in (uninterrupted, resumed):
        trainer.train_until(12)
    np.testing.assert_equal(*(trainer.get_state() | {"seconds": 0} for trainer in (uninterrupted, resumed)))


def test_generator_resolution_is_64_for_large_images():
    generator = Generator(224)
    assert generator(sample_noise(2)).shape == (2, 3, 64, 64)
    assert generator.generate_images(sample_noise(2)).shape == (2, 3, 224, 224)
