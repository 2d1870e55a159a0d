"""`study predict`: classifies new images with an exported model."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from analysis.formats import format_csv
from study.reporting.embedded_code import find_method_paths
from study.reporting.prediction_tables import build_prediction_table
from trainables.data.image_directory import has_image_extension, list_image_files
from trainables.data.images.decoding import IMAGE_EXTENSIONS
from trainables.data.lists.list_parser import read_list_lines
from trainables.data.lists.list_paths import find_files
from trainables.errors import InputError, prefix_errors
from trainables.inference.predictor import Predictor
from trainables.storage.atomic_write import replace_atomically, write_atomically

PREDICTION_HEADER = "path,prediction,best_class,unknown_score"
FEATURES_TRAILER = b"\nuda-study features\n"  # identifies the file; NumPy ignores bytes after the array


def predict_images(
    model: Path,
    images: Path,
    out: Path | None,
    threshold: float | str | None,
    features: Path | None,
    *,
    trust_code: bool,
    force: bool,
) -> pd.DataFrame:
    """Return one prediction per image, and write the `out` and `features` files. See `study.predict`."""
    if model.suffix == ".onnx":
        raise InputError(f"{model} is for onnxruntime; pass the .safetensors file that `study export --model` writes")
    if out and features and out.resolve() == features.resolve():
        raise InputError(f"--out and --features both name {out}; pass two different files")
    for path in filter(None, (out, features)):
        _check_output_path(path, images, force=force)
    threshold_override = _parse_threshold(threshold)
    files = _list_image_files(images)
    model_directory = model.resolve().parent
    method_paths = find_method_paths(model_directory.parent) if model_directory.name == "best" else {}
    predictor = Predictor(model, trust_code=trust_code, method_paths=method_paths)
    logits, scores, feature_vectors = predictor.predict_files(files, keep_features=features is not None)
    effective_threshold = predictor.threshold if threshold_override is None else threshold_override
    table = build_prediction_table(files, predictor.card.classes, logits, scores, effective_threshold)
    if out:
        write_atomically(out, format_csv(table))
    if features and feature_vectors is not None:
        with replace_atomically(features) as temporary, temporary.open("wb") as file:
            np.save(file, feature_vectors)
            file.write(FEATURES_TRAILER)
    return table


def _check_output_path(path: Path, images: Path, *, force: bool) -> None:
    """Create the parent directory of `path`, and raise `InputError` if `path` must not or cannot be written."""
    # Even with `force`, an output must not overwrite a model, the list file or an image.
    is_model_or_image = path.name.lower().endswith((".safetensors", ".onnx", *IMAGE_EXTENSIONS))
    if path.is_dir() or is_model_or_image or path.resolve() == images.resolve():
        raise InputError(f"{path} would be replaced; pass a .csv file for --out, and a .npy file for --features")
    if path.exists() and path.stat().st_size and not (force or _is_earlier_output(path)):
        raise InputError(
            f"{path} would be replaced, and it is not an earlier output of this command; pass another file, "
            "or add --force"
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


def _is_earlier_output(path: Path) -> bool:
    """Return whether this command wrote `path`. A prediction file to which the user added a column does not count."""
    with path.open("rb") as file:
        header = file.readline(100).decode("utf-8-sig", "replace").strip()
        file.seek(max(0, path.stat().st_size - len(FEATURES_TRAILER)))
        return header == PREDICTION_HEADER or file.read() == FEATURES_TRAILER


def _parse_threshold(raw_threshold: float | str | None) -> float | None:
    if raw_threshold is None:
        return None
    try:
        value = math.inf if raw_threshold == "none" else float(raw_threshold)
    except ValueError:
        value = math.nan
    if math.isnan(value):
        raise InputError(f"--threshold is {raw_threshold}, but it should be a number, or none")
    return value


def _list_image_files(images: Path) -> list[Path]:
    if not images.exists():
        raise InputError(f"{images} does not exist")
    if images.is_dir():
        if not (files := list_image_files(images)):
            raise InputError(f"{images} contains no images")
        return files
    if has_image_extension(images.name):
        return [images]
    with prefix_errors(images):
        return find_files({line.number: line.path for line in read_list_lines(images)}, images, images.parent)
