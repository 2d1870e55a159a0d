import shutil

import pandas as pd
import pytest
import yaml
from PIL import Image

from tests.runs import generate_striped_images
from tests.studies import load_plan, report_without_figures, run_without_ray, write_study
from trainables.errors import InputError

SETTINGS = {"source": "s", "target": "t", "image_size": 16, "crop": False, "flip": False, "batch_size": 8, "steps": 15}
SETTINGS |= {"augment": "weak", "seeds": 2, "method": "dance"}
SEARCH = {"trials": 5, "seeds": 2, "space": ["tau", "rho"]}


@pytest.fixture
def directory(tmp_path):
    """A source and two targets, each both in class directories and in one flat directory."""
    for name, classes in (("s", 4), ("t", 6), ("closed", 4)):
        for index_in_domain, (image, label) in enumerate(
            zip(*generate_striped_images(72, classes, len(name) + classes), strict=True)
        ):
            for path in (
                tmp_path / name / f"c{label}" / f"{index_in_domain}.png",
                tmp_path / f"flat_{name}" / f"{index_in_domain}.png",
            ):
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(path)
    return tmp_path


@pytest.mark.parametrize(
    ("setting", "target", "metric"), [("open", "t", "consensus"), ("closed", "closed", "cluster_agreement")]
)
def test_target_labels_change_neither_trials_nor_selection(setting, target, metric, directory):
    settings = SETTINGS | {"setting": setting, "target": target, "search": SEARCH | {"selection": "label_free"}}
    labeled = run_without_ray(write_study(directory, **settings), directory / "a")
    unlabeled = run_without_ray(
        write_study(directory, **settings | {"target": f"flat_{target}", "search": SEARCH}), directory / "b"
    )
    columns = ["run", "phase", "status", "label_free_score"]
    pd.testing.assert_frame_equal(labeled.runs[columns], unlabeled.runs[columns])

    trials = unlabeled.summary.query("phase == 'search'")
    assert trials["seeds"].tolist() == [2] * 5
    best_trial = trials.loc[trials["label_free_score_mean"].idxmax()]
    assert yaml.safe_load((unlabeled.output_directory / "best" / "best.yaml").read_text())["tau"] == pytest.approx(
        best_trial["tau"]
    )
    assert load_plan(unlabeled.output_directory / "best" / "best.yaml").cells[0].base.metric == metric

    assert set(unlabeled.runs["metric"]) == {metric}
    assert unlabeled.runs["accuracy"].isna().all()
    report = report_without_figures(unlabeled.output_directory)
    assert list(report.table.text.columns) == ["method", "settings", metric, "rejected"]
    counts = pd.read_csv(unlabeled.output_directory / "report" / "class_counts.csv")
    assert counts[["c0", "c1", "c2", "c3", "unknown"]].sum(axis=1).tolist() == pytest.approx([72, 72])

    scores = labeled.summary.query("phase == 'search'")["score_mean"]
    cost = scores.max() - scores[best_trial.name]
    assert f"selected without labels scores {cost:.1f} points below" in " ".join(
        report_without_figures(labeled.output_directory).cautions
    )


def test_finished_search_trains_nothing_when_resumed(directory):
    path = write_study(directory, **SETTINGS | {"target": "flat_t", "search": SEARCH})
    expected_runs = run_without_ray(path, directory / "out").runs
    rerun = run_without_ray(path, directory / "out")
    assert rerun.trained_specs == []
    pd.testing.assert_frame_equal(rerun.runs, expected_runs)
    shutil.rmtree(directory / "flat_t")
    assert report_without_figures(directory / "out").runs["score"].notna().all()


def test_grid_variants_are_ranked_by_label_free_score(directory):
    grid = {
        "variant": {
            "broken": {"rho": 0},
            "A": {"tau": 0.15},
            "B": {"tau": 0.2},
            "C": {"method": "source_only", "tau": 0.15},
        }
    }
    execution = run_without_ray(
        write_study(directory, **SETTINGS | {"target": "flat_t", "grid": grid}), directory / "out"
    )
    index = pd.read_csv(execution.output_directory / "best" / "index.csv")
    assert index["label_free_score"].is_monotonic_decreasing
    assert (index["variant"].iloc[-1], index["label_free_score"].iloc[-1]) == ("broken", 0)
    assert (execution.output_directory / "best" / "best.yaml").read_text() == (
        execution.output_directory / "best" / index["file"][0]
    ).read_text()


def test_label_free_search_requires_setting_and_labeled_search_requires_labels(directory):
    for content in ({"target": "flat_t", "search": SEARCH}, {"search": SEARCH | {"selection": "label_free"}}):
        with pytest.raises(
            InputError, match="`setting: open` if the target may contain unknown classes, or `setting: closed` if not"
        ):
            load_plan(write_study(directory, **SETTINGS | {"setting": ...} | content))
    with pytest.raises(InputError, match="set `target_labels`"):
        load_plan(write_study(directory, **SETTINGS | {"target": "flat_t", "search": SEARCH | {"selection": "labels"}}))
