"""A built-in domain's label applies under both of its spellings."""

import pytest

from analysis.display.names import DisplayNames, list_label_keys
from analysis.metadata import CellInfo, StudyMetadata, TaskInfo


def build_metadata(task):
    cell, task_info = CellInfo({}, task, "dance", "dance"), TaskInfo([], [], has_test_part=False)
    return StudyMetadata("study", [], [cell], {task: task_info}, {}, [0], 0.3, False, False, [])


@pytest.mark.parametrize("key", ["amazon", "office31/amazon"])
def test_either_spelling_renames_task_and_pair(key):
    metadata = build_metadata(task := "office31/amazon → office31/dslr")
    names = DisplayNames(metadata, {key: "Shop"})
    assert key in list_label_keys(metadata)
    assert names.get_task_name(task) == "Shop → office31/dslr"
    assert names.get_task_name("amazon → dslr") == "Shop → dslr"


def test_last_component_of_two_domains_is_not_an_alias():
    metadata = build_metadata(task := "a/images → b/images")
    assert "images" not in list_label_keys(metadata)
    assert DisplayNames(metadata, {"a/images": "A"}).get_task_name(task) == "A → b/images"
