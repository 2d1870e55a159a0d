"""The ONNX file of an exported model. This module needs the packages of the `onnx` extra."""

import json
from collections.abc import Iterable
from typing import Any

import onnx
import torch

from trainables.errors import InputError
from trainables.inference.onnx_check import OnnxMismatchError, check_onnx_model, generate_probe_images
from trainables.inference.onnx_graph import BATCH_DIMENSION, ServingNetwork, convert_by_export, convert_by_tracing
from trainables.inference.predictor import Predictor

MAX_FILE_BYTES = 2**31 - 1  # of a protobuf message
EXAMPLE_BATCH_SIZE = 3  # the exporters treat a size of 1 as constant


def serialize_onnx_model(predictor: Predictor) -> bytes:
    """Return a verified ONNX file that predicts like `predictor`, which must be on the CPU."""
    weight_bytes = sum(parameter.nbytes for parameter in predictor.backbone.parameters())
    if weight_bytes > MAX_FILE_BYTES:
        raise InputError(
            f"backbone {predictor.settings.backbone} has {weight_bytes / 2**30:.1f} GiB of weights, but an ONNX file "
            "is limited to 2 GiB; use a smaller backbone, or use --model and `study predict`"
        )
    network = ServingNetwork(predictor)
    images = torch.from_numpy(generate_probe_images(predictor.settings.stored_size)[:EXAMPLE_BATCH_SIZE])
    try:
        try:
            return _serialize_checked_model(convert_by_tracing(network, images), predictor)
        except Exception:  # the slower exporter supports more, and reports the cause better
            return _serialize_checked_model(convert_by_export(network, images), predictor)
    except Exception as error:  # a custom method, the exporters and onnxruntime raise many types
        raise InputError(_describe_failure(error, predictor)) from error


def _serialize_checked_model(model: onnx.ModelProto, predictor: Predictor) -> bytes:
    """Replace the exporter's annotations with the shapes and metadata, and return the checked file."""
    _remove_annotations(model)
    shapes: list[list[str | int]] = [
        [BATCH_DIMENSION, len(predictor.card.classes)],
        [BATCH_DIMENSION],
        [BATCH_DIMENSION],
    ]
    for output, shape in zip(model.graph.output, shapes, strict=True):
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(output.type.tensor_type.elem_type, shape))
    onnx.helper.set_model_props(model, _build_metadata(predictor))
    content: bytes = model.SerializeToString()
    check_onnx_model(content, predictor)
    return content


def _remove_annotations(message: Any) -> None:
    """Clear the docstrings and metadata in a protobuf message recursively. They contain stack traces with paths."""
    if isinstance(message, onnx.TensorProto):  # listing its fields would copy the weights
        message.ClearField("doc_string")
        message.ClearField("metadata_props")
        return
    for field, value in message.ListFields():
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            for child in value if isinstance(value, Iterable) else [value]:
                _remove_annotations(child)


def _build_metadata(predictor: Predictor) -> dict[str, str]:
    """Return JSON values by key. `preprocessing` has only the steps that the caller must apply."""
    card = predictor.card
    caller_steps = ("decode", "bit_depth", "resize", "interpolation")
    preprocessing = {name: card.preprocessing[name] for name in caller_steps if name in card.preprocessing}
    metadata = {
        "classes": card.classes,
        "preprocessing": preprocessing | {"jpeg_draft": [2 * predictor.settings.stored_size] * 2},
        "threshold": card.threshold,
        "rejection": card.rejection,
        "method": card.method,
        "run": card.run,
    }
    return {key: json.dumps(value) for key, value in metadata.items()}


def _describe_failure(error: BaseException, predictor: Predictor) -> str:
    if isinstance(error, OnnxMismatchError):
        problem = f"the ONNX file differs from the model: {error}"
    else:
        while error.__cause__:
            error = error.__cause__
        first_line = str(error).strip().partition("\n")[0]
        problem = f"the model cannot be converted to ONNX ({type(error).__name__}: {first_line})"
    if not predictor.card.code:
        return f"{problem}. Use another backbone than {predictor.settings.backbone}, or use --model and `study predict`"
    return (
        f"{problem}. In {predictor.card.code['entry']}, `logits` and `unknown_score` must treat each image "
        "independently, with deterministic tensor operations that ONNX supports: no NumPy, `.item()` or `if` on a "
        "tensor. Otherwise use --model and `study predict`"
    )
