"""Splitting a grid with `--shard`, and merging the shards with `--reuse`."""

import pandas as pd
import pytest

from tests.studies import run_without_ray, write_study
from trainables.errors import InputError


def list_runs_with_weights(execution):
    return {path.parent.name for path in execution.output_directory.rglob("weights*")}


def test_merged_shards_equal_unsharded_study(tmp_path):
    grid = {"method": ["dance", "dance_contrastive"], "lambda1": [0.1, 0.3]}
    path = write_study(tmp_path, seeds=2, grid=grid, sensitivity={"tau": [0.1]})
    unsharded = run_without_ray(path, tmp_path / "unsharded")
    shards = [
        run_without_ray(path, tmp_path / f"shard{index}", shard=f"{index}/3", figures=index == 1) for index in (1, 2, 3)
    ]
    assert [len(shard.trained_specs) for shard in shards] == [4, 4, 4]
    assert all(set(shard.runs["run"]) == {spec.hash for spec in shard.trained_specs} for shard in shards)
    merged = run_without_ray(path, tmp_path / "merged", reuse=[shard.output_directory for shard in shards])
    assert merged.trained_specs == []
    pd.testing.assert_frame_equal(*(execution.runs.drop(columns="train_seconds") for execution in (merged, unsharded)))
    assert list_runs_with_weights(merged) == list_runs_with_weights(unsharded)


def test_reused_run_with_truncated_outputs_is_retrained(tmp_path):
    original = run_without_ray(write_study(tmp_path), tmp_path / "a")
    outputs_path = original.output_directory / "store" / "runs" / original.trained_specs[1].hash / "outputs.safetensors"
    outputs_path.write_bytes(outputs_path.read_bytes()[:100])
    execution = run_without_ray(original.output_directory, tmp_path / "b", reuse=[original.output_directory])
    assert [spec.seed for spec in execution.trained_specs] == [1]


@pytest.mark.parametrize(("shard", "message"), [("0/3", "I from 1 to N"), ("1/2", "a search needs one driver")])
def test_invalid_shard_is_rejected(shard, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_without_ray(write_study(tmp_path, search={}), tmp_path / "out", shard=shard)


def test_reuse_of_directory_without_study_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a study"):
        run_without_ray(write_study(tmp_path, search={}), tmp_path / "out", reuse=[tmp_path])
