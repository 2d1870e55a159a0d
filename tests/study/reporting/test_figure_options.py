"""`report.width`, `report.labels` and `report.style`, in the figures."""

import io
import random
import re
import shutil
import warnings
from dataclasses import replace

import matplotlib
import pytest
from matplotlib.figure import Figure
from PIL import Image

import study
from analysis.display.names import PUBLISHED_METHOD_NAMES, DisplayNames, abbreviate_domains
from analysis.figures.all_charts import build_all_charts
from analysis.figures.axis import build_axis_charts
from analysis.figures.chart import render_figure
from analysis.figures.fonts import describe_missing_glyphs
from analysis.figures.sensitivity import build_sensitivity_charts
from analysis.figures.series import assign_series_styles
from analysis.figures.style import use_report_style
from analysis.figures.text import measure_text, wrap_text
from study.config.report_options import override_width, read_report_style
from study.reporting.snapshot import StudySnapshot
from study.storage.store import StoreReader
from tests.figure_checks import assert_fits, list_layout_violations
from tests.study.reporting.fake_studies import run_fake_study
from tests.study.reporting.test_presentation import STUDIES
from trainables.errors import InputError
from trainables.methods.registry import METHODS

GRID = {"method": ["dance", "dance_contrastive"], "batch_size": [18, 36]}
EIGHT_METHODS = ["source_only", "dance", "dance_contrastive", "ovanet", "ovanet_negatives", "dann", "uan", "etn"]
LARGE_STUDIES = STUDIES | {
    "eight methods, twelve tasks": {
        "setting": ...,
        "seeds": 1,
        "grid": GRID | {"method": EIGHT_METHODS, "classes.shared": [2, 3, 4, 5], "classes.unknown": [1, 2, 3]},
    }
}


def load_results(output_directory, **options):
    results = StudySnapshot(StoreReader(output_directory)).results
    if "labels" in options:
        options["names"] = DisplayNames(results.metadata, options.pop("labels"))
    return replace(results, options=replace(results.options, **options))


def list_legend_labels(figure):
    return [text.get_text().replace("\n", " ") for text in figure.legends[0].get_texts()]


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return run_fake_study(tmp_path_factory.mktemp("grid"), grid=GRID, report={"width": "column"}).output_directory


def test_layout_check_detects_each_violation():
    figure = Figure(figsize=(2, 2))
    figure.add_axes((0.7, 0.7, 0.3, 0.3), xticks=[], yticks=[])
    for x, y, text, size in [(0, 0, "small", 6), (0.9, 0.1, "outside", 8), (0.75, 0.8, "in", 8)]:
        figure.text(x, y + 0.02, text, size=size)
    figure.text(0.1, 0.5, "first")
    figure.text(0.15, 0.5, "second")
    assert list_layout_violations(figure) == [
        "'small' has 6.0 pt",
        "'outside' is clipped",
        "'in' overlaps a panel",
        "'first' overlaps 'second'",
    ]


def test_every_figure_fits_a_column(output_directory):
    for chart in build_all_charts(load_results(output_directory)):
        assert_fits(chart.figure, 3.25)


@pytest.mark.full
@pytest.mark.parametrize("name", LARGE_STUDIES)
def test_every_figure_of_large_study_fits_a_column(name, tmp_path):
    results = load_results(run_fake_study(tmp_path, **LARGE_STUDIES[name]).output_directory, width=3.25)
    for chart in build_all_charts(results):
        assert_fits(chart.figure, 3.25)


def test_sensitivity_pages_have_every_task_and_divide_none(tmp_path):
    sensitivity = {name: [0.2] for name in ("lambda2", "tau", "margin", "lr", "rho_fraction")}
    content = {"setting": ..., "method": "dance", "seeds": 1, "grid": {"classes.shared": [4, 5, 6, 7, 8]}}
    output_directory = run_fake_study(tmp_path, **content, sensitivity=sensitivity).output_directory
    for width, expected_task_counts in [(3.25, [1, 1, 1, 1]), (6.75, [2])]:
        results = load_results(output_directory, width=width)
        first_chart, *charts = build_sensitivity_charts(results)
        assert [chart.data["task"].nunique() for chart in charts] == expected_task_counts
        assert len(charts[-1].figure.axes) == 5 * expected_task_counts[-1]
        assert_fits(charts[-1].figure, width)
        assert "plots the first" not in first_chart.caption
    assert "the first 2 of 5 tasks" in build_sensitivity_charts(results, max_panels=12)[0].caption


def test_saved_files_have_the_requested_width(output_directory):
    files = render_figure(study.figures.batch_size(output_directory, width=4.5))
    image = Image.open(io.BytesIO(files["png"]))
    assert image.width / image.info["dpi"][0] == pytest.approx(4.5, abs=0.001)
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", files["pdf"])[1]) == 4.5 * 72


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"width": "wide"}, r"report.width is wide, but it should be column \(3.25 inches\)"),
        ({"width": 1.9}, "inches from 2 to 20"),
        ({"width": True}, "report.width is True"),
        ({"labels": {"dnace": "A"}}, "report.labels names dnace, .* did you mean dance"),
        ({"labels": {"dance_contrastive": "DANCE"}}, "both dance and dance_contrastive as DANCE"),
        ({"labels": {"dance": " "}}, "one line of 1 to 100 characters"),
        ({"style": "gplot"}, "report.style is gplot, .* did you mean ggplot"),
        ({"style": "invalid.mplstyle"}, "invalid.mplstyle: line 2: .*font.size"),
    ],
)
def test_invalid_option_is_rejected_before_training(block, message, tmp_path):
    (tmp_path / "invalid.mplstyle").write_text("# A comment\nfont.size: large enough\n")
    with pytest.raises(InputError, match=message):
        run_fake_study(tmp_path, grid=GRID, report=block)
    assert not list(tmp_path.glob("out/store/runs/*"))


def test_labels_and_style_train_nothing_and_survive_a_move(tmp_path):
    project, content = tmp_path / "project", {"seeds": 1, "grid": GRID}
    run_fake_study(project, **content)
    (project / "paper.mplstyle").write_text("font.family: serif\nfont.size: 5\naxes.prop_cycle: cycler(color='rg')\n")
    labels = {"dance": "Base", "fonts": "Print", "batch_size": "Images per step", "target": "To"}
    execution = run_fake_study(project, **content, report={"labels": labels, "style": "paper.mplstyle"})
    assert (execution.trained_specs, set(execution.runs["method"])) == ([], set(GRID["method"]))
    shutil.move(execution.output_directory, tmp_path / "moved")
    shutil.rmtree(project)
    initial_params = dict(matplotlib.rcParams)
    figure = study.figures.batch_size(tmp_path / "moved")
    assert_fits(figure, 6.75)
    assert dict(matplotlib.rcParams) == initial_params
    assert list_legend_labels(figure) == ["Base", "DANCE + contrastive"]
    assert [handle.get_color() for handle in figure.legends[0].legend_handles] == ["r", "g"]
    assert (figure.axes[0].get_title(), figure.axes[1].get_xlabel()) == ("Print → handwriting, open", "Images per step")
    assert figure.axes[0].title.get_fontfamily()[0] == "DejaVu Serif"


@pytest.mark.parametrize(("style", "width"), [("classic", 2), ("seaborn-v0_8-poster", 3.25), ("ggplot", 12)])
def test_long_labels_fit_in_any_style(style, width, output_directory):
    labels = {
        "dance": "W" * 60,
        "fonts": "a long name of a source domain " * 2,
        "batch_size": "images_of_one_step " * 3,
    }
    results = load_results(output_directory, labels=labels, style=read_report_style(style))
    assert_fits(build_axis_charts(override_width(results, width), "batch_size")[0].figure, width)


def test_method_has_one_style_across_studies_that_is_distinct_in_grayscale(output_directory):
    results = load_results(output_directory)

    def assign_styles(methods):
        cells = [replace(results.metadata.cells[0], method=method, variant=method) for method in methods]
        other_results = replace(results, metadata=replace(results.metadata, cells=cells))
        return assign_series_styles(other_results, {method: index for index, method in enumerate(methods)})

    assert PUBLISHED_METHOD_NAMES.keys() == METHODS.keys()
    styles = assign_styles(["mine.py:Mine", *METHODS])
    assert all(assign_styles([method])[method] == styles[method] for method in METHODS)
    assert len({style["color"] for style in styles.values()}) == len(styles)
    assert len({(style["marker"], style["linestyle"]) for style in styles.values()}) == len(styles)
    first, second = assign_series_styles(results, {"18": 0, "36": 1}).values()
    assert (first["color"], first["marker"]) == (second["color"], second["marker"])
    assert first["linestyle"] != second["linestyle"]


def test_fallback_font_is_used_and_missing_glyph_is_reported_once(output_directory):
    script_letter, rare_ideograph = "\U0001d49c", "\U00030000"  # matplotlib's STIX font has only the first
    results = load_results(output_directory, labels={"dance": script_letter, "dance_contrastive": rare_ideograph})
    figure = build_axis_charts(results, "batch_size")[0].figure
    with warnings.catch_warnings(action="error"):
        assert b"/Type3" not in render_figure(figure)["pdf"]
    assert len(figure.legends[0].get_texts()[0].get_fontfamily()) == 2
    (message,) = describe_missing_glyphs([figure, figure])
    assert message.startswith(f"No installed font has glyphs for {rare_ideograph}, so")


@pytest.mark.parametrize(
    ("content", "expected"),
    [({}, "Steps fixed at 4."), ({"steps": ..., "images_seen": 72}, "Images seen fixed at 72.")],
)
def test_batch_size_figure_states_what_is_fixed(content, expected, tmp_path):
    figure = study.figures.batch_size(run_fake_study(tmp_path, seeds=2, grid=GRID, **content).output_directory)
    assert figure.legends[0].get_title().get_text() == f"{expected} Mean and range of 2 seeds. Paired gain over DANCE."


def test_wrapped_text_fits_and_retains_its_characters(output_directory):
    generator = random.Random(0)
    with use_report_style(load_results(output_directory).options):
        assert wrap_text("Proposed (λ1 = 0.1); mnist → svhn, open", 1.5) == "Proposed (λ1 = 0.1);\nmnist → svhn, open"
        assert wrap_text("DANCE, Batch size = 36", 1.1) == "DANCE,\nBatch size = 36"
        for _ in range(100):
            text, width = "".join(generator.choices("aW_ ;λ/", k=40)), generator.uniform(0.5, 2)
            wrapped_text = wrap_text(text, width, max_lines=40)
            assert measure_text("\n".join(map(str.rstrip, wrapped_text.splitlines()))) <= width
            assert "".join(wrapped_text.split()) == "".join(text.split())


def test_domain_abbreviations_are_short_and_distinct():
    expected = {"amazon": "A", "webcam": "W", "site_1": "S1", "site_12": "S12", "clipart": "Cl", "cartoon": "Ca"}
    assert abbreviate_domains(expected) == expected
    generator = random.Random(0)
    for _ in range(200):
        domains = {"".join(generator.choices("aAb1_", k=generator.randint(1, 5))) for _ in range(6)}
        assert len(set(abbreviate_domains(domains).values())) == len(domains)
