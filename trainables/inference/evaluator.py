"""The prediction loop, shared by the trainer and by exported models."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from trainables.methods.contract import Method
from trainables.runtime.device import disable_autotuning


class BatchPrediction(NamedTuple):
    """A method's outputs for one batch of B images, on the device."""

    features: Tensor  # B × width
    logits: Tensor  # B × K
    unknown_scores: Tensor  # B


@contextmanager
def use_evaluation_mode(method: Method) -> Iterator[None]:
    """Restore each module's mode afterwards. `method.train()` would also change those that were not training."""
    modes = [(module, module.training) for module in method.modules()]
    try:
        method.eval()
        yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def predict_batches(
    method: Method, batches: Iterable[Tensor], extract_features: Callable[[Tensor], Tensor]
) -> Iterator[BatchPrediction]:
    """Yield the prediction of each batch, without waiting for the device. `method` must be in evaluation mode.

    Gradients and cuDNN autotuning are disabled only while a batch is computed, so the caller may run other code,
    such as another run's steps, between batches.
    """
    for inputs in batches:
        with torch.no_grad(), disable_autotuning():
            features = extract_features(inputs)
            logits = method.logits(features)
            unknown_scores = method.unknown_score(features, logits)
        _check_shape("logits", logits, (len(inputs), method.problem.classes))
        _check_shape("unknown_score", unknown_scores, (len(inputs),))
        yield BatchPrediction(features, logits, unknown_scores)


def predict_target(
    method: Method,
    batches: Iterable[Tensor],
    extract_features: Callable[[Tensor], Tensor],
    fitted_count: int | None = None,
) -> Iterator[BatchPrediction | None]:
    """Like `predict_batches`, but first call `method.fit_prediction` on the first `fitted_count` images.

    It yields None for each batch whose prediction has to wait for that call.
    """
    if type(method).fit_prediction is Method.fit_prediction:
        yield from predict_batches(method, batches, extract_features)
        return
    feature_batches = yield from extract_feature_batches(batches, extract_features)
    with torch.no_grad():
        method.fit_prediction(torch.cat(feature_batches)[:fitted_count])
    yield from predict_batches(method, feature_batches, lambda features: features)


def extract_feature_batches(
    batches: Iterable[Tensor], extract_features: Callable[[Tensor], Tensor]
) -> Generator[None, None, list[Tensor]]:
    """Return the features of each batch. It yields between batches, as `predict_batches` does."""
    feature_batches = []
    for inputs in batches:
        with torch.no_grad(), disable_autotuning():
            feature_batches.append(extract_features(inputs))
        yield
    return feature_batches


def _check_shape(function_name: str, result: Tensor, expected: tuple[int, ...]) -> None:
    if result.shape != expected:
        raise ValueError(f"{function_name} returned the shape {tuple(result.shape)}, but it should be {expected}")
