from dataclasses import replace
from functools import cache

import pytest

from tests.custom_data import SOURCE_CLASSES, TARGET_CLASSES
from tests.photos import write_class_directories
from trainables.data.catalog import KNOWN_DOMAINS


@pytest.fixture(scope="session", autouse=True)
def cached_demo_domains():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("fonts", "handwriting"):
            patch.setitem(KNOWN_DOMAINS, name, replace(KNOWN_DOMAINS[name], load=cache(KNOWN_DOMAINS[name].load)))
        yield


@pytest.fixture
def files(tmp_path):
    return {
        "s": write_class_directories(tmp_path / "s", SOURCE_CLASSES),
        "t": write_class_directories(tmp_path / "t", TARGET_CLASSES),
    }
