"""The built-in recipes."""

import re

import pytest

import study
from benchmarks.generated import write_digits
from study.commands.dry_run import describe_dry_run
from study.config.recipes import read_recipe
from study.storage.store import StoreReader
from tests.photos import write_class_directories
from tests.studies import load_plan, report_without_figures, run_without_ray
from trainables.data.catalog import KNOWN_DOMAINS
from trainables.methods.registry import METHODS

SEARCH_OVERRIDES = {"search.trials": 2, "search.seeds": 1}
MINING_OVERRIDES = {"negative_threshold": 0, "gan_steps": 1}
OVERRIDES_BY_RECIPE = {
    "table2_visda": {},
    "table3_digits": {},
    "figure5_batch_size": {"grid.batch_size": [4, 8]},
    "office31_negatives": MINING_OVERRIDES | {"pair": "dslr->webcam"},
    "office31_benchmark": SEARCH_OVERRIDES
    | {"pair": "dslr->webcam", "exclude": [{"variant": name} for name in ("CLIP zero-shot", "CLIP distillation")]},
    "office_home_negatives": MINING_OVERRIDES | {"pair": "Art->Real_World"},
    "search_contrastive": SEARCH_OVERRIDES,
    "search_negatives": SEARCH_OVERRIDES,
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_digits(directory, 100, 100)
    for name, domain in KNOWN_DOMAINS.items():
        if "/" in name:
            write_class_directories(directory / name, domain.dataset.classes, 6 if "visda" in name else 4)
    return directory


def test_overrides_cover_all_recipes():
    assert set(study.recipes().index) == {"demo", *OVERRIDES_BY_RECIPE}


@pytest.mark.parametrize(("name", "overrides"), OVERRIDES_BY_RECIPE.items(), ids=OVERRIDES_BY_RECIPE)
def test_recipe_runs_at_reduced_scale(name, overrides, data_directory, tmp_path):
    small_settings = {"backbone": "small", "image_size": 8, "steps": 2, "seeds": 1}
    result = run_without_ray(name, tmp_path, data=data_directory, **small_settings | overrides)
    assert set(result.runs.query("phase != 'search'")["status"]) == {"complete"}
    assert set(result.runs["status"]) <= {"complete", "stopped"}
    assert study.export(tmp_path)
    if "negative_threshold" in overrides:
        assert result.runs["mined"].fillna(0).gt(0).tolist() == [False, True, True, True]
        assert "% unknown" in study.report(tmp_path).page.read_text()
        assert len(list((tmp_path / "report").glob("negatives_*.jpg"))) == 3


@pytest.mark.full
@pytest.mark.parametrize("name", OVERRIDES_BY_RECIPE)
def test_recipe_passes_dry_run_at_full_scale(name, real_data, data_directory, tmp_path):
    plan = load_plan(name, data_directory if name in ("table2_visda", "office_home_negatives") else real_data)
    assert re.search(r"\d,\d{3} steps\.$", describe_dry_run(plan, StoreReader(tmp_path))[1])


def test_benchmark_has_every_method_and_shows_published_scores(data_directory, tmp_path):
    assert set(re.findall(r"method: (\w+)", read_recipe("office31_benchmark"))) == set(METHODS)
    overrides = {"variant": "OVANet", "backbone": "small", "image_size": 8, "seeds": 1, "search": None}
    result = run_without_ray("office31_benchmark", tmp_path, data=data_directory, steps=1, **overrides)
    table = report_without_figures(result.output_directory).tables["table_score"].text
    averages = dict(zip(table.iloc[:, 0], table["Avg."], strict=True))
    assert averages["UniOT on a fine-tuned ResNet-50 (published)"] == "84.4"
    assert averages["MLNet on a fine-tuned ResNet-50 (published)"] == "92.8"


def test_benchmark_searches_only_settings_that_can_change_the_score(data_directory):
    overrides = OVERRIDES_BY_RECIPE["office31_benchmark"] | {"backbone": "small", "image_size": 8}
    cells = load_plan("office31_benchmark", data_directory, **overrides).cells
    assert not any(cell.base.ineffective_settings & cell.space.keys() for cell in cells)
    assert [cell.base.method_label for cell in cells if "rho_fraction" in cell.space] == ["dance", "dance_contrastive"]


def test_uan_defaults_to_higher_learning_rate_on_office_home(data_directory):
    learning_rates = [
        load_plan(name, data_directory, method="uan", variant=None).cells[0].base.values["lr"]
        for name in OVERRIDES_BY_RECIPE
        if "office" in name and "negatives" in name
    ]
    assert learning_rates == [0.001, 0.01]
