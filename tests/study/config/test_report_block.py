"""The `report` block, and the default table layout without it."""

import re

import pytest

from tests.studies import report_without_figures, run_without_ray, write_study
from tests.synthetic import build_fake_run_function
from trainables.errors import InputError


def test_report_block_configures_tables_and_is_editable_in_study_directory(tmp_path):
    (tmp_path / "paper.csv").write_text(
        "Row;Column;Metric;Value\nopen;B;h_score;41,5\nold;A;h_score;7\nopen;A;auroc;9\n", "utf-8-sig"
    )
    axes = {"setting": ["partial", "open"], "variant": {"A": {"method": "dance"}, "B": {"method": "ovanet"}, "C": {}}}
    report_block = {"rows": "setting", "metrics": ["known_accuracy"], "baseline": "B", "published": "paper.csv"}
    result = run_without_ray(
        write_study(tmp_path, setting=..., metric={"partial": "class_accuracy"}, grid=axes, report=report_block),
        tmp_path / "out",
        execute=build_fake_run_function(),
    )
    (tmp_path / "paper.csv").unlink()
    tables = report_without_figures(result.output_directory).tables
    assert tables["table_h_score"].text.iloc[:, [0, 1, 2]].to_numpy().tolist()[1:] == [
        ["open (published)", "", "41.5"],
        ["old (published)", "7.0", ""],
    ]
    assert "table_known_accuracy" in tables
    assert "table_accuracy" not in tables
    assert tables["gains"].text[["Method", "Over"]].to_numpy().tolist() == [["A", "B"], ["C", "B"]] * 2

    text = (result.output_directory / "study.yaml").read_text()
    (result.output_directory / "study.yaml").write_text(text.replace("rows: setting", "rows: variant\n  part: test"))
    table = report_without_figures(result.output_directory).tables["table_score"]
    assert table.text.iloc[0, 2].startswith(
        "{:.1f}".format(result.runs.query("variant == 'A' and setting == 'open'")["test_score"].mean())
    )


@pytest.mark.parametrize(
    ("report_block", "message"),
    [
        ({"rows": "methd"}, "did you mean method"),
        ({"metrics": ["h_score"]}, "no task of this study defines it"),
        ({"baseline": {"dance": "SO"}}, "report.baseline names SO"),
        ({"published": "missing.csv"}, "missing.csv: the file cannot be read"),
    ],
)
def test_invalid_report_block_is_rejected_before_training(report_block, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        run_without_ray(
            write_study(tmp_path, setting="closed", grid={"method": ["dance"]}, report=report_block),
            tmp_path / "out",
            execute=None,
        )


def test_default_baseline_has_same_augmentation(tmp_path):
    overrides = {"source": "fonts", "target": "handwriting", "backbone": "small", "setting": "closed", "steps": 2}
    result = run_without_ray("table3_digits", tmp_path, execute=build_fake_run_function(), **overrides)
    report = report_without_figures(result.output_directory)
    assert report.tables["gains"].text["Over"].tolist() == ["SO-R", "SO-A", "DANCE-A", "DANCE-A"]
    assert report.tables["table_score"].text.iloc[-1].tolist() == ["Proposed (λ1 = 0.03) (published)", "52.8"]


def test_table_distinguishes_close_values_and_different_metrics(tmp_path):
    axes = {"setting": ["closed", "open"], "tau": [0.1, 0.10001]}
    path = write_study(tmp_path, setting=..., seeds=1, grid=axes, report={"rows": "setting"})
    result = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function())
    table = report_without_figures(result.output_directory).tables["table_score"]
    assert list(table.text.columns) == ["setting", "τ = 0.1", "τ = 0.10001", "Avg."]
    assert (table.text["setting"].tolist(), table.bold_cells) == (["closed (Accuracy)", "open (H-score)"], frozenset())


@pytest.mark.parametrize(
    ("taus", "expected_averages"),
    [
        ([0.1, 0.2, 0.3], [["Tasks (published)", "30.0"], ["Mean (published)", "41.5"]]),
        ([0.1, 0.2], [["Tasks (published)", "15.0"]]),
    ],
)
def test_published_average_is_shown_only_with_every_task_of_its_file(taus, expected_averages, tmp_path):
    lines = [f"Tasks,τ = {tau},h_score,{value}" for tau, value in ((0.1, 10), (0.2, 20), (0.3, 60))]
    (tmp_path / "paper.csv").write_text(
        "\n".join(["row,column,metric,value", *lines, "Mean,avg.,h_score,41.5"]), "utf-8"
    )
    report_block = {"columns": "tau", "published": "paper.csv"}
    path = write_study(tmp_path, setting="open", seeds=1, grid={"tau": taus}, report=report_block)
    result = run_without_ray(path, tmp_path / "out", execute=build_fake_run_function())
    table = report_without_figures(result.output_directory).tables["table_score"]
    assert table.text.iloc[1:, [0, -1]].to_numpy().tolist() == expected_averages
    assert table.caption.startswith("H-score on fonts → handwriting, open, in percent")
