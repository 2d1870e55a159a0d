"""Custom methods that use the names of release 0.1.0."""

import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file

from trainables.errors import InputError
from trainables.inference.model_file import serialize_exported_model
from trainables.inference.predictor import Predictor
from trainables.methods.ovanet import OVANet
from trainables.methods.registry import METHODS
from trainables.methods.user_method import load_custom_method
from trainables.models.backbones import build_standard_network
from trainables.user_code.method_code import UserCode
from trainables.user_code.migration import RENAMED_ATTRIBUTES, RENAMED_GLOBALS, migrate_sources

RELEASED_SOURCES = {
    "mine.py": """
from dataclasses import dataclass

import scoring
from torch import nn

from trainables.feed import Generated
from trainables.losses import entropy, rejection
from trainables.methods.ovanet import OVANet


class Mine(OVANet):
    @dataclass(frozen=True)
    class Settings(OVANet.Settings):
        def for_classes(self, classes):
            return super().for_classes(classes)

    def add_heads(self):
        super().add_heads()
        self.settings.for_classes(self.problem.classes)
        self.view = Generated(make=None, latent=4)
        with self.stream("extra"):
            self.extra = nn.Linear(self.backbone.width, 3, bias=False)

    def verdicts(self, features):
        return super().verdicts(features) / 2

    def unknown_score(self, features, logits):
        return super().unknown_score(features, logits) + entropy(logits) + scoring.score(self.extra(features))
""",
    "scoring.py": "from trainables import losses\ndef score(logits): return 3 * losses.entropy(logits)",
}
CLASSES = ["a", "b", "c"]


def write_released_model(path):
    """Write a model as release 0.1.0 does: format 1, the complete sources and no checksum. Return its tensors."""
    settings = OVANet.Settings(backbone="small", image_size=16)
    torch.manual_seed(0)
    backbone_state = build_standard_network(settings).state_dict()
    tensors = {f"backbone.network.{name}": tensor for name, tensor in backbone_state.items()}
    for name, row_count in {"classifier": 3, "one_vs_all": 6, "extra": 3}.items():
        tensors[f"{name}.weight"] = torch.randn(row_count, 64)
    card = {
        "method": "Mine",
        "settings": {key: value for key, value in asdict(settings).items() if key not in ("mean", "std", "precision")},
        "target_images": 10,
        "run": "0" * 20,
        "weights_digest": None,
        "code": {"entry": "mine.py", "sources": RELEASED_SOURCES},
        "classes": CLASSES,
        "threshold": 0.5,
        "rejection": "",
        "preprocessing": {},
        "format": 1,
    }
    save_file(tensors, path, {"uda-study": json.dumps(card)})
    return tensors


@pytest.mark.parametrize("is_exported_again", [False, True])
def test_released_model_predicts_with_its_embedded_code(is_exported_again, tmp_path):
    tensors = write_released_model(path := tmp_path / "model.safetensors")
    if is_exported_again:
        path.write_bytes(serialize_exported_model(path, CLASSES, 0.5))
        with safe_open(path, "pt") as file:
            assert json.loads(file.metadata()["uda-study"])["format"] == 2
    image_path = tmp_path / "image.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)).save(image_path)

    _, scores, features = Predictor(path, trust_code=True).predict_files([image_path], keep_features=True)

    logits, ova_logits, extra_logits = (
        tensors[f"{name}.weight"] @ torch.from_numpy(features[0]) for name in ("classifier", "one_vs_all", "extra")
    )
    entropy, extra_entropy = (torch.distributions.Categorical(logits=row).entropy() for row in (logits, extra_logits))
    expected = ova_logits.view(2, 3).softmax(0)[0, logits.argmax()] / 2 + entropy + 3 * extra_entropy
    assert scores.tolist() == pytest.approx([expected.item()], rel=1e-4)


@pytest.mark.parametrize(
    ("source", "expected_name"),
    [
        ("from trainables.losses import entropy as result", "compute_entropy"),
        ("from trainables.losses import *\nresult = contrastive", "compute_contrastive_loss"),
        ("import trainables.losses\nresult = trainables.losses.rejection", "compute_rejection_loss"),
        ("import trainables.feed as feed\nresult = feed.Generated", "GeneratedView"),
        ("import trainables.streams\nresult = trainables.streams.stream", "create_rng"),
        ("from trainables import streams\nresult = streams.torch_stream", "fork_torch_rng"),
        ("from trainables.gan import GAN as result", "GAN"),
        ("from trainables.methods.dance import Dance\nresult = Dance.stream", "fork_rng"),
        ("import torch\nresult = torch.cuda.stream", "stream"),
    ],
)
def test_import_resolves_to_current_definition(source, expected_name):
    exec(migrate_sources({"mine.py": source})["mine.py"], namespace := {})
    assert namespace["result"].__name__ == expected_name


@pytest.mark.parametrize("assignment", ["self.verdicts = 1", "self.register_buffer('verdicts', 1)"])
def test_user_assigned_attribute_keeps_its_name(assignment):
    sources = {"a.py": assignment, "b.py": "self.verdicts"}
    assert migrate_sources(sources) == sources


def test_migration_targets_exist():
    for module, names in RENAMED_GLOBALS.items():
        exec(migrate_sources({"mine.py": f"from {module} import {', '.join(names)}"})["mine.py"], {})
    classes = [cls for method in METHODS.values() for cls in (method, method.Settings)]
    assert set(RENAMED_ATTRIBUTES.values()) <= {name for cls in classes for name in dir(cls)}


def test_method_file_with_outdated_override_is_rejected(tmp_path):
    source = "from trainables.methods.dance import Dance\nclass Mine(Dance):\n    class Settings(Dance.Settings):\n"
    source += "        def for_classes(self, classes): return self"
    with pytest.raises(InputError, match="Settings defines for_classes, which is now called resolve_defaults"):
        load_custom_method("Mine", UserCode(tmp_path, "mine.py", {"mine.py": source}))
