"""The definition of class splits in captions, and `$` in a figure before and after a user's edit."""

import io
from unittest import mock

import pytest
from matplotlib.text import Text

import study
from analysis.figures.all_charts import build_all_charts
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from tests.studies import report_without_figures
from tests.study.reporting.fake_studies import run_fake_study
from tests.study.reporting.test_learning_curves import run_fake_study as run_study_with_curves

DEFINITION = "counts the shared, source-private and unknown classes"


@pytest.mark.parametrize(("labels", "expected_count"), [({}, 1), ({"2/0/1": "small", "3/0/1": "large"}, 0)])
def test_captions_define_displayed_class_split(tmp_path, labels, expected_count):
    grid = {"classes.shared": [2, 3], "method": ["dance", "dance_contrastive"], "batch_size": [18, 36]}
    content = {"setting": ..., "classes": {"source_private": 0, "unknown": 1}, "report": {"labels": labels}}
    directory = run_study_with_curves(tmp_path, **content, method=..., seeds=1, grid=grid).output_directory
    charts = {chart.name: chart for chart in build_all_charts(StudySnapshot(StoreReader(directory)).results)}
    for name in ("batch_size", "learning_curves", "winner_losses"):
        assert charts[name].caption.count(f"such as 2/0/1 {DEFINITION}") == expected_count
    report = report_without_figures(directory)
    assert report.tables["gains"].caption.count(DEFINITION) == expected_count
    assert DEFINITION not in report.tables["comparison"].caption  # it names no task


def test_column_width_table_defines_class_split_of_its_short_names(tmp_path):
    grid = {"source": ["fonts"], "classes.shared": [2, 3, 4], "method": ["dance", "ovanet"]}
    content = {"source": ..., "setting": ..., "classes": {"source_private": 0, "unknown": 1}}
    directory = run_fake_study(tmp_path, **content, seeds=1, grid=grid, report={"width": "column"}).output_directory
    latex = (directory / "report" / "table_score.tex").read_text()
    assert "2/0/1" in latex.partition(r"\toprule")[2]
    assert latex.count(DEFINITION) == 1
    assert DEFINITION not in (directory / "report" / "table_score.md").read_text()


def list_formulas(figure):
    """Return the texts that matplotlib typesets as formulas when it saves `figure`."""
    formulas, preprocess_math = set(), Text._preprocess_math

    def record_formula(text, line):
        result = preprocess_math(text, line)
        if result[1]:
            formulas.add(line)
        return result

    with mock.patch.object(Text, "_preprocess_math", record_formula):
        figure.savefig(io.BytesIO(), format="pdf")
    return formulas


def test_edited_figure_has_formulas_and_names_remain_literal(tmp_path):
    options = {"labels": {"dance": "$a$", "ovanet": r"$\b$"}}
    directory = run_fake_study(tmp_path, seeds=1, grid={"method": ["dance", "ovanet"]}, report=options).output_directory
    comparison, losses = study.figures.comparison(directory), study.figures.losses(directory)
    assert list_formulas(comparison) == list_formulas(losses) == set()  # in tick labels, and in titles
    losses.axes[0].set(yscale="log", ylim=(1e-3, 1e3), xlabel=r"$\lambda$")
    formulas = list_formulas(losses)
    assert r"$\lambda$" in formulas
    assert {label.get_text() for label in losses.axes[0].get_yticklabels()[1:-1]} <= formulas
