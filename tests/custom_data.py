"""Helpers for a study whose source and target are the directories `s` and `t`."""

import re

import pytest

from tests.studies import load_plan, write_study
from trainables.errors import InputError

SOURCE_CLASSES, TARGET_CLASSES = ["back_pack", "bike", "mug"], ["back_pack", "mug", "pen", "ruler"]
CUSTOM_DATA_SETTINGS = {"source": "s", "target": "t", "setting": ..., "image_size": 8, "batch_size": 4, "seeds": 1}


def build_base_configuration(directory, data="data", **settings):
    return load_plan(write_study(directory, **CUSTOM_DATA_SETTINGS | settings), directory / data).cells[0].base


def compute_identity(directory, **settings):
    return build_base_configuration(directory, **settings).identity


def assert_rejected(message, directory, **settings):
    with pytest.raises(InputError, match=re.escape(message)):
        load_plan(write_study(directory, **CUSTOM_DATA_SETTINGS | settings), directory / "data").check_inputs()
