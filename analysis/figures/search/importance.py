"""The figure `search_importance`: the estimated importance of each searched setting."""

import warnings
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from analysis.figures.chart import Chart, build_paged_charts, limit_plotted_rows
from analysis.figures.layout import PanelGrid, create_panels, finish_figure, plan_grid
from analysis.figures.search.trial_data import build_trial_data, format_search_label, index_searches
from analysis.figures.series import assign_series_styles
from analysis.figures.style import use_report_style
from analysis.figures.text import wrap_text
from analysis.findings import format_search_name
from analysis.metadata import SearchInfo
from analysis.results import StudyResults

MIN_IMPORTANCE_TRIALS, MIN_TRIALS_PER_SETTING = 15, 4  # importance is estimated only if both are reached
MAX_IMPORTANCE_PANELS = 12
SETTING_LABEL_INCHES, BAR_INCHES = 0.9, 0.24  # in the importance figure; a bar fits two lines of its label


def build_importance_data(results: StudyResults) -> pd.DataFrame:
    """Return a row per search and setting, with its importance by Optuna's PED-ANOVA.

    The scores must be comparable, so with early stopping they are those of the first rung, which all trials reach.
    """
    rows = []
    for search in results.searches:
        score_column = "first_rung_score" if search.early_stopping else "score"
        trials = build_trial_data(results, search).dropna(subset=[score_column, *search.ranges])
        min_trials = max(MIN_IMPORTANCE_TRIALS, MIN_TRIALS_PER_SETTING * len(search.ranges))
        if len(trials) >= min_trials and len(search.ranges) > 1 and trials[score_column].nunique() > 1:
            for setting, importance in _compute_importances(search, trials, score_column).items():
                rows.append((format_search_name(results, search), setting, importance, len(trials)))
    return pd.DataFrame(rows, columns=["search", "setting", "importance", "trials"])


def _compute_importances(search: SearchInfo, trials: pd.DataFrame, score_column: str) -> dict[str, float]:
    import optuna

    distributions = {name: optuna.distributions.json_to_distribution(text) for name, text in search.ranges.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # `create_study` logs a line
    study = optuna.create_study(storage=optuna.storages.InMemoryStorage(), direction="maximize")
    optuna.logging.set_verbosity(verbosity)
    for row in trials.to_dict("records"):
        params = {name: row[name] for name in distributions}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=row[score_column]))
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        # With a few dozen trials, the default `target_quantile` of 0.1 would use only two or three of them.
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def draw_importance(results: StudyResults, grid: PanelGrid, data: pd.DataFrame) -> Figure:
    searches = index_searches(results)
    with use_report_style(results.options):
        figure, panels, _ = create_panels(grid, data["search"].nunique())
        for axes, (name, panel_data) in zip(panels, data.groupby("search", sort=False), strict=True):
            search, labels = searches[str(name)], map(results.options.names.get_setting_label, panel_data["setting"])
            color = assign_series_styles(results, {name: search.cells[0]})[name]["color"]
            positions = range(len(panel_data))
            axes.barh(positions, panel_data["importance"], color=color, height=0.65)
            axes.set_yticks(positions, [wrap_text(label, SETTING_LABEL_INCHES, max_lines=2) for label in labels])
            axes.set(title=format_search_label(results, search), xlabel="Importance", xlim=(0, 1), xticks=[0, 0.5, 1])
            axes.set_ylim(len(positions) - 0.5, -0.5)
            axes.grid(False)
        finish_figure(figure)
    return figure


def build_importance_charts(results: StudyResults) -> list[Chart]:
    if (data := build_importance_data(results)).empty:
        return []
    plotted_data, truncation_notice = limit_plotted_rows(data, search=MAX_IMPORTANCE_PANELS)
    caption = (
        "The relative importance of each setting for reaching the top 25% of the trials, estimated by PED-ANOVA from "
        f"at least {data['trials'].min()} trials."
    )
    if results.searches[0].early_stopping:
        caption += " Trials are compared at the first early-stopping check, which all of them reach."
    else:
        caption += " Trials are compared by their mean score over all seeds."
    caption += " The estimate is approximate; a sensitivity analysis measures each setting's effect directly."
    caption += truncation_notice
    searches, bar_count = index_searches(results), plotted_data.groupby("search").size().max()
    titles = [format_search_label(results, searches[name]) for name in plotted_data["search"].unique()]
    grid = plan_grid(results.options, titles, caption, min_width=2.2, height=max(0.7, BAR_INCHES * bar_count))
    pages, draw = grid.split_pages(plotted_data, "search"), partial(draw_importance, results, grid)
    return build_paged_charts("search_importance", "Importance", grid.caption, data, pages, draw)
