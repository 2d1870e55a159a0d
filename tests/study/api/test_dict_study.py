"""A dict is equivalent to the study file with the same content."""

import copy
import random
import shlex
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import study
from study.config.arguments.locations import format_study_argument
from study.config.directories import resolve_output_directory
from study.config.loader import load_document
from study.config.yaml_io import parse_yaml
from tests.studies import TINY_STUDY, load_plan, report_without_figures, run_without_ray, write_study
from trainables.methods.dance import Dance

ONE_RUN = TINY_STUDY | {"method": "source_only", "steps": 1, "seeds": 1}


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_dict(config):
    return load_document(format_study_argument(config), {})


def run_dict(config, out=None):
    return run_without_ray(format_study_argument(config), resolve_output_directory(out, load_dict(config)))


def list_run_hashes(plan):
    return [cell.base.build_run_spec(seed).hash for cell in plan.cells for seed in plan.config.seeds]


def test_dict_has_run_hashes_of_equivalent_file_and_is_not_modified(files):
    Path("same.yaml").write_text(
        "source: s\ntarget: t\nbackbone: small\nsteps: 4\ntau: 0.001\nseeds: [0, 1]\nfreeze: false\n"
        "grid: {lr: [0.1, 0.003], batch_size: [2, 4], method: [dance, dance_contrastive]}"
    )
    config = {
        "source": Path("s"),
        "target": "t",
        "backbone": np.str_("small"),
        "steps": np.int64(4),
        "tau": "1e-3",
        "seeds": range(2),
        "freeze": np.False_,
        "grid": {
            "lr": np.array([0.1, 0.003], dtype=np.float32),
            "batch_size": pd.Series([2, 4]),
            "method": ("dance", "dance_contrastive"),
        },
    }
    original = copy.deepcopy(config)
    run_hashes = list_run_hashes(load_plan(format_study_argument(config)))
    assert run_hashes == list_run_hashes(load_plan("same.yaml"))
    assert len(set(run_hashes)) == 16
    assert repr(config) == repr(original)


def test_strings_and_numbers_round_trip_through_study_argument():
    generator = random.Random(0)
    fragments = [
        "no",
        "1e-3",
        "007",
        "null",
        "~",
        "<<",
        ": ",
        ", ",
        "{",
        "]",
        "#",
        "'",
        '"',
        "\\",
        "\n",
        "é→日",
        "\xa0",
    ]
    for _ in range(300):
        key, text = ("".join(generator.choices(fragments, k=generator.randint(1, 3))) for _ in range(2))
        config = {key: [text, generator.random() * 10 ** generator.randint(-20, 20), True, None]}
        assert parse_yaml(format_study_argument(config)) == config


def test_other_numbers_and_numeric_keys_are_converted():
    config = {"a": torch.tensor([0.1]), "b": Decimal("0.5"), np.int64(3): {"x": 1}.keys(), "c": np.array(2)}
    assert parse_yaml(format_study_argument(config)) == {"a": [0.1], "b": 0.5, "3": ["x"], "c": 2}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"grid": {"lr": [0.1, print]}}, r"grid.lr\[1\] has the type builtin_function_or_method"),
        ({"grid": {"lr": {0.1, 0.2}}}, "grid.lr is a set"),
        ({"search": {"hours": np.nan}}, "search.hours is nan"),
        ({"grid": {("a", "b"): 1}}, r"grid has the key \('a', 'b'\)"),
        ({"grid": {1: 1, "1": 2}}, "grid has the key 1 twice"),
        ({"seeds": range(10**12)}, r"seeds\[\d+\] exceeds the limit"),
        ({"name": "x" * 130_000}, "it has 130,.* use a study file"),
        ({"method": Dance}, 'method is the class Dance; pass the name .* "dance"'),
        ({"method": type("Mine", (Dance,), {"__module__": "__main__"})}, 'method .*%%writefile.*"mine.py:Mine"'),
        ({"method": type("Mine", (Dance,), {"__module__": "tests.studies"})}, 'method .*tests/studies.py:Mine"'),
        ({"lamda1": 1}, ".*lamda1.*did you mean lambda1"),
    ],
)
def test_error_names_key(config, message):
    with pytest.raises(study.InputError, match=f"^the study dict: {message}"):
        study.debug(TINY_STUDY | config)


def test_dict_that_contains_itself_is_rejected():
    config = {}
    config["grid"] = config
    with pytest.raises(study.InputError, match="contains itself"):
        study.dry_run(config)


def test_unnamed_dicts_have_separate_directories_and_resume():
    other_config = ONE_RUN | {"lr": 0.5}
    first, other = run_dict(ONE_RUN), run_dict(other_config)
    assert first.output_directory != other.output_directory
    repeated = run_dict(dict(reversed(ONE_RUN.items())) | {"report": {"part": "all"}})
    assert (repeated.output_directory, repeated.trained_specs) == (first.output_directory, [])

    report = report_without_figures(other_config)
    assert report.runs["lr"].tolist() == [0.5]
    assert study.status(report).loc["grid", "complete"] == 1
    assert other.output_directory / "best" / "best.yaml" in study.export(other_config)
    assert run_without_ray(other.output_directory, other.output_directory).trained_specs == []
    with pytest.raises(study.InputError, match="no results in its default directory"):
        study.status(ONE_RUN | {"lr": 0.25})


def test_named_dict_continues_after_edit_but_replaces_no_other_study(files, tmp_path):
    config = ONE_RUN | {"name": "tiny"}
    directory = run_dict(config).output_directory
    assert directory == tmp_path / "results" / "tiny"
    assert len(run_dict(config | {"seeds": 2}).trained_specs) == 1
    study_text = (directory / "study.yaml").read_text()
    with pytest.raises(study.InputError, match="a study of other data"):
        run_dict(config | {"source": "s", "target": "t", "setting": None, "batch_size": 2})
    with pytest.raises(study.InputError, match="the study dict named tiny"):
        run_dict(config | {"name": "other", "lr": 0.5}, out=directory)
    with pytest.raises(study.InputError, match="the study dict named tiny"):
        run_without_ray(write_study(tmp_path), directory)
    assert (directory / "study.yaml").read_text() == study_text


def test_slurm_script_contains_dict_that_loads_in_another_directory(files, monkeypatch):
    config = ONE_RUN | {"source": Path("s"), "target": "t"}
    expected_content = load_dict(config).content
    command = next(line for line in study.slurm(config).splitlines() if line.startswith("run_command=("))
    study_argument, _data_option, name_option = shlex.split(command.removesuffix(")"))[5:]
    monkeypatch.chdir("t")
    assert load_document(study_argument, {"name": name_option.removeprefix("--set=name=")}).content == expected_content


def test_override_removes_label_of_removed_axis_value():
    config = TINY_STUDY | {"grid": {"variant": {"a": {}, "b": {"lr": 1}}}, "report": {"labels": {"a": "b", "b": "B"}}}
    assert load_document(format_study_argument(config), {"variant": "a"}).content["report"]["labels"] == {"a": "b"}
