"""The ranking of a study's candidates as a data frame, and the configurations that it selects."""

from collections import Counter
from collections.abc import Iterable

import pandas as pd

from analysis.ranking import rank_candidates
from analysis.results import StudyResults


def build_ranking_frame(results: StudyResults, cell_indices: list[int] | None = None) -> pd.DataFrame:
    """Return the summary rows of the candidates in `cell_indices` (default: all cells), sorted by `rank_candidates`.

    `rank` starts at 1 in each task, and follows `selection_score`. `is_selected` marks the configuration that is
    exported for each task and variant.
    """
    cells = set(range(len(results.metadata.cells)) if cell_indices is None else cell_indices)
    ranked = rank_candidates(candidate for candidate in results.candidates if candidate.cell in cells)
    rows = results.summary.loc[[candidate.index for candidate in ranked]].reset_index(drop=True)
    rows = rows.assign(
        task=pd.Series([candidate.task for candidate in ranked], dtype=object),
        variant=pd.Series([candidate.variant for candidate in ranked], dtype=object),
        trial=pd.Series([candidate.trial for candidate in ranked], dtype="Int64"),
        selection_score=pd.Series([candidate.score for candidate in ranked], dtype=float),
    )
    # A variant's best candidate is selected only if all its candidates have a score, or if it is the only one.
    is_only_candidate = ~rows.duplicated(["task", "variant"], keep=False)
    is_comparable = rows["selection_score"].notna().groupby([rows["task"], rows["variant"]]).transform("all")
    is_best = ~rows.duplicated(["task", "variant"]) & is_comparable.astype(bool)
    return rows.assign(rank=rows.groupby("task").cumcount() + 1, is_selected=is_only_candidate | is_best)


def find_selected_configurations(results: StudyResults, configurations: Iterable[int]) -> set[int]:
    """Return each task's best candidate in `configurations`, if all have a score or it is the only one."""
    allowed = set(configurations)
    ranked = rank_candidates(candidate for candidate in results.candidates if candidate.index in allowed)
    counts = Counter(candidate.task for candidate in ranked)
    unscored_tasks = {candidate.task for candidate in ranked if candidate.score is None}
    best = {candidate.task: candidate for candidate in reversed(ranked)}
    return {candidate.index for task, candidate in best.items() if task not in unscored_tasks or counts[task] == 1}
