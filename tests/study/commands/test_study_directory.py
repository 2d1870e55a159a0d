"""Ownership of a study directory, and path resolution after it is copied or moved."""

import re
import shutil
import tarfile
from pathlib import Path

import pytest

import study
from tests.custom_data import SOURCE_CLASSES, TARGET_CLASSES
from tests.photos import write_class_directories
from tests.runs import EXAMPLE_PATH
from tests.studies import load_plan, report_without_figures, run_command, run_without_ray, write_study
from trainables.errors import InputError

SMALL_SETTINGS = {"seeds": 1, "steps": 2, "image_size": 16, "batch_size": 2, "setting": ...}


def write_project(directory, name="config.yaml", **content):
    write_class_directories(directory / "images" / "s", SOURCE_CLASSES)
    write_class_directories(directory / "images" / "t", TARGET_CLASSES)
    shutil.copy(EXAMPLE_PATH, directory)
    paths = {"source": "images/s", "target": "images/t", "method": "mine.py:Mine"}
    return write_study(directory, name, **SMALL_SETTINGS | paths | content)


def extract_released_project(directory):
    with tarfile.open(Path(__file__).parents[1] / "storage" / "release_0.1.0.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_paths(study_path):
    settings = load_plan(study_path).cells[0].base.raw_settings
    return [Path(settings[name]) for name in ("source", "target", "method")]


def test_different_study_with_same_name_is_rejected(tmp_path):
    birds_path, cars_path = (
        write_study(tmp_path / name, "config.yaml", seeds=1, lr=lr) for name, lr in [("b", 1), ("c", 0.1)]
    )
    output_directory = run_without_ray(birds_path, tmp_path / "results" / "config").output_directory
    expected = read_files(output_directory)
    result = run_command("run", cars_path, cwd=tmp_path)
    assert (result.returncode, read_files(output_directory)) == (2, expected)
    assert str(birds_path) in result.stderr
    assert "--out" in result.stderr
    with pytest.raises(InputError, match="would replace"):
        study.slurm(cars_path, out=output_directory)
    (output_directory / "store" / "manifest.json").write_text("{")
    with pytest.raises(InputError, match="would replace"):
        run_without_ray(cars_path, output_directory)
    shutil.rmtree(birds_path.parent)
    with pytest.raises(InputError, match="would replace"):
        run_without_ray(cars_path, output_directory)


def test_study_continues_after_edit_override_or_rename(tmp_path):
    path, output_directory = write_study(tmp_path, seeds=1), tmp_path / "out"
    run_without_ray(path, output_directory)
    assert len(run_without_ray(path, output_directory, seeds=2).trained_specs) == 1
    assert run_without_ray(output_directory, output_directory).trained_specs == []
    with pytest.raises(InputError, match="would replace"):
        run_without_ray(write_study(tmp_path, "other.yaml", seeds=1, lr=0.1), output_directory)
    write_study(tmp_path, seeds=1, source="handwriting", target="fonts")
    assert len(run_without_ray(path, output_directory).trained_specs) == 1
    assert run_without_ray(path.rename(tmp_path / "renamed.yaml"), output_directory).trained_specs == []


def test_released_directory_rejects_study_with_different_data(tmp_path):
    project = extract_released_project(tmp_path / "birds")
    with pytest.raises(InputError, match="a study of other data"):
        run_without_ray(write_project(tmp_path / "cars", "stripes.yaml"), project / "results")
    shutil.copytree(project / "target", project / "fewer", ignore=shutil.ignore_patterns("stripe0"))
    overrides = {"search": None, "sensitivity": None, "steps": 2, "seeds": 1, "target": str(project / "fewer")}
    assert len(run_without_ray(project / "stripes.yaml", project / "results", **overrides).trained_specs) == 1


def test_copied_or_moved_project_uses_files_at_new_location(tmp_path):
    original_project, copied_project, moved_project = tmp_path / "v1", tmp_path / "v2", tmp_path / "archive" / "v3"
    write_class_directories(tmp_path / "shared", TARGET_CLASSES)
    run_without_ray(
        write_project(original_project, target=str(tmp_path / "shared")), original_project / "results" / "s"
    )
    shutil.copytree(original_project, copied_project)
    expected = [copied_project / "images" / "s", tmp_path / "shared", copied_project / "mine.py:Mine"]
    assert get_paths(copied_project / "results" / "s") == expected
    assert get_paths(copied_project / "results" / "s" / "best" / "best.yaml") == expected
    (copied_project / "mine.py").write_text(EXAMPLE_PATH.read_text().replace("1e-8", "1e-7"))
    assert len(run_without_ray(copied_project / "results" / "s", copied_project / "results" / "s").trained_specs) == 1
    assert run_without_ray(copied_project / "config.yaml", copied_project / "results" / "s").trained_specs == []

    shutil.move(original_project, moved_project)
    assert run_without_ray(moved_project / "results" / "s", moved_project / "results" / "s").trained_specs == []
    shutil.move(moved_project / "results" / "s", tmp_path / "results_only")
    assert get_paths(tmp_path / "results_only")[0] == moved_project / "images" / "s"


def test_copied_or_moved_released_project_uses_files_at_new_location(tmp_path):
    original_project, copied_project = extract_released_project(tmp_path / "v1"), tmp_path / "v2"
    assert get_paths(original_project / "results") == [
        original_project / name for name in ("source", "target", "mine.py:Mine")
    ]
    stored_file = original_project / "results" / "study.yaml"
    stored_file.write_text(stored_file.read_text().replace("/tmp/uda-release-fixture", str(original_project)))
    shutil.copytree(original_project, copied_project)
    for project in (original_project, copied_project):
        assert get_paths(project / "results") == [project / name for name in ("source", "target", "mine.py:Mine")]


def test_value_naming_both_built_in_domain_and_directory_is_rejected(tmp_path, monkeypatch):
    write_class_directories(tmp_path / "Fonts", SOURCE_CLASSES)
    write_class_directories(tmp_path / "hand_writing", TARGET_CLASSES)
    with pytest.raises(InputError, match=r"(?s)write \./Fonts .* write \./hand_writing "):
        load_plan(write_study(tmp_path, source="Fonts", target="hand_writing"))
    path = write_study(tmp_path, **SMALL_SETTINGS, source="./Fonts", target="./hand_writing")
    assert load_plan(path).cells[0].base.raw_settings["source"] == str(tmp_path / "Fonts")
    monkeypatch.chdir(tmp_path)
    path = write_study(tmp_path / "elsewhere", source="Fonts")
    assert load_plan(path).cells[0].base.raw_settings["source"] == "fonts"
    with pytest.raises(InputError, match=r"--set: source is Fonts"):
        load_plan(path, source="Fonts")


def test_study_file_in_data_directory_accepts_built_in_domain_name(tmp_path):
    (tmp_path / "MNIST").mkdir()
    (tmp_path / "office31" / "dslr").mkdir(parents=True)
    assert study.slurm(write_study(tmp_path, source="MNIST", target="office31/dslr"), data=tmp_path)
    (linked_directory := tmp_path / "linked").mkdir()
    (linked_directory / "office31").symlink_to(tmp_path / "office31")
    assert study.slurm(write_study(linked_directory, target="office31/dslr"), data=linked_directory)


def test_missing_paths_error_lists_set_options_for_exported_file(tmp_path):
    author_directory, colleague_directory = tmp_path / "mine", tmp_path / "colleague"
    result = run_without_ray(write_project(author_directory, method="source_only"), author_directory / "out")
    shutil.move(author_directory / "images", colleague_directory / "photos")
    path = shutil.copy(result.output_directory / "best" / "best.yaml", colleague_directory)
    with pytest.raises(InputError, match=re.escape("--set source=PATH --set target=PATH")):
        study.debug(path)
    plan = load_plan(
        path, source=str(colleague_directory / "photos" / "s"), target=str(colleague_directory / "photos" / "t")
    )
    assert plan.cells[0].base.build_run_spec(0).hash == result.trained_specs[0].hash


@pytest.mark.parametrize("key", ["source", "weights", "extends", "method"])
def test_unknown_home_directory_is_rejected(key, tmp_path):
    with pytest.raises(InputError, match="no such home directory"):
        study.slurm(write_study(tmp_path, **{key: "~no_such_user/photos.py:A"}))


@pytest.mark.parametrize("is_released", [False, True])
def test_report_page_ignores_later_edits_of_study_file(is_released, tmp_path):
    if is_released:
        directory = extract_released_project(tmp_path) / "results"
    else:
        directory = run_without_ray(write_study(tmp_path, seeds=1, steps=6), tmp_path / "out").output_directory
    text = (directory / "study.yaml").read_text()
    (directory / "study.yaml").write_text(re.sub(r"steps: \d+", "steps: 5000", text) + "lr: 0.4321\n")
    page = report_without_figures(directory).page.read_text()
    assert re.search(r"steps: \d+", text)[0] in page
    assert "steps: 5000" not in page
    assert "lr: 0.4321" not in page


def test_status_reports_changed_method_in_released_directory(tmp_path, capsys):
    project = extract_released_project(tmp_path)
    study.status(project / "results")
    assert capsys.readouterr().out == ""
    (project / "mine.py").write_text((project / "mine.py").read_text().replace("1e-8", "1e-7"))
    study.status(project / "results")
    assert "mine.py:Mine has changed" in capsys.readouterr().out
