"""Selects the configurations to export, and updates the files in `best/`."""

import filecmp
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.formats import format_csv
from analysis.metadata import StudyMetadata, format_rounded_value
from analysis.selection import build_ranking_frame
from study.config.exclusions import is_same_label
from study.config.yaml_io import format_inline_yaml, format_yaml
from study.reporting.export.file_stems import build_variant_stems
from study.reporting.export.study_file import build_study_content, has_content, list_selection_records
from study.reporting.output_files import sync_output_files
from study.reporting.prediction_tables import load_run_predictions
from study.reporting.snapshot import StudySnapshot
from trainables.errors import InputError, format_suggestion
from trainables.storage.digests import compute_digest

BEST_STEM, INDEX_NAME = "best", "index.csv"
MODEL_SUFFIXES = (".safetensors", ".onnx")

# Takes an exported study's content and the hash of its first seed's run, and returns that run's weights file.
RetrainFunction = Callable[[dict[str, Any], str], bytes]


def write_exports(
    snapshot: StudySnapshot,
    where: Mapping[str, Any],
    *,
    predictions: bool = False,
    model: bool = False,
    onnx: bool = False,
    retrain: RetrainFunction | None = None,
) -> list[Path]:
    """Write the best configuration of each task and variant to `best/`, and return the paths, except the index's.

    Args:
        where: Select only among the cells that have these values on these axes.
        predictions: Also write a CSV file of predictions for each seed.
        model: Also write each model as a safetensors file.
        onnx: Also write each model as an ONNX file.
        retrain: Required for models. It is called for each model whose weights are missing or damaged.

    Raises:
        InputError: If a model cannot be exported. All other files are written first.
    """
    if onnx:
        from study.reporting.export.onnx_file import check_onnx_packages  # imported here because it imports torch

        check_onnx_packages()
    metadata, directory = snapshot.metadata, snapshot.store.directory / "best"
    cells = _find_matching_cells(metadata, where)
    ranking = build_ranking_frame(snapshot.results, cells)
    if not ranking["is_selected"].any() and (directory / INDEX_NAME).exists():
        return []  # an earlier export is retained until a configuration can replace it

    variant_stems, excluded_stems = build_variant_stems(metadata, where, cells)
    stem_to_configuration: dict[str, int] = {
        variant_stems[row["task"], row["variant"]]: row["configuration"]
        for row in ranking[ranking["is_selected"]].to_dict("records")
    }
    index_frame = _build_index(snapshot, ranking, stem_to_configuration)
    task_count = ranking["task"].nunique()
    is_comparable = len(ranking) == 1 or ranking["selection_score"].notna().all()
    if stem_to_configuration and is_comparable and task_count == 1 and (where or len(metadata.tasks) == 1):
        incomplete_stems = set(variant_stems.values()) - stem_to_configuration.keys()
        if not (where or retrain) and _has_best_model(directory, incomplete_stems):
            print(
                f"{directory}: best.* is unchanged, because its method now has no complete runs; "
                "pass --model or --onnx to replace it."
            )
        else:
            stem_to_configuration[BEST_STEM] = next(iter(stem_to_configuration.values()))

    files, origins = _build_files(snapshot, ranking, stem_to_configuration, predictions=predictions)
    failures: list[str] = []
    if retrain:
        model_files, failures = _build_model_files(snapshot, stem_to_configuration, retrain, model=model, onnx=onnx)
        files |= model_files
    current_origins = {(_get_stem(name), origin) for name, origin in origins.items()}
    stems_with_outputs = {_get_stem(path.name) for path in directory.glob("*") if path.suffix != ".yaml"}
    # The study files of the variants that `where` excludes are removed, since an export without `where` restores
    # them. A study file is retained if a model or predictions have the same stem.
    replaced_stems = {*stem_to_configuration, _get_stem(INDEX_NAME)} | (excluded_stems - stems_with_outputs)
    if task_count > 1:  # scores of different tasks are not comparable, so there is no best.*
        replaced_stems.add(BEST_STEM)

    def is_obsolete(name: str, origin: str | None) -> bool:
        return _get_stem(name) in replaced_stems and (_get_stem(name), origin) not in current_origins

    def is_legacy_output(path: Path) -> bool:
        if path.suffix != ".yaml" or path.stem not in stem_to_configuration:
            return False
        return has_content(path, build_study_content(snapshot, snapshot.entries[stem_to_configuration[path.stem]]))

    paths = sync_output_files(
        directory,
        files | {INDEX_NAME: format_csv(index_frame)},
        origins=origins,
        is_obsolete=is_obsolete,
        is_legacy_output=is_legacy_output,
    )
    if failures:
        raise InputError("\n".join([*failures, f"All other files were written to {directory}."]))
    return [paths[name] for name in files]


def _build_files(
    snapshot: StudySnapshot,
    ranking: pd.DataFrame,
    stem_to_configuration: dict[str, int],
    *,
    predictions: bool,
) -> tuple[dict[str, str | bytes], dict[str, str]]:
    """Return the content of each text file, and the origin of each predictions file and model, by file name.

    An origin is a digest of the run and its scoring. It is also returned for the files that are not written now,
    so that those of an earlier export are retained while they are up to date.
    """
    metadata = snapshot.metadata
    tasks_with_alternatives = set(ranking.loc[ranking["rank"] > 1, "task"])
    files: dict[str, str | bytes] = {}
    origins: dict[str, str] = {}
    for stem, configuration in stem_to_configuration.items():
        entry = snapshot.entries[configuration]
        task = metadata.cells[entry.cell].task
        content = build_study_content(snapshot, entry)
        records = list_selection_records(snapshot, entry, has_alternatives=task in tasks_with_alternatives)
        files[f"{stem}.yaml"] = format_yaml(content | {"selected_on": records})
        # Origins are stored, so these keys must not change: earlier exports would be removed as obsolete.
        scoring = {"truth": entry.scoring.ground_truth_digest, "threshold": entry.scoring.threshold}
        if entry.scoring.threshold == "fitted":
            scoring["metric"] = entry.scoring.metric
        for seed in metadata.seeds:
            name = f"{stem}.seed{seed}.csv"
            origins[name] = compute_digest([entry.runs[seed], scoring, metadata.tasks[task].classes])
            if predictions:
                files[name] = format_csv(load_run_predictions(snapshot, configuration, seed))
        for suffix in MODEL_SUFFIXES:
            origins[stem + suffix] = origins[f"{stem}.seed{metadata.seeds[0]}.csv"]
    return files, origins


def _build_model_files(
    snapshot: StudySnapshot, stem_to_configuration: dict[str, int], retrain: RetrainFunction, *, model: bool, onnx: bool
) -> tuple[dict[str, bytes], list[str]]:
    """Return the content of each model file by name, and a message for each configuration that failed."""
    from study.reporting.export.model_file import serialize_model  # imported here because they import torch
    from study.reporting.export.onnx_file import convert_to_onnx

    files: dict[str, bytes] = {}
    failures = []
    for configuration in dict.fromkeys(stem_to_configuration.values()):
        stems = [stem for stem, index in stem_to_configuration.items() if index == configuration]
        study_content = build_study_content(snapshot, snapshot.entries[configuration])
        try:
            model_content = serialize_model(snapshot, configuration, partial(retrain, study_content))
            if model:
                files |= dict.fromkeys((f"{stem}.safetensors" for stem in stems), model_content)
            if onnx:
                onnx_content = convert_to_onnx(model_content, snapshot.store.directory)
                files |= dict.fromkeys((f"{stem}.onnx" for stem in stems), onnx_content)
        except InputError as error:
            failures.append(f"{stems[0]}: {error}")
    return files, failures


def _build_index(snapshot: StudySnapshot, ranking: pd.DataFrame, stem_to_configuration: dict[str, int]) -> pd.DataFrame:
    """Return the rows of index.csv: every candidate, with the file name of those that are exported."""
    file_names = {configuration: f"{stem}.yaml" for stem, configuration in stem_to_configuration.items()}
    return pd.DataFrame(
        {
            "task": ranking["task"],
            "rank": ranking["rank"],
            "variant": ranking["variant"],
            "file": ranking["configuration"].map(file_names),
            "configuration": ranking["configuration"],
            "metric": ranking["metric"],
            snapshot.results.selection_column: ranking["selection_score"],
            "test_score": ranking["test_score_mean"],
            "test_score_std": ranking["test_score_std"],
            "settings": _format_settings([snapshot.entries[index].raw_settings for index in ranking["configuration"]]),
        }
    )


def _format_settings(mappings: list[dict[str, Any]]) -> list[str]:
    """Return `format_inline_yaml` of each mapping. PyYAML is slow, so each distinct item is formatted once."""
    items = {repr(item): item for mapping in mappings for item in mapping.items()}
    texts = {key: format_inline_yaml(dict([item]))[1:-1] for key, item in items.items()}
    return ["{" + ", ".join(texts[repr(item)] for item in mapping.items()) + "}" for mapping in mappings]


def _has_best_model(directory: Path, stems: set[str]) -> bool:
    """Return whether `best.safetensors` or `best.onnx` exists and is identical to the model of one of `stems`."""
    path_pairs = (
        (directory / f"{BEST_STEM}{suffix}", directory / f"{stem}{suffix}")
        for stem in stems
        for suffix in MODEL_SUFFIXES
    )
    return any(
        best_path.is_file() and path.is_file() and filecmp.cmp(best_path, path, shallow=False)
        for best_path, path in path_pairs
    )


def _get_stem(file_name: str) -> str:
    return file_name.partition(".")[0]


def _find_matching_cells(metadata: StudyMetadata, where: Mapping[str, Any]) -> list[int]:
    cells = dict(enumerate(metadata.cells))
    axis_names = [axis.name for axis in metadata.axes]
    for name, value in where.items():
        if name not in axis_names:
            raise InputError(f"--where {name}: the grid has no such axis{format_suggestion(name, axis_names)}")
        cells = {index: cell for index, cell in cells.items() if is_same_label(cell.labels[name], value)}
        if not cells:
            axis_values = ", ".join(dict.fromkeys(format_rounded_value(cell.labels[name]) for cell in metadata.cells))
            raise InputError(f"--where {name}={value}: no cell matches; the values of {name} are {axis_values}")
    return list(cells)
