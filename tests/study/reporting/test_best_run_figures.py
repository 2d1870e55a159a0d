"""The figures of exported configurations, in studies with many variants or many classes."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import study
from analysis.figures.all_charts import build_all_charts
from analysis.metrics import UNKNOWN, GroundTruth
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from tests.study.reporting.fake_studies import run_fake_study
from trainables.errors import InputError


def test_pages_include_every_exported_configuration(tmp_path):
    variants = {f"v{index}": {"tau": (index + 1) / 100} for index in range(15)}
    output_directory = run_fake_study(tmp_path, seeds=1, grid={"variant": variants}).output_directory
    charts = build_all_charts(StudySnapshot(StoreReader(output_directory)).results)
    for name in ("winner_losses", "winner_unknown_scores", "winner_confusion"):
        data = pd.concat([chart.data for chart in charts if chart.name.startswith(name)])
        assert data["winner"].unique().tolist() == list(variants)
    assert [axes.get_title() for axes in study.figures.losses(output_directory, page=2).axes] == ["v12", "v13", "v14"]
    with pytest.raises(InputError, match="page is 3, but it should be from 1 to 2"):
        study.figures.unknown_scores(output_directory, page=3)


def test_confusion_of_1000_classes_shows_lowest_recall_classes(tmp_path):
    output_directory = run_fake_study(tmp_path, seeds=1).output_directory
    results, labels = StudySnapshot(StoreReader(output_directory)).results, np.arange(UNKNOWN, 1000).repeat(2)
    detail = replace(
        results.load_run_detail(0, 0),
        classes=[f"c{index}" for index in range(1000)],
        logits=np.eye(1000, dtype=np.float32)[np.where(labels == 700, 900, labels)],
        unknown_scores=2 * (labels == UNKNOWN).astype(np.float32),
        ground_truth=GroundTruth(labels, np.zeros(len(labels), bool)),
    )
    chart = build_all_charts(replace(results, load_run_detail=lambda *_: detail))[-1]
    counts = chart.data.set_index(["true", "predicted"])["images"]
    assert (counts.index[0][0], counts["c700", "c900"], counts["(unknown)", "(unknown)"]) == ("c700", 2, 2)
    assert counts.sum() == len(labels)
    assert len(chart.figure.axes[0].get_xticklabels()) == chart.data["predicted"].nunique() <= 32
