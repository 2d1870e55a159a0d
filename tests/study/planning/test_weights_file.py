import argparse
import os

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from tests.studies import load_plan, write_study
from trainables.errors import InputError
from trainables.storage.array_dict import add_prefix
from trainables.storage.digests import compute_file_digest


@pytest.fixture(scope="module")
def state():
    return {
        name: torch.randint_like(value, 1, 9) for name, value in timm.create_model("resnet10t").state_dict().items()
    }


def build_zero_state(state):
    return {name: torch.zeros_like(value) for name, value in state.items()}


def prepare_run(directory, content, name="weights.pth", **settings):
    save = save_file if name.endswith("safetensors") else torch.save
    save(content, directory / name)
    plan = load_plan(write_study(directory, **{"backbone": "resnet10t", "weights": name} | settings))
    plan.prepare_cache()
    return plan.cells[0].base.build_run_spec(0)


LAYOUTS = {
    "unwrapped": lambda state: state,
    "data_parallel": lambda state: {"state_dict": add_prefix("module.", state), "args": argparse.Namespace(lr=1)},
    "moco": lambda state: {
        "state_dict": add_prefix("module.encoder_q.", state) | add_prefix("module.encoder_k.", build_zero_state(state))
    },
    "lightning": lambda state: {
        "state_dict": add_prefix("backbone.", state) | {"head.weight": torch.ones(2)},
        "epoch": 3,
    },
    "nested": lambda state: {"network": add_prefix("trunk.body.", state), "optimizer": {"state": {0: torch.ones(1)}}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backbone_loads_completely_and_only_unprefixed_files_keep_released_hash(layout, state, tmp_path):
    spec = prepare_run(tmp_path, LAYOUTS[layout](state))
    expected = {name: value for name, value in state.items() if not name.startswith("fc.")}
    torch.testing.assert_close(load_file(spec.initial_weights), expected, rtol=0, atol=0)
    assert (spec.weights_digest == compute_file_digest(tmp_path / "weights.pth")) == (
        layout in ("unwrapped", "data_parallel")
    )


def test_position_embeddings_of_a_transformer_are_resized(tmp_path):
    state = timm.create_model("test_vit").state_dict()
    spec = prepare_run(tmp_path, add_prefix("encoder.", state), "vit.safetensors", backbone="test_vit", image_size=32)
    loaded = load_file(spec.initial_weights)
    assert loaded["pos_embed"].shape[1] == 5 < state["pos_embed"].shape[1]
    assert torch.equal(loaded["blocks.1.attn.qkv.weight"], state["blocks.1.attn.qkv.weight"])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda state: {"other": torch.ones(3)}, "tensors are missing, such as conv1.0.weight"),
        (lambda state: {key: value for key, value in state.items() if "layer4" not in key}, "such as layer4"),
        (lambda state: state | {"bn1.weight": torch.ones(3)}, "size mismatch for bn1.weight"),
        (lambda state: {"student": state, "teacher": state}, "2 times, under student. and teacher."),
        (lambda state: [1, 2], "it contains no tensors"),
    ],
)
def test_incomplete_or_ambiguous_file_is_rejected(transform, message, state, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare_run(tmp_path, transform(state))


def test_pickled_call_is_not_run(state, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(InputError, match="Python objects other than tensors"):
        prepare_run(tmp_path, {"state_dict": state, "extra": Call()})
    assert not (tmp_path / "created").exists()
