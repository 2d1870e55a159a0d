"""User-supplied image directories, with a labeled, partly labeled or unlabeled target."""

from dataclasses import asdict

import numpy as np
import pytest
import yaml

import study
from analysis.metrics import UNKNOWN
from study.storage.store import StoreReader
from tests.custom_data import CUSTOM_DATA_SETTINGS, assert_rejected, build_base_configuration, compute_identity
from tests.photos import write_class_directories, write_image
from tests.studies import load_plan, report_without_figures, run_command, run_without_ray, write_study
from trainables.errors import InputError


def read_first_outputs(execution):
    return StoreReader(execution.output_directory).get_run_directory(execution.trained_specs[0].hash).read_outputs()


def test_classes_are_matched_by_name(tmp_path, files):
    task = build_base_configuration(tmp_path).task
    assert asdict(task.task.split) == {
        "shared": ("back_pack", "mug"),
        "source_private": ("bike",),
        "unknown": ("pen", "ruler"),
    }
    expected = {"back_pack": 0, "mug": 2, "pen": UNKNOWN, "ruler": UNKNOWN}
    assert task.ground_truth.labels.tolist() == [expected[path.parent.name] for path in task.task.target.domain.images]
    assert task.setting == "open_partial"


def test_identity_ignores_hidden_files_name_spelling_and_wrapper_directories(tmp_path, files):
    expected = compute_identity(tmp_path)
    (tmp_path / "t" / "back_pack").rename(tmp_path / "t" / "Back Pack")
    (tmp_path / "t" / "mug" / "photo 0.png").rename(tmp_path / "t" / "mug" / "PHOTO.PNG")
    for name in (
        ".DS_Store",
        "mug/Thumbs.db",
        "mug/._x.jpg",
        "__MACOSX/mug/x.jpg",
        ".ipynb_checkpoints/x.png",
        "README",
    ):
        (tmp_path / "t" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "t" / name).write_bytes(b"junk")
    (tmp_path / "t" / "bike").mkdir()
    (tmp_path / "t" / "mug" / "loop").symlink_to(tmp_path / "t")
    (tmp_path / "wrapped").mkdir()
    (tmp_path / "s").rename(tmp_path / "wrapped" / "images")
    assert compute_identity(tmp_path, source="wrapped") == expected


@pytest.mark.parametrize(
    ("extra_path", "message"),
    [
        ("t/Unlabeled/x.png", "`target_labels`"),
        ("t/loose.png", "both class directories and images of no class (loose.png)"),
    ],
)
def test_ambiguous_directory_layout_is_rejected(extra_path, message, tmp_path, files):
    write_image(tmp_path / extra_path)
    assert_rejected(message, tmp_path)


def test_domains_that_are_inconsistent_with_settings_are_rejected(tmp_path, files):
    write_class_directories(tmp_path / "other", ["cat", "dog"])
    write_class_directories(tmp_path / "parts", ["train/mug", "test/mug"])
    assert_rejected(
        "no class name in common: s has back_pack, bike, mug, and other has cat, dog", tmp_path, target="other"
    )
    assert_rejected("contains test, train, which are not classes", tmp_path, target="parts")
    assert_rejected("mug has no labels, but a source needs them", tmp_path, source="s/mug")
    assert_rejected(
        "not a directory, a list file or a built-in domain; did you mean office31/dslr?",
        tmp_path,
        target="office31/dsrl",
    )
    assert_rejected("setting is closed, but the class names imply open_partial", tmp_path, setting="closed")
    assert_rejected("batch_size is 13, but the source has 12 images", tmp_path, batch_size=13)
    assert_rejected("classes.unknown is 3, but the target has only 2", tmp_path, classes={"shared": 2, "unknown": 3})
    assert_rejected("classes.shared names bike, which is not among", tmp_path, classes={"shared": ["mug", "bike"]})
    assert_rejected("names Mug in two roles", tmp_path, classes={"shared": ["mug", "back_pack"], "unknown": ["Mug"]})
    assert_rejected("classes has no key private", tmp_path, classes={"shared": 2, "private": 1})
    assert_rejected("with freeze: true", tmp_path, freeze=True, invert=0.5)


def test_one_error_lists_every_unreadable_image_of_both_domains(tmp_path, files):
    corrupt_paths = [files["s"][0][0], files["t"][0][0], files["t"][9][0]]
    for path, length in zip(corrupt_paths, (0, 100, 5), strict=True):
        path.write_bytes(path.read_bytes()[:length])
    plan = load_plan(write_study(tmp_path, **CUSTOM_DATA_SETTINGS))
    for step in (plan.check_inputs, plan.prepare_cache):
        with pytest.raises(InputError, match="3 images cannot be read") as error:
            step()
        assert all(str(path) in str(error.value) for path in corrupt_paths)


def test_classes_by_name_and_by_count_have_same_identity(tmp_path, files):
    configuration = build_base_configuration(tmp_path, classes={"shared": 2, "unknown": 1})
    assert configuration.identity == compute_identity(
        tmp_path, classes={"shared": ["MUG", "back pack"], "unknown": ["pen"]}
    )
    assert (
        len(configuration.task.task.source),
        len(configuration.task.task.target),
        configuration.values["setting"],
    ) == (8, 12, "open")
    assert configuration.values["margin"] == configuration.values["rho"] / 2


def test_unlabeled_target_trains_and_report_explains_missing_scores(tmp_path, files):
    write_class_directories(tmp_path, ["flat"], 9)
    execution = run_without_ray(
        write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"target": "flat", "sensitivity": {"tau": [0.1]}}),
        tmp_path / "out",
    )
    assert set(execution.runs["status"]) == {"complete"}
    assert execution.runs["score"].isna().all()
    assert read_first_outputs(execution).logits.shape == (9, 3)
    assert "no labels" in report_without_figures(execution.output_directory).table.caption
    assert study.export(execution.output_directory) == []
    single_run_execution = run_without_ray(
        write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"target": "flat"}), tmp_path / "out"
    )
    assert (
        load_plan(single_run_execution.output_directory / "best" / "best.yaml").cells[0].base.identity[0]
        == execution.trained_specs[0].hash
    )


def test_target_labels_are_scored_and_never_trained_on(tmp_path, files):
    labeled_images = write_class_directories(tmp_path / "few", ["mug", "pen"], 3)
    with_labels = run_without_ray(
        write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"target_labels": "few"}), tmp_path / "a"
    )
    without_labels = run_without_ray(write_study(tmp_path, **CUSTOM_DATA_SETTINGS), tmp_path / "b")
    actual, expected = map(read_first_outputs, (with_labels, without_labels))
    np.testing.assert_array_equal(actual.logits[:16], expected.logits)
    held_out = with_labels.plan.cells[0].base.task.task.held_out.domain
    assert with_labels.runs["closed_accuracy"][0] == pytest.approx(
        100 * np.mean(actual.logits[16:][held_out.labels == "mug"].argmax(1) == 2)
    )

    labeled_images[0][0].rename(tmp_path / "few" / "pen" / "relabeled.png")
    assert (
        compute_identity(tmp_path, target_labels="few")[0]
        == with_labels.trained_specs[0].hash
        != without_labels.trained_specs[0].hash
    )


def test_changed_image_changes_run_hash(tmp_path, files):
    original_hash = compute_identity(tmp_path)[0]
    write_image(files["t"][0][0], seed=1)
    assert compute_identity(tmp_path)[0] != original_hash


def test_export_of_custom_data_reproduces_run_hashes_from_its_directory(tmp_path, files):
    grid = {"classes.unknown": [1, 2]}
    execution = run_without_ray(
        write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"classes": {"shared": 2}, "grid": grid}), tmp_path / "out"
    )
    assert execution.runs["classes.unknown"].tolist() == [1, 2]
    exported = study.export(execution.output_directory)
    assert [yaml.safe_load(path.read_text())["classes"] for path in exported] == [
        {"shared": 2, "unknown": n} for n in (1, 2)
    ]
    assert [load_plan(path).cells[0].base.build_run_spec(0).hash for path in exported] == execution.runs["run"].tolist()


def test_dry_run_counts_runs_without_writing_and_prepare_populates_cache(tmp_path, files, monkeypatch):
    monkeypatch.setenv("STUDY_CACHE", str(tmp_path / "cache"))
    path = write_study(
        tmp_path,
        **CUSTOM_DATA_SETTINGS
        | {"seeds": 3, "search": {"trials": 5, "seeds": 2, "space": ["tau"], "early_stopping": False}},
    )
    stdout = run_command("run", path, "--dry-run", cwd=tmp_path).stdout
    for line in (
        "12 source and 16 target images",
        "source-private: bike",
        "unknown: pen, ruler",
        "The cache needs 6.8 kB more",
        "at most 16 runs, 64 steps",
    ):
        assert line in stdout
    assert not (tmp_path / "cache" / "pixels").exists()
    assert len(list((study.prepare(path) / "pixels").glob("*.npy"))) == 2
    assert not (tmp_path / "results").exists()

    output_directory = run_without_ray(path, tmp_path / "out", job_limit=6).output_directory
    original_files = {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()}
    assert (
        "Done: 6 runs, 24 steps.\nTo do: at most 10 runs, 40 steps."
        in run_command("run", output_directory, "--dry-run").stdout
    )
    assert {path: path.read_bytes() for path in output_directory.rglob("*") if path.is_file()} == original_files


def test_small_target_labels_are_validated_and_scored_without_test_part(tmp_path, files):
    write_class_directories(tmp_path / "few", ["mug", "pen"], 1)
    assert_rejected("did you mean pen?", tmp_path, target_labels="few", classes={"shared": 2, "unknown": ["pne"]})
    path = write_study(tmp_path, **CUSTOM_DATA_SETTINGS | {"target_labels": "few", "search": {"trials": 1, "seeds": 1}})
    execution = run_without_ray(path, tmp_path / "out")
    report = report_without_figures(execution.output_directory)
    assert "" not in report.table.text["h_score"].tolist()
    assert "biased upward" in report.cautions[0]
    assert len(list(execution.output_directory.rglob("weights*"))) == 1  # the best trial has the default settings


def test_unlabeled_target_does_not_prevent_export_of_other_task(tmp_path, files):
    write_class_directories(tmp_path, ["flat"], 9)
    path = write_study(
        tmp_path, **CUSTOM_DATA_SETTINGS | {"target": ..., "grid": {"target": ["flat", "t"], "tau": [0.1, 0.2]}}
    )
    assert [path.name for path in study.export(run_without_ray(path, tmp_path / "out").output_directory)] == [
        "s-to-t-open_partial-dance_contrastive.yaml"
    ]
