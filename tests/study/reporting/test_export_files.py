"""The names in `best/`, and which files of `best/` and `report/` are replaced or removed."""

import os
import tarfile

import numpy as np
import pytest
import yaml
from safetensors.numpy import save

import study
from tests.scripted_runs import build_scripted_runner
from tests.studies import report_without_figures, run_without_ray, write_study
from tests.study.storage.test_released_study import ARCHIVE

METHOD_GRID = {"method": ["dance", "ovanet"]}


def run_scripted(directory, get_accuracy=lambda spec: 0.5, **content):
    execute = build_scripted_runner(lambda spec: (accuracy, accuracy) if (accuracy := get_accuracy(spec)) else None)
    return run_without_ray(
        write_study(directory, seeds=1, **content), directory / "out", execute=execute
    ).output_directory


def read_files(directory, pattern="[!.]*"):
    return {path.name: path.read_bytes() for path in directory.glob(pattern)}


def read_variant_setting(output_directory, setting):
    return {
        name: yaml.safe_load(text)[setting] for name, text in read_files(output_directory / "best", "*-*.yaml").items()
    }


def test_export_is_retained_until_new_selection_replaces_it(tmp_path):
    output_directory = run_scripted(tmp_path, grid=METHOD_GRID)
    study.export(output_directory, predictions=True)
    expected = read_files(output_directory / "best")
    run_scripted(tmp_path, lambda spec: None, grid=METHOD_GRID, steps=5)
    assert read_files(output_directory / "best") == expected

    run_scripted(tmp_path, lambda spec: 0.5 if spec.method == "ovanet" else None, grid=METHOD_GRID, steps=6)
    assert read_files(output_directory / "best", "*-dance.*") == {
        name: text for name, text in expected.items() if "-dance." in name
    }
    assert list(read_files(output_directory / "best", "*-ovanet.*")) == ["fonts-to-handwriting-open-ovanet.yaml"]


def test_best_model_is_retained_while_its_method_fails(tmp_path, monkeypatch):
    models = [save({"index": np.array([index])}, {"uda-study": "{}"}) for index in range(2)]
    monkeypatch.setattr("study.reporting.export.model_file.serialize_model", lambda snapshot, index, *_: models[index])
    output_directory = run_scripted(tmp_path, lambda spec: 0.8 if spec.method == "dance" else 0.5, grid=METHOD_GRID)
    study.export(output_directory, model=True)
    expected = read_files(output_directory / "best", "best.*")
    run_scripted(tmp_path, lambda spec: None if spec.method == "dance" else 0.5, grid=METHOD_GRID, steps=5)
    assert read_files(output_directory / "best", "best.*") == expected
    study.export(output_directory, model=True)
    assert (output_directory / "best" / "best.safetensors").read_bytes() == models[1]


@pytest.mark.parametrize("listing_content", [None, b'{"best.ya', b"[1]"])
def test_edited_files_are_never_overwritten(listing_content, tmp_path, capsys):
    output_directory = run_scripted(tmp_path, grid=METHOD_GRID)
    study.export(output_directory, predictions=True)
    paths = [output_directory / name for name in ("best/best.yaml", "best/best.seed0.csv", "report/table_score.tex")]
    for path in paths:
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    expected = [path.read_bytes() for path in paths]
    for listing in output_directory.glob("*/.files.json") if listing_content else []:
        listing.write_bytes(listing_content)
    for steps in (5, 6):
        run_scripted(tmp_path, grid=METHOD_GRID, steps=steps)
    assert [path.read_bytes() for path in paths] == expected
    assert {path.name for path in output_directory.glob("*/*.new.*")} == {"best.new.yaml", "table_score.new.tex"}
    assert yaml.safe_load((output_directory / "best" / "best.new.yaml").read_text())["steps"] == 6
    assert set(read_variant_setting(output_directory, "steps").values()) == {6}
    assert "kept your version of best.yaml; the current content is in best.new.yaml" in capsys.readouterr().out

    paths[0].unlink()
    assert paths[0] in study.export(output_directory)
    assert not (output_directory / "best" / "best.new.yaml").exists()


def test_export_preserves_user_file_and_rewrites_truncated_file(tmp_path):
    output_directory = run_scripted(tmp_path)
    (output_directory / "best" / "best.seed0.csv").write_text("user content")
    expected = (output_directory / "best" / "best.yaml").read_bytes()
    (output_directory / "best" / "best.yaml").write_bytes(expected[:4])
    assert output_directory / "best" / "best.seed0.new.csv" in study.export(output_directory, predictions=True)
    assert (output_directory / "best" / "best.seed0.csv").read_text() == "user content"
    assert (output_directory / "best" / "best.yaml").read_bytes() == expected


def test_released_exports_are_updated_unless_edited(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    directory = tmp_path / "results" / "best"
    edited_path, (copied_path,) = directory / "best.yaml", directory.glob("source*.yaml")
    edited_path.write_text(expected := edited_path.read_text().replace("steps: ", "steps: 1"))
    listing_time = (directory / ".files.json").stat().st_mtime
    os.utime(copied_path, (listing_time + 0.1, listing_time + 0.1))  # `cp -r` can cause this
    study.export(directory.parent)
    assert edited_path.read_text() == expected
    assert "selected_on" in copied_path.read_text()
    assert [path.name for path in directory.glob("*.new.*")] == ["best.new.yaml"]
    assert len(list(directory.glob("*.safetensors"))) == 2


def test_file_names_are_distinct_and_independent_of_rank_and_where(tmp_path):
    names = ["DANCE", "DANCE+", "DANCE*", "基线", "改进", "a b", "A-B", "λ" * 200]
    grid = {"variant": {name: {"method": "dance", "tau": (index + 1) / 10} for index, name in enumerate(names)}}
    output_directory = run_scripted(tmp_path / "ascending", lambda spec: spec.settings.tau, grid=grid)
    expected = read_variant_setting(output_directory, "tau")
    assert len(expected) == len(names)
    assert [expected[f"fonts-to-handwriting-open-{name}.yaml"] for name in ("dance", "dance-plus", "基线")] == [
        0.1,
        0.2,
        0.4,
    ]
    reversed_directory = run_scripted(tmp_path / "descending", lambda spec: 1 - spec.settings.tau, grid=grid)
    assert read_variant_setting(reversed_directory, "tau") == expected
    for name in ("DANCE+", "A-B"):
        study.export(output_directory, where={"variant": name})
        assert read_variant_setting(output_directory, "tau").items() <= expected.items()


def test_where_on_other_axis_preserves_existing_files(tmp_path):
    output_directory = run_scripted(
        tmp_path, lambda spec: spec.settings.batch_size / 50, grid=METHOD_GRID | {"batch_size": [18, 36]}
    )
    study.export(output_directory, predictions=True)
    expected = read_files(output_directory / "best", "fonts*")
    study.export(output_directory, where={"batch_size": 18, "method": "dance"})
    assert read_files(output_directory / "best", "fonts*").items() > expected.items()
    assert (
        read_variant_setting(output_directory, "batch_size")["fonts-to-handwriting-open-dance-batch_size-18.yaml"] == 18
    )


def test_edited_page_is_preserved_and_report_returns_new_path(tmp_path):
    output_directory = run_scripted(tmp_path)
    (output_directory / "report" / "index.html").write_text("<p>annotated</p>")
    assert report_without_figures(output_directory).page == output_directory / "report" / "index.new.html"
