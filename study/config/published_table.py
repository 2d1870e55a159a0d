"""Reads the CSV file of `report.published`, and matches its scores to the rows and columns of the study's tables."""

import csv
import difflib
import io
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import get_args

from analysis.metadata import PublishedScore
from analysis.metrics import METRICS
from study.config.recipes import list_published_paths
from study.config.schema import SplitType
from trainables.errors import InputError, format_suggestion, prefix_errors
from trainables.storage.text_files import ENCODING_ADVICE, decode_text, is_undecodable

HEADER = ("row", "column", "metric", "value")
DELIMITERS = ",;\t|"
MAX_LISTED_ERRORS = 10
MISSPELLING_SIMILARITY = 0.7


def read_published_scores(source: str | None) -> list[PublishedScore]:
    """Read the scores from `source`, which is the path of a CSV file or the name of a recipe's built-in table."""
    if source is None:
        return []
    with prefix_errors(f"report.published, {source}"):
        try:
            text = decode_text(list_published_paths().get(source, Path(source)).read_bytes())
        except OSError as error:
            raise InputError(f"the file cannot be read: {error.strerror}") from error
        header, rows = _split_rows(text)
        scores, errors = [], []
        for line, cells in rows:
            try:
                scores.append(_parse_row(header, cells, line))
            except InputError as error:
                errors.append(f"line {line}: {error}")
        _raise_errors(errors)
        if len(scores) > 1 and "%" not in text and 0 < max(score.value for score in scores) <= 1:
            raise InputError("every value is at most 1; write percentages, such as 22.7 for 0.227")
        return scores


def match_published_scores(
    scores: list[PublishedScore], row_names: Collection[str], column_names: Collection[str]
) -> list[PublishedScore]:
    """Return the scores, with the study's spelling of the rows and columns that it has.

    A file may cover more tasks than the study. Raise `InputError` for a misspelled column or conflicting values.
    """
    rows = _match_names([score.row for score in scores], row_names)
    columns = _match_names([score.column for score in scores], column_names)
    by_cell: dict[tuple[str, str, str], PublishedScore] = {}
    errors = []
    for score in scores:
        cell = rows[score.row], columns[score.column], score.metric
        first_score = by_cell.setdefault(cell, replace(score, row=cell[0], column=cell[1]))
        if first_score.value != score.value:
            errors.append(
                f"line {score.line}: {', '.join(cell)} is {score.value:g}, but {first_score.value:g} "
                f"on line {first_score.line}; keep one"
            )
    filled_cells = {(score.row, score.column) for score in by_cell.values()}
    for column, score in {score.column: score for score in reversed(by_cell.values())}.items():
        if column in column_names:
            continue
        for expected in column_names:
            # If a row has scores in both columns, they are different tasks and not a misspelling.
            has_both_columns = any(
                (row, expected) in filled_cells for row, other_column in filled_cells if other_column == column
            )
            if _is_misspelling(column, expected) and not has_both_columns:
                errors.append(f"line {score.line}: the study has no column {column}; did you mean {expected}?")
                break
    _raise_errors(errors)
    return list(by_cell.values())


def _split_rows(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header, and the rows below it with their line numbers. A title or `sep=;` above it is ignored."""
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"line {reader.line_num}: {error}") from error
        for index, (line, cells) in enumerate(rows):
            header = [_normalize_name(cell) for cell in cells]
            if set(HEADER) <= set(header):
                if repeated_names := [name for name in HEADER if header.count(name) > 1]:
                    raise InputError(f"line {line}: the header has {repeated_names[0]} twice; keep one")
                return header, [row for row in rows[index + 1 :] if any(row[1]) and row[1] != cells]
    raise InputError(f"the first line should name the columns {', '.join(HEADER)}")


def _parse_row(header: list[str], cells: list[str], line: int) -> PublishedScore:
    cells_by_name = dict(zip(header, cells, strict=False))
    row, column, metric, text = (cells_by_name.get(name, "") for name in HEADER)
    next_index = header.index("value") + 1
    extra_cells = [cell for cell in cells[len(header) :] if cell]
    is_header_padded = header[next_index : next_index + 1] == [""]  # a spreadsheet pads it with empty cells
    if not extra_cells and is_header_padded:
        extra_cells = [cell for cell in cells[next_index : next_index + 1] if cell.removesuffix("%").isdecimal()]
    if extra_cells:
        raise InputError(
            f"the row has more fields than the header ({extra_cells[0]!r} is one too many); "
            'write a decimal as 22.7 or "22,7", and quote a name that has a comma'
        )
    if not row or not column:
        raise InputError(f"the field `{'column' if row else 'row'}` is empty")
    if is_undecodable(row + column):
        raise InputError(f"{row}, {column} is not UTF-8 text; {ENCODING_ADVICE}")
    metrics = {_normalize_name(spelling): name for name, label in METRICS.items() for spelling in (name, label)}
    if _normalize_name(metric) not in metrics:
        raise InputError(f"{metric or 'an empty field'} is not a metric{format_suggestion(metric, METRICS)}")
    try:
        value = float(text.removesuffix("%").replace(",", "."))  # a percentage has no thousands separator
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise InputError(f"the value is {text!r}, but it should be a percentage")
    return PublishedScore(row, column, metrics[_normalize_name(metric)], value, line)


def _match_names(names: Iterable[str], expected_names: Collection[str]) -> dict[str, str]:
    """Map each name to the only expected name with the same normalized form.

    A name with no such match maps to its first spelling in `names`, and an ambiguous name maps to itself.
    """
    by_key: dict[str, list[str]] = {}
    for name in expected_names:
        by_key.setdefault(_normalize_name(name), []).append(name)
    matches = {}
    for name in names:
        similar_names = by_key.setdefault(_normalize_name(name), [name])
        matches[name] = similar_names[0] if len(similar_names) == 1 else name
    return matches


def _is_misspelling(name: str, expected: str) -> bool:
    """Names that differ in a number, a domain or a class setting denote different tasks, and are not misspellings."""
    parts, expected_parts = (re.split("[→,=]", _normalize_name(text)) for text in (name, expected))
    if len(parts) != len(expected_parts) or re.findall(r"\d+", name) != re.findall(r"\d+", expected):
        return False
    split_types = {_normalize_name(split_type) for split_type in get_args(SplitType)}
    return all(
        part == expected_part
        or (
            part not in split_types
            and difflib.SequenceMatcher(None, part, expected_part).ratio() >= MISSPELLING_SIMILARITY
        )
        for part, expected_part in zip(parts, expected_parts, strict=True)
    )


def _normalize_name(name: str) -> str:
    """Remove case, whitespace, underscores and hyphens. Minus signs and decimal points are preserved."""
    return re.sub(r"[\s_]|-(?!\d)", "", re.sub(r"-+>", "→", name.casefold()))


def _raise_errors(errors: list[str]) -> None:
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        raise InputError("\n  ".join([f"{len(errors):,} lines are invalid:", *errors[:MAX_LISTED_ERRORS]]))
