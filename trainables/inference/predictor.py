"""Prediction on image files with an exported model. It needs no data set, cache or model hub."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainables.data.class_names import format_truncated_list
from trainables.data.images.image_cache import decode_images
from trainables.data.images.inspection import inspect_files
from trainables.errors import InputError
from trainables.inference.evaluator import predict_batches
from trainables.inference.model_file import read_model
from trainables.inference.prediction_state import find_missing_tensors, restore_method
from trainables.loaders.augmentation import apply_eval_transform
from trainables.loaders.batch_loader import get_eval_batch_size
from trainables.methods.contract import Problem
from trainables.methods.registry import find_method
from trainables.methods.user_method import wrap_user_errors
from trainables.models.backbones import Adapter, build_image_backbone
from trainables.models.dense_conv import build_standard_state_dict
from trainables.runtime.device import configure_device, upload_array
from trainables.runtime.process import count_usable_cores
from trainables.storage.array_dict import add_prefix, filter_by_prefix
from trainables.storage.integrity import is_intact_safetensors
from trainables.user_code.method_code import UserCode

Array = NDArray[np.float32]


class Predictor:
    """A model loaded from a file that `study export --model` wrote.

    It computes in float32 at any training precision, so its labels are those of the ONNX file on every device.
    """

    def __init__(
        self,
        path: Path,
        *,
        trust_code: bool = False,
        method_paths: Mapping[str, Path] | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`method_paths` maps `file.py:Class` to the `__file__` of embedded code. The default is beside `path`."""
        self.card, tensors = read_model(path)
        if not self.card.classes:
            raise InputError(
                f"{path} contains the weights of a run, not an exported model; create one with `study export --model`"
            )
        if self.card.code and not trust_code:
            raise InputError(
                f"{path} predicts with custom Python code ({self.card.code['entry']}), which would run on this "
                "machine. If you trust its author, add --trust-code"
            )
        self._device = device or configure_device(thread_count=count_usable_cores()).device
        code = None
        if self.card.code:
            method_path = (method_paths or {}).get(f"{self.card.code['entry']}:{self.card.method}", path.absolute())
            code = UserCode(method_path.parent, **self.card.code)
        with _explain_missing_file(path) if code else nullcontext():
            self._restore_modules(path, code, tensors)

    def _restore_modules(self, path: Path, code: UserCode | None, tensors: dict[str, Tensor]) -> None:
        method_class = find_method(self.card.method, code)
        self.settings = settings = method_class.Settings(**self.card.settings)
        problem, device = Problem(len(self.card.classes), self.card.target_images, 0), self._device
        try:
            self.backbone = build_image_backbone(settings, filter_by_prefix("backbone.network.", tensors), 0)
            method_backbone = Adapter(self.backbone.width) if settings.freeze else self.backbone
            self.method = restore_method(method_class, settings, method_backbone, problem, tensors, device)
            self.adapter = self.method.backbone if settings.freeze else None  # the method may have replaced it
            backbone_state = add_prefix("backbone.", build_standard_state_dict(self.backbone))
            missing_names = [name for name in backbone_state if name not in tensors]
            if self.adapter:
                load_result = self.adapter.load_state_dict(filter_by_prefix("adapter.", tensors), strict=False)
                missing_names += [f"adapter.{name}" for name in load_result.missing_keys]
            missing_names += find_missing_tensors(self.method, tensors, device)
        except RuntimeError as error:
            raise InputError(f"{path} cannot be loaded: {error}") from error
        if missing_names:
            raise InputError(
                f"{path} is missing {len(missing_names):,} of the tensors that prediction reads "
                f"({format_truncated_list(missing_names)}); write it again with `study export --model`"
            )
        if not is_intact_safetensors(path):
            raise InputError(
                f"{path} is damaged: its tensors do not match its checksum; copy it again, or write it again with "
                "`study export --model`"
            )
        for module in (self.backbone, self.method):
            module.to(device).eval()

    @property
    def threshold(self) -> float:
        return math.inf if self.card.threshold is None else self.card.threshold

    def predict_files(self, files: Sequence[Path], *, keep_features: bool = False) -> tuple[Array, Array, Array | None]:
        """Return the logits, the unknown scores and, with `keep_features`, the features."""
        return self.predict_pixels(self._iter_batches(files), keep_features=keep_features)

    def predict_pixels(
        self, pixel_batches: Iterable[NDArray[np.uint8]], *, keep_features: bool = False
    ) -> tuple[Array, Array, Array | None]:
        """Like `predict_files`, for batches of resized images, each B × size × size × 3 bytes."""
        batches = (upload_array(pixels, self._device) for pixels in pixel_batches)
        logits, scores, features = [], [], []
        for prediction in predict_batches(self.method, batches, self._extract_features):
            logits.append(prediction.logits)
            scores.append(prediction.unknown_scores)
            if keep_features:
                features.append(prediction.features.cpu())
        return (
            torch.cat(logits).cpu().numpy(),
            torch.cat(scores).cpu().numpy(),
            torch.cat(features).numpy() if features else None,
        )

    def _extract_features(self, pixels: Tensor) -> Tensor:
        with _disable_tf32_convolutions():
            features: Tensor = self.backbone(apply_eval_transform(pixels, self.settings.image_size))
        if self.adapter:
            features = self.adapter(features)
        return features

    def _iter_batches(self, files: Sequence[Path]) -> Iterator[NDArray[Any]]:
        image_size = self.settings.stored_size
        batch_size = get_eval_batch_size(self.settings, self._device)
        inspection = inspect_files(files)
        # The bit depth of the training data is the minimum, so that a dark image is scaled as it was in training.
        bit_depth = max(self.card.preprocessing.get("bit_depth", 0), inspection.bit_depth or 0)
        for warning in inspection.format_warnings("The input", files, bit_depth):
            print(warning, flush=True)
        images = decode_images(files, None, image_size, bit_depth, f"Labeling {len(files):,} images")
        while batch := list(islice(images, batch_size)):
            yield np.frombuffer(bytearray().join(batch), np.uint8).reshape(-1, image_size, image_size, 3)


@contextmanager
def _disable_tf32_convolutions() -> Iterator[None]:
    """By default, cuDNN rounds the inputs of a float32 convolution to a 10-bit mantissa."""
    conv = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = previous_precision


@contextmanager
def _explain_missing_file(model_path: Path) -> Iterator[None]:
    """Convert any exception in a model's code to an InputError, and add the fix if a data file is missing."""
    try:
        with wrap_user_errors():
            yield
    except InputError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        raise InputError(
            f"the code of {model_path} reads a file that a model does not contain; copy it from the method's project "
            f"to the path in this error: {error}"
        ) from error
