"""The comparison of an ONNX file, run by onnxruntime, with the model from which it was converted."""

from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from PIL import Image

from trainables.inference.onnx_graph import INPUT_NAME, OUTPUT_NAMES, UNKNOWN
from trainables.inference.predictor import Predictor
from trainables.runtime.process import count_usable_cores

BATCH_SIZES = (1, 2, 5)
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-3, 1e-4  # the first is relative to an output's largest magnitude
FATAL_LOG_LEVEL = 4


class OnnxMismatchError(Exception):
    """An output of the ONNX file differs from the model's."""


def generate_probe_images(image_size: int) -> NDArray[np.uint8]:
    """Return images that differ in color, contrast and spatial frequency.

    Pixel noise alone gives nearly equal features for every image and every crop, which would hide an error.
    """
    rng, images = np.random.default_rng(0), []
    for grid_size in np.geomspace(2, image_size, sum(BATCH_SIZES)).round().astype(int):
        grid = rng.uniform(rng.uniform(0, 100, 3), rng.uniform(156, 256, 3), (grid_size, grid_size, 3))
        images.append(Image.fromarray(grid.astype(np.uint8)).resize((image_size, image_size), Image.Resampling.BICUBIC))
    return np.stack([np.asarray(image) for image in images])


def check_onnx_model(content: bytes, predictor: Predictor) -> None:
    """Raise OnnxMismatchError unless `content` predicts like `predictor`, at each of BATCH_SIZES.

    `predictor` gets all images in one batch, so an output that depends on the rest of its batch is a mismatch too.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = FATAL_LOG_LEVEL
    options.intra_op_num_threads = count_usable_cores()  # the default ignores the limits of a container or job
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    images = generate_probe_images(predictor.settings.stored_size)
    expected_logits, expected_scores, _ = predictor.predict_pixels([images])
    for rows in np.split(np.arange(len(images)), np.cumsum(BATCH_SIZES)[:-1]):
        logits, scores, predictions = session.run(OUTPUT_NAMES, {INPUT_NAME: images[rows]})
        _check_output("logits", logits, expected_logits[rows], _compute_tolerance(expected_logits))
        _check_output("unknown_score", scores, expected_scores[rows], _compute_tolerance(expected_scores))
        # From the file's outputs, because rounding can move a score across the threshold.
        _check_output("prediction", predictions, np.where(scores > predictor.threshold, UNKNOWN, logits.argmax(1)), 0)


def _compute_tolerance(values: NDArray[Any]) -> float:
    return ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _check_output(name: str, actual: NDArray[Any], expected: NDArray[Any], tolerance: float) -> None:
    if actual.shape != expected.shape:
        raise OnnxMismatchError(f"its {name} has the shape {actual.shape}, but it should be {expected.shape}")
    is_different = ~np.isclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    if is_different.any():
        raise OnnxMismatchError(
            f"at batch size {len(actual)}, its {name} is {actual[is_different][0]:.6g} where the model's is "
            f"{expected[is_different][0]:.6g}"
        )
