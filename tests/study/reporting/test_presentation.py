"""The rendering of figures, tables and the HTML page: layout, colors and the escaping of names."""

import itertools
import json
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from jinja2 import UndefinedError
from markdown_it import MarkdownIt
from matplotlib.colors import to_rgb

import study
from analysis.figures.series import get_series_style
from analysis.html_report import HtmlReport
from tests.figure_checks import assert_fits
from tests.study.reporting.browser import open_page
from tests.study.reporting.fake_studies import run_fake_study

SPECIAL_NAMES = ["=SUM(A1)", "_a_b & 50% $x$", "<script>alert(1)</script>", "[λ1] {x} \\input | ~^#, *b*"]
TWELVE_SETTINGS = {
    "lambda1": [0, 0.003, 1],
    "lambda2": "default",
    "tau": "default",
    "rho": "default",
    "margin": "default",
    "batch_size": "default",
    "lr": "default",
    "invert": [0.5],
    "augment": "default",
    "steps": [10, 10_000],
    "nc_weight": [0.999, 2],
    "negative_threshold": "default",
}
TEN_VARIANTS = {f"A rather long name for method {index}": {"es_weight": index} for index in range(9)}
TEN_VARIANTS["OVANet"] = {"method": "ovanet_negatives"}
STUDIES = {
    "one method, one panel": {"grid": {"batch_size": [18, 36]}, "sensitivity": ["tau"]},
    "ten methods, twelve settings": {"grid": {"variant": TEN_VARIANTS}, "sensitivity": TWELVE_SETTINGS, "seeds": 1},
    "ten methods, twelve tasks": {
        "setting": ...,
        "seeds": 1,
        "grid": {
            "classes.shared": [2, 3, 4, 5],
            "classes.unknown": [0, 1, 2],
            "variant": TEN_VARIANTS,
            "batch_size": [8, 256],
        },
        "report": {"baseline": "OVANet"},
    },
    "a search": {"steps": 20, "grid": {"method": ["dance", "dance_contrastive"]}, "search": {"trials": 24}},
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.full) if "ten" in name else name for name in STUDIES]
)
def test_labels_do_not_overlap_or_exceed_figure(name, tmp_path):
    report = study.report(run_fake_study(tmp_path, **STUDIES[name]).output_directory)
    assert len(report.figures) >= 4
    for figure in report.figures.values():
        assert_fits(figure, 6.75)


# The matrices that simulate color vision deficiency in linear RGB, at full severity, from
# Machado, Oliveira and Fernandes (2009).
COLOR_VISION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deuteranopia": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.011820, 0.042940, 0.968881]],
    "tritanopia": [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.303900]],
}


@pytest.mark.parametrize("vision", COLOR_VISION_MATRICES)
def test_ten_series_have_distinct_markers_and_colorblind_safe_colors(vision):
    styles = [get_series_style(index) for index in range(10)]
    linear_colors = np.array([to_rgb(style["color"]) for style in styles]) ** 2.2
    perceived_colors = (linear_colors @ np.transpose(COLOR_VISION_MATRICES[vision])).clip(0, 1) ** (1 / 2.2)
    assert min(np.linalg.norm(first - second) for first, second in itertools.combinations(perceived_colors, 2)) > 0.1
    assert len({style["marker"] for style in styles}) == 10


@pytest.fixture(scope="module")
def special_names_report(tmp_path_factory):
    """The report of a study whose variants have SPECIAL_NAMES, and in which one run fails."""
    axes = {
        "variant": {name: {"tau": 0.05 * (index + 1)} for index, name in enumerate(SPECIAL_NAMES)},
        "batch_size": [18, 36],
    }

    def get_status(spec):
        return "failed" if (spec.seed, spec.settings.tau, spec.settings.batch_size) == (1, 0.1, 18) else "complete"

    options = {"rows": "batch_size", "baseline": SPECIAL_NAMES[0]}
    execution = run_fake_study(tmp_path_factory.mktemp("names"), get_status, grid=axes, report=options)
    return study.report(execution.output_directory)


def test_names_are_escaped_in_figures_csv_and_markdown(special_names_report):
    report_directory = special_names_report.page.parent
    legend = [
        text.get_text().replace("\n", " ") for text in special_names_report.figures["batch_size"].legends[0].get_texts()
    ]
    assert legend[:4] == SPECIAL_NAMES
    for path in (
        *report_directory.glob("*.csv"),
        *report_directory.parent.glob("*.csv"),
        report_directory.parent / "best" / "index.csv",
    ):
        assert not pd.read_csv(path, header=None, dtype=str).stack().dropna().str.startswith("=").any(), path
    assert set(pd.read_csv(report_directory.parent / "runs.csv")["variant"]) == {
        f"'{SPECIAL_NAMES[0]}",
        *SPECIAL_NAMES[1:],
    }
    tokens = MarkdownIt("commonmark").enable("table").parse((report_directory / "table_score.md").read_text())
    cells = [[(part.type, part.content) for part in token.children] for token in tokens if token.type == "inline"]
    assert cells[1:5] == [[("text", name)] for name in SPECIAL_NAMES]


def test_report_pdfs_and_user_saved_pdfs_embed_truetype(special_names_report, tmp_path):
    special_names_report.figures["batch_size"].savefig(tmp_path / "saved.pdf")
    for path in (tmp_path / "saved.pdf", *special_names_report.page.parent.glob("*.pdf")):
        assert b"/FontFile2" in path.read_bytes()
        assert b"/Type3" not in path.read_bytes()


@pytest.mark.full
def test_latex_compiles_with_escaped_names(special_names_report, tmp_path):
    inputs = "".join(
        rf"\input{{{path}}}" for path in shutil.copytree(special_names_report.page.parent, tmp_path / "r").glob("*.tex")
    )
    preamble = r"\documentclass{article}\usepackage[paperwidth=60cm]{geometry}\usepackage{booktabs}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    process = subprocess.run(
        ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout[-1500:]
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, text=True)
    for expected_text in (SPECIAL_NAMES[0], "& 50% $x$", SPECIAL_NAMES[2], "[λ1] {x} \\input |", "±"):
        assert expected_text in text


@pytest.mark.full
def test_browser_loads_page_without_errors_or_requests(special_names_report, tmp_path):
    standalone_path = shutil.copy(special_names_report.page, tmp_path / "standalone.html")
    with open_page(standalone_path) as browser:
        events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
        requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
        urls = {request["request"]["url"] for request in requests if request["documentURL"] == standalone_path.as_uri()}
        assert {url for url in urls if not url.startswith("data:")} == {standalone_path.as_uri()}
        assert browser.get_log("browser") == []
        widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
        assert len(widths) == len(special_names_report.figures)
        assert min(widths) > 500
        assert browser.execute_script("return document.scripts.length") == 0
        text = browser.execute_script("return document.body.innerText")
    assert all(name in text for name in SPECIAL_NAMES)
    assert "(grid, seed 1): ValueError: <script>boom</script>" in text
    assert text.rindex("Findings") < text.rindex("Failures") < text.rindex("Study file")


def test_page_raises_for_undefined_template_name():
    failure = SimpleNamespace(run_hash="abc", reason="error", traceback=None)  # it has no `description`
    page = HtmlReport("study", [], [], [], {}, {}, [], [failure], {}, "")
    with pytest.raises(UndefinedError, match="description"):
        page.render_html()
