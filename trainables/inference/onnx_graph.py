"""The network of an ONNX file, and its conversion by PyTorch's two exporters."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import onnx
import torch
from torch import Tensor, nn
from torch.jit import TracerWarning  # type: ignore[attr-defined]

from trainables.inference.predictor import Predictor
from trainables.models.backbones import build_standard_network
from trainables.models.dense_conv import build_standard_state_dict

INPUT_NAME, OUTPUT_NAMES, BATCH_DIMENSION = "images", ["logits", "unknown_score", "prediction"], "N"
OPSET_VERSION = 18
UNKNOWN = -1


class ServingNetwork(nn.Module):
    """Maps resized images, as bytes, to the outputs of an ONNX file.

    The backbone is rebuilt with its library's layers, because the optimized ones select an algorithm by batch size.
    """

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        settings = predictor.settings
        self.network = build_standard_network(settings)
        self.network.load_state_dict(build_standard_state_dict(predictor.backbone.network), assign=True)
        self.mean, self.std = predictor.backbone.mean, predictor.backbone.std
        self.adapter = predictor.adapter or nn.Identity()
        self.method, self.threshold = predictor.method, predictor.threshold
        self.crop_start = round((settings.stored_size - settings.image_size) / 2)
        self.crop_end = self.crop_start + settings.image_size
        self.eval()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cropped = images[:, self.crop_start : self.crop_end, self.crop_start : self.crop_end]
        normalized = (cropped.permute(0, 3, 1, 2).float() / 255 - self.mean) / self.std
        features = self.adapter(self.network(normalized))
        logits = self.method.logits(features)
        unknown_scores = self.method.unknown_score(features, logits).float()
        return logits.float(), unknown_scores, torch.where(unknown_scores > self.threshold, UNKNOWN, logits.argmax(1))


def convert_by_tracing(network: ServingNetwork, images: Tensor) -> onnx.ModelProto:
    """Convert with the TorchScript exporter, which is several times faster than `torch.export`.

    A trace stores a Python value that was computed from a tensor as a constant, so its warning is an error here.
    The libraries' layers do that only to check shapes.
    """
    file = io.BytesIO()
    with _suppress_output(), torch.no_grad():
        warnings.filterwarnings("error", category=TracerWarning, module=r"(?!(timm|torch)(\.|$))")
        torch.onnx.export(
            network,
            (images,),
            file,  # type: ignore[arg-type]
            input_names=[INPUT_NAME],
            output_names=OUTPUT_NAMES,
            opset_version=OPSET_VERSION,
            dynamic_axes={INPUT_NAME: {0: BATCH_DIMENSION}},
            dynamo=False,
        )
    return onnx.load_model_from_string(file.getvalue())


def convert_by_export(network: ServingNetwork, images: Tensor) -> onnx.ModelProto:
    """Convert with `torch.export`, which supports more operators and, in strict mode, `len` of a batch."""
    dynamic_shapes = ({0: torch.export.Dim(BATCH_DIMENSION)},)
    with _suppress_output(), torch.no_grad():
        program = torch.onnx.export(
            torch.export.export(network, (images,), dynamic_shapes=dynamic_shapes, strict=True),
            input_names=[INPUT_NAME],
            output_names=OUTPUT_NAMES,
            opset_version=OPSET_VERSION,
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


@contextmanager
def _suppress_output() -> Iterator[None]:
    """Discard the exporters' warnings, logs and printed graphs. Their exceptions contain the cause of a failure."""
    disabled_level = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
