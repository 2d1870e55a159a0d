"""`study export --onnx`: converts a model file to ONNX. The optional packages are imported only on request."""

import importlib
import importlib.util
import os
import tempfile
from pathlib import Path

import torch

from study.reporting.embedded_code import find_method_paths
from trainables.errors import InputError
from trainables.inference.predictor import Predictor


def check_onnx_packages() -> None:
    """Raise InputError if a package of the `onnx` extra is missing."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import
    try:
        for name in ("onnx", "onnxruntime"):
            importlib.import_module(name)
        if not importlib.util.find_spec("onnxscript"):  # its import is slow, and few conversions need it
            raise ModuleNotFoundError("No module named 'onnxscript'")
    except ImportError as error:
        raise InputError(
            f"--onnx needs the packages of the onnx extra ({error}); install them with "
            "`pip install '.[onnx]'` in the source directory"
        ) from error


def convert_to_onnx(model_content: bytes, study_directory: Path) -> bytes:
    """Return the ONNX file for the content of a safetensors model. This runs a custom method's code."""
    from trainables.inference.onnx_file import serialize_onnx_model

    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory) / "model.safetensors"
        path.write_bytes(model_content)
        method_paths = find_method_paths(study_directory)
        return serialize_onnx_model(
            Predictor(path, trust_code=True, method_paths=method_paths, device=torch.device("cpu"))
        )
