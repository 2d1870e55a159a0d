"""A report's files in use: in a two-column paper that pdflatex builds, and in a browser at two window widths."""

import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import study
from analysis.figures.all_charts import build_all_charts
from analysis.figures.style import MIN_FONT_SIZE
from analysis.latex.escaping import escape_latex, find_unsupported_characters
from analysis.latex.floats import format_latex_table
from analysis.latex.text_metrics import measure_text, wrap_text
from analysis.tables import Table
from tests.study.reporting.browser import open_page
from tests.study.reporting.fake_studies import run_fake_study
from tests.study.reporting.test_learning_curves import run_fake_study as run_study_with_curves

METHODS = ["source_only", "dance", "dance_contrastive", "ovanet", "ovanet_negatives", "dann", "uan", "etn"]
STUDIES = {
    "2x1": {"grid": {"method": METHODS[1:3], "batch_size": [18, 36]}, "sensitivity": ["tau"]},
    "8x12": {
        "setting": ...,
        "seeds": 2,
        "grid": {"classes.shared": [2, 3, 4, 5], "classes.unknown": [1, 2, 3], "method": METHODS},
    },
}
PAIRS = [("amazon", "webcam"), ("amazon", "dslr"), ("dslr", "webcam")]
FONT_PREAMBLES = {"computer_modern": "", "times": r"\usepackage{mathptmx}"}
PARAGRAPH = "This is the text of a paper, in which we set the floats. " * 12 + "\n\n"


def build_paper(directory, body, preamble="", name="paper"):
    """Compile a two-column `article`, whose column is narrower than `column`, and return the lines about overflow."""
    packages = rf"\usepackage{{booktabs,graphicx}}{preamble}"
    source = rf"\documentclass[twocolumn]{{article}}{packages}\begin{{document}}{body}\end{{document}}"
    (directory / f"{name}.tex").write_text(source, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", name]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-1500:]
    return re.findall(r"(?:Overfull|LaTeX Warning: Float too large).*\n.*", process.stdout)


def read_pdf_text(path):
    return subprocess.check_output(["pdftotext", "-layout", path, "-"], text=True)


@pytest.fixture(scope="module", params=STUDIES)
def study_directory(request, tmp_path_factory):
    content = {"method": ..., "seeds": 3} | STUDIES[request.param]
    return run_study_with_curves(tmp_path_factory.mktemp(request.param), **content).output_directory


@pytest.fixture(scope="module", params=["column", "page"])
def width(request):
    return request.param


@pytest.fixture(scope="module")
def report(study_directory, width):
    """The report without the further pages of the `winner_*` figures, which have the layout of the first page."""

    def build_first_pages(results):
        return [chart for chart in build_all_charts(results) if not re.fullmatch(r"winner_\w+_\d+", chart.name)]

    with mock.patch("study.reporting.report.build_all_charts", build_first_pages):
        return study.report(study_directory, width=width)


@pytest.mark.full
def test_report_fits_two_column_paper(report, width, tmp_path):
    directory = shutil.copytree(report.page.parent, tmp_path / "my_report")
    paths = [*sorted(directory.glob("*.tex")), *sorted(directory.glob("*.ltx"))]
    assert len(paths) == len(report.tables) + len(report.figures)
    assert {"comparison", "comparison_pairs"} <= report.tables.keys()
    assert "learning_curves" in report.figures
    body = "".join(rf"{PARAGRAPH}\input{{my_report/{path.name}}}" for path in paths)
    for name, preamble in FONT_PREAMBLES.items():
        assert build_paper(tmp_path, body, preamble, name) == []
    log = (tmp_path / "computer_modern.log").read_text(errors="replace")
    typeset_widths = [float(points) / 72.27 for points in re.findall(r"Requested size: ([\d.]+)pt", log)]
    assert len(typeset_widths) == len(report.figures)
    assert MIN_FONT_SIZE * min(typeset_widths) / {"column": 3.25, "page": 6.75}[width] >= 7
    text = read_pdf_text(tmp_path / "times.pdf")
    assert all(text.count(f"Table {number}:") for number in range(1, len(report.tables) + 1))
    assert f"Table {len(report.tables) + 1}:" not in text
    assert f"Figure {len(report.figures)}:" in text
    assert "DANCE" in text
    assert all((r"\begin{table*}" in path.read_text()) == (width == "page") for path in directory.glob("*.tex"))


@pytest.mark.full
def test_page_fits_window_of_400_and_1400_pixels(report, tmp_path):
    with open_page(report.page) as browser:
        for width in (400, 1400):
            metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
            assert browser.execute_script("return window.innerWidth") == width
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width
            browser.save_screenshot(tmp_path / f"{width}.png")
            images = browser.execute_script(
                "return [...document.images].map(i => [i.naturalWidth / i.naturalHeight, i.width / i.height])"
            )
            assert len(images) == len(report.figures)
            assert all(displayed == pytest.approx(natural, rel=0.02) for natural, displayed in images)
        assert browser.get_log("browser") == []


def generate_table(seed):
    """Return a table of random shape, in which each value is unique, with long names and wide characters."""
    rng = np.random.default_rng(seed)
    alphabet = list('abcdefoprtmwWM   _-%&#${}~^<|\\[(*"λé→')

    def generate_name():
        return "x" + "".join(rng.choice(alphabet, rng.choice([3, 12, 30, 70])))

    row_count, label_count, value_count = rng.choice([1, 4, 30, 70]), rng.integers(1, 5), rng.choice([1, 3, 14])
    names = [generate_name() for _ in range(6)]
    rows = [
        [*rng.choice(names, label_count), *(f"{100 + row}.{column:02} ± 1.5" for column in range(value_count))]
        for row in range(row_count)
    ]
    frame = pd.DataFrame(rows, columns=[generate_name() for _ in range(label_count + value_count)])
    bold_cells = frozenset((rng.integers(row_count), label_count + column) for column in range(value_count))
    return Table(f"t{seed}", "Title", "A caption.", frame, label_count, bold_cells)


@pytest.mark.parametrize("seed", range(20))
def test_latex_table_has_each_value_once_and_is_not_scaled(seed):
    table = generate_table(seed)
    latex = format_latex_table(table, (2, 3.25, 6.75)[seed % 3], "study")
    values = table.text.to_numpy()[:, table.label_column_count :]
    assert sorted(re.findall(r"1\d\d\.\d\d", latex)) == sorted(value[:6] for value in values.ravel())
    expected_bold = {table.text.iloc[cell][:6] for cell in table.bold_cells}
    assert set(re.findall(r"\\textbf\{(?:\\begin\S*?)?(1\d\d\.\d\d)", latex)) == expected_bold
    assert set(re.findall(r"\\fontsize\{(\w+)", latex)) <= {"8", "9"}
    assert "resizebox" not in latex


@pytest.mark.full
@pytest.mark.parametrize("font", FONT_PREAMBLES)
def test_random_tables_fit_paper(font, tmp_path):
    body = "".join(
        format_latex_table(generate_table(seed), width, f"{width}") + r"\clearpage"
        for seed in range(20)
        for width in (3.25, 6.75)
    )
    assert build_paper(tmp_path, body, FONT_PREAMBLES[font]) == []


@pytest.mark.full
def test_pdflatex_typesets_each_character_that_is_not_reported(tmp_path):
    characters = [chr(code) for code in range(0x20, 0x2300) if chr(code).isprintable()]
    supported = [latex for latex in map(escape_latex, characters) if not find_unsupported_characters(latex)]
    assert len(supported) > 280
    build_paper(tmp_path, "\n\n".join(supported))


def test_wrapping_retains_text_and_keeps_numbers_together():
    assert wrap_text("gain −10.0 to +2.5", 7) == ("gain", "−10.0 to +2.5")
    assert wrap_text("negative_threshold", 5) == ("negative_", "threshold")
    lines = wrap_text("W" * 25, 5)
    assert "".join(lines) == "W" * 25
    assert max(map(measure_text, lines)) <= 5


def test_narrow_table_has_short_task_names_and_defines_them():
    names = {f"{source} → {target}": f"{source[0].upper()}→{target[0].upper()}" for source, target in PAIRS}
    frame = pd.DataFrame([["DANCE", *["50.0 ± 1.0"] * len(names)]], columns=["Method", *names])
    table = Table("table_score", "Score", "Scores.", frame, short_names=names)
    narrow_latex, wide_latex = (format_latex_table(table, width, "my study") for width in (3.25, 6.75))
    assert r"Method & A$\rightarrow$W & " in narrow_latex
    assert (
        r"A$\rightarrow$W is amazon $\rightarrow$ webcam; A$\rightarrow$D is amazon $\rightarrow$ dslr." in narrow_latex
    )
    assert r"Method & amazon $\rightarrow$ webcam & " in wide_latex
    assert "abbreviated" not in wide_latex
    assert r"\label{tab:my_study:table_score}" in wide_latex


def test_single_task_is_named_in_caption_instead_of_column():
    frame = pd.DataFrame([["amazon", "DANCE", "1.0"], ["amazon", "UAN", "2.0"]], columns=["Task", "Method", "Gain"])
    table = Table("gains", "Gains", "Gains.", frame, 2, frozenset({(1, 2)}), short_names={"amazon": "A"})
    latex = format_latex_table(table, 3.25, "study")
    assert "{Gains. The task is amazon.}" in latex
    assert "\nUAN & \\textbf{2.0} " in latex


def test_caption_of_transposed_table_refers_to_rows():
    frame = pd.DataFrame([["DANCE", *["50.0 ± 1.0"] * 8]], columns=["Method", *"ABCDEFGH"])
    table = Table("table_score", "Score", "Bold marks the highest mean of each column.", frame)
    narrow_latex, wide_latex = (format_latex_table(table, width, "study") for width in (2, 6.75))
    assert " & DANCE " in narrow_latex
    assert "of each row." in narrow_latex
    assert "of each column." in wide_latex


@pytest.mark.full
def test_paper_replaces_caption_of_one_float(tmp_path):
    table = Table("t", "Title", "Generated caption.", pd.DataFrame([["DANCE", "1.0"]], columns=["Method", "Score"]))
    (tmp_path / "t.tex").write_text(format_latex_table(table, 3.25, "study"))
    build_paper(tmp_path, r"Text. {\def\studycaption{Custom caption.}\input{t.tex}} \input{t.tex}")
    captions = re.findall(r"Table \d: (\w+)", read_pdf_text(tmp_path / "paper.pdf"))
    assert captions == ["Custom", "Generated"]


def test_display_names_are_escaped_in_notebook_and_other_scripts_get_caution(tmp_path):
    options = {"labels": {"dance": "<b>舞</b>"}}
    execution = run_fake_study(tmp_path, seeds=1, grid={"method": ["dance", "ovanet"]}, report=options)
    report = study.report(execution.output_directory)
    assert any("pdflatex cannot typeset the characters 舞 " in caution for caution in report.cautions)
    for html in (report._repr_html_(), report.table._repr_html_(), report.page.read_text("utf-8")):
        assert "&lt;b&gt;舞&lt;/b&gt;" in html
        assert "<b>" not in html
        assert "OVANet" in html
    assert list(report.table.text["method"]) == ["dance", "ovanet"]
    assert "ovanet" not in " ".join(report.findings)
    assert len(repr(report)) < 50 + len(str(report.page))
