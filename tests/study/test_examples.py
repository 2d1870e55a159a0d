"""Runs the code blocks of the docs through the `study` command, at a small scale and with a serial executor."""

import re
import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

import study
from study.cli import app
from tests.photos import write_class_directories, write_image
from tests.runs import EXAMPLE_PATH
from tests.studies import create_serial_executor
from trainables.data.published_splits import OFFICE_31

ROOT = Path(__file__).parents[2]
SMALL_RUN_OVERRIDES = ["backbone=small", "image_size=8", "steps=4", "seeds=2"]
SMALL_SEARCH_OVERRIDES = ["search.trials=2", "search.seeds=1"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STUDY_DATA", raising=False)
    monkeypatch.setattr(
        "study.execution.executor.create_ray_executor", lambda *_, **__: nullcontext(create_serial_executor([]))
    )


@pytest.fixture
def office31_data():
    for domain in ("amazon", "dslr", "webcam"):
        write_class_directories(Path("data/office31") / domain, OFFICE_31.classes)


def read_code_blocks(page, heading):
    """Return the language and text of each code block in the section `heading` of `page`."""
    section = (ROOT / page).read_text().partition(f"# {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)


def invoke_command(arguments):
    """Invoke `study` in this process and assert that it succeeds. `study run` is scaled down with `--set`."""
    if arguments[0] == "run":
        overrides = list(SMALL_RUN_OVERRIDES)
        if arguments[1] == "demo" or "search:" in Path(arguments[1]).read_text():
            overrides += SMALL_SEARCH_OVERRIDES
        arguments = [*arguments, *(f"--set={override}" for override in overrides)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


def run_example(page, heading):
    """Save each YAML block of the section under the file name in its first line, and invoke each `study` command."""
    for language, text in read_code_blocks(page, heading):
        if language == "yaml":
            Path(text.split()[1]).write_text(text)
        for line in text.splitlines():
            if line.startswith("study "):
                invoke_command(shlex.split(line, comments=True)[1:])


def read_report_csv(study_name, file_stem):
    return pd.read_csv(f"results/{study_name}/report/{file_stem}.csv")


def test_readme_example_plots_sensitivity_and_batch_size():
    write_class_directories(Path("photos/studio"), ["cat", "dog", "fox"], 13)
    write_class_directories(Path("photos/field"), ["cat", "dog", "owl"], 13)
    run_example("README.md", "Your own images")
    assert set(read_report_csv("photos", "sensitivity")["setting"]) == {"lambda1", "tau", "batch_size"}
    assert set(read_report_csv("photos", "batch_size")["metric"]) == {"h_score"}


def test_custom_photos_example_predicts_new_images():
    write_class_directories(Path("photos/studio"), ["cat", "dog", "fox"], 13)
    for index in range(45):
        write_image(Path("photos", "new" if index < 5 else "unlabelled", f"{index}.jpg"))
    run_example("docs/examples.md", "Your own photos")
    predictions = pd.read_csv("labels.csv")
    assert [Path(path).name for path in predictions["path"]] == [f"{index}.jpg" for index in range(5)]
    assert set(predictions["prediction"]) <= {"cat", "dog", "fox", "unknown"}


def test_ablation_example_reports_gains_over_baseline():
    shutil.copy(EXAMPLE_PATH, "mine.py")
    run_example("docs/examples.md", "A custom method, with an ablation table")
    assert pd.read_csv("results/ablation/runs.csv")["run"].nunique() == 8
    assert read_report_csv("ablation", "gains")["Over"].tolist() == ["DANCE"] * 3
    assert r"Mine without L\_nc" in Path("results/ablation/report/table_score.tex").read_text()


def test_frozen_search_example_fine_tunes_best_trial(office31_data):
    run_example("docs/examples.md", "Tune on frozen features, then fine-tune the best trial")
    best_settings = yaml.safe_load(Path("results/tune/best/best.yaml").read_text())
    runs = pd.read_csv("results/full/runs.csv")
    assert best_settings["freeze"]
    assert not runs["freeze"].any()
    assert set(runs["pair"]) == {"amazon → dslr", "dslr → amazon", "webcam → amazon", "webcam → dslr"}
    assert runs.query("variant == 'Tuned'")["negative_weight"].tolist() == pytest.approx(
        [best_settings["negative_weight"]] * 8
    )


def test_unknown_classes_example_plots_every_class_count(office31_data):
    run_example("docs/examples.md", "Score against the number of unknown classes")
    points = read_report_csv("unknowns", "axis_classes_unknown")
    assert points.groupby("series")["value"].agg(list).tolist() == [[5, 10, 15, 21]] * 2
    assert points["mean"].notna().all()


def test_transformer_example_compares_optimizers(office31_data):
    run_example("docs/examples.md", "Fine-tune a vision transformer")
    runs = pd.read_csv("results/vit/runs.csv").drop_duplicates("variant")
    assert runs[["optimizer", "lr", "lr_schedule"]].to_numpy().tolist() == [
        ["sgd", 0.01, "inverse"],
        ["adamw", 0.003, "cosine"],
    ]
    assert read_report_csv("vit", "gains")["Over"].tolist() == ["SGD"]


def test_python_example_returns_report_and_saves_figure(monkeypatch, capsys):
    def invoke_in_process(command, *arguments):
        *options, _separator, study_name = arguments  # `study.run` passes `OPTIONS -- STUDY`
        invoke_command([command, study_name, *options])

    monkeypatch.setattr("study.api.studies.run_command", invoke_in_process)
    _language, code = read_code_blocks("docs/python.md", "The Python interface")[0]
    namespace = {}
    exec(code, namespace)
    assert namespace["best_trials"]["method"].tolist() == ["dance", "dance_contrastive"]
    assert capsys.readouterr().out.count("Report: ") == 1
    assert Path("sensitivity.pdf").read_bytes().startswith(b"%PDF")
    assert study.status("results/quick").loc["confirm", "complete"] == 4
