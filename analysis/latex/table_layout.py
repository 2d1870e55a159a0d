"""Fits a table to a width: short task names, wrapped text, row groups, transposition, and blocks of columns.

All lengths are in TeX points, unless a name says otherwise.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from analysis.latex.text_metrics import BOLD_WIDTH_RATIO, measure_longest_word, measure_text, wrap_text
from analysis.tables import Table

MAX_SAMPLE_ROWS = 100  # on which the candidate layouts of a long table are compared
MAX_WORD_FRACTION = 0.4  # of the table's width; a wider word is broken
# The layout with the smallest height is used, after the height is multiplied by the penalties that apply.
GROUPING_PENALTY, TRANSPOSITION_PENALTY, SPLITTING_PENALTY = 1.1, 1.3, 1.15


@dataclass(frozen=True)
class TableFont:
    """A font size, and the spacing that is used with it."""

    size: float
    line_height: float
    em_width: float  # above `size`, because Computer Modern's small sizes are relatively wider
    column_gap: float
    penalty: float


FONTS = (TableFont(9, 11, 9.3, 8, 1), TableFont(8, 9.5, 8.55, 6, 1.25))


class Cell(NamedTuple):
    """An entry of a table's body."""

    text: str
    is_bold: bool = False


@dataclass(frozen=True)
class TableContent:
    """A table's texts, in one of the arrangements that `fit_table` compares."""

    header: list[str]
    rows: list[list[Cell]]
    label_column_count: int
    groups: list[str]  # by row: the heading under which it is listed, or ""
    penalty: float = 1
    is_transposed: bool = False


@dataclass(frozen=True)
class Row:
    """A row of a block, with each cell's text broken into lines."""

    cells: list[tuple[str, ...]]
    bold_columns: frozenset[int] = frozenset()
    group: tuple[str, ...] = ()  # the lines of the heading under which it is listed

    @property
    def line_count(self) -> int:
        return max(map(len, self.cells))


@dataclass(frozen=True)
class Block:
    """One `tabular`: the label columns, and as many of the other columns as fit."""

    header: Row
    rows: list[Row]
    label_column_count: int

    @property
    def line_count(self) -> float:
        """The height in lines. The rules count as one line, and the space above a group's heading as a half."""
        groups = [(), *(row.group for row in self.rows)]
        heading_line_count = sum(len(group) + 0.5 for previous, group in pairwise(groups) if group != previous)
        return 1 + self.header.line_count + sum(row.line_count for row in self.rows) + heading_line_count


@dataclass(frozen=True)
class TableLayout:
    """The result of `fit_table`. The blocks are typeset one below the other."""

    font: TableFont
    blocks: list[Block]
    has_short_names: bool
    is_transposed: bool = False


def fit_table(table: Table, max_width: float) -> TableLayout:
    """Return the unchanged table if it fits `max_width`, and otherwise the candidate layout of the lowest cost."""
    content = _read_content(table, has_short_names=False)
    blocks = _build_blocks(_sample_rows(content), FONTS[0], max_width)
    has_short_names = len(blocks) != 1 or blocks[0].line_count > 2 + len(blocks[0].rows)
    if has_short_names:
        content = _read_content(table, has_short_names=True)
    elif len(blocks := _build_blocks(content, FONTS[0], max_width)) == 1:
        return TableLayout(FONTS[0], blocks, has_short_names)
    candidates = [content, *(_group_rows(content, count) for count in range(1, content.label_column_count))]
    if content.label_column_count == 1 and len(content.rows) < len(content.header):
        candidates.append(_transpose_content(content))
    options = [(candidate, font) for font in FONTS for candidate in candidates]
    options.sort(key=lambda option: _compute_cost(option[0], option[1], max_width))
    # A row outside the sample can be too wide for an option. An option with one label column always fits.
    layouts = (
        TableLayout(font, _build_blocks(option, font, max_width), has_short_names, option.is_transposed)
        for option, font in options
    )
    return next(layout for layout in layouts if layout.blocks)


def _read_content(table: Table, *, has_short_names: bool) -> TableContent:
    names, frame = table.short_names if has_short_names else {}, table.display_text
    rows = [[Cell(names.get(text, text)) for text in row] for row in frame.to_numpy().tolist()]
    for row_index, column_index in table.bold_cells:
        rows[row_index][column_index] = rows[row_index][column_index]._replace(is_bold=True)
    header = [names.get(name, name) for name in frame.columns]
    return TableContent(header, rows, table.label_column_count, [""] * len(rows))


def _sample_rows(content: TableContent) -> TableContent:
    return replace(content, rows=content.rows[:MAX_SAMPLE_ROWS], groups=content.groups[:MAX_SAMPLE_ROWS])


def _group_rows(content: TableContent, column_count: int) -> TableContent:
    """Replace the first `column_count` columns with a heading above each sequence of rows that agree in them."""

    def format_label(name: str, text: str) -> str:
        is_name = any(map(str.isupper, text)) or (text[:1].isalpha() and text not in ("none", "null", "true", "false"))
        return text if is_name else f"{name} = {text}"

    keys = [tuple(row[:column_count]) for row in content.rows]
    headings = {key: ", ".join(map(format_label, content.header, (cell.text for cell in key))) for key in set(keys)}
    return TableContent(
        header=content.header[column_count:],
        rows=[row[column_count:] for row in content.rows],
        label_column_count=content.label_column_count - column_count,
        groups=[headings[key] for key in keys],
        penalty=GROUPING_PENALTY,
    )


def _transpose_content(content: TableContent) -> TableContent:
    header, *rows = map(list, zip(map(Cell, content.header), *content.rows, strict=True))
    headings = ["", *(cell.text for cell in header[1:])]
    return TableContent(headings, rows, 1, [""] * len(rows), TRANSPOSITION_PENALTY, is_transposed=True)


def _compute_cost(content: TableContent, font: TableFont, max_width: float) -> float:
    blocks = _build_blocks(_sample_rows(content), font, max_width)
    height = font.line_height * sum(block.line_count for block in blocks) if blocks else math.inf
    return height * font.penalty * content.penalty * (SPLITTING_PENALTY if len(blocks) > 1 else 1)


def _build_blocks(content: TableContent, font: TableFont, max_width: float) -> list[Block]:
    """Return the blocks that fit `max_width`, or [] if the label columns leave no space for another column."""
    max_em, gap_em = max_width / font.em_width, font.column_gap / font.em_width
    widths = [_measure_column(content, index, MAX_WORD_FRACTION * max_em) for index in range(len(content.header))]
    blocks = []
    for indices in _split_columns([width.minimum + gap_em for width in widths], content, max_em + gap_em):
        limits = _distribute_width([widths[index] for index in indices], max_em - gap_em * (len(indices) - 1))
        rows = [
            Row(
                [_wrap_cell(row[index], limit) for index, limit in zip(indices, limits, strict=True)],
                frozenset(position for position, index in enumerate(indices) if row[index].is_bold),
                wrap_text(group, max_em / BOLD_WIDTH_RATIO) if group else (),
            )
            for row, group in zip(content.rows, content.groups, strict=True)
        ]
        header = Row([wrap_text(content.header[index], limit) for index, limit in zip(indices, limits, strict=True)])
        blocks.append(Block(header, rows, content.label_column_count))
    return blocks


def _wrap_cell(cell: Cell, max_em: float) -> tuple[str, ...]:
    return wrap_text(cell.text, max_em / BOLD_WIDTH_RATIO if cell.is_bold else max_em)


class ColumnWidths(NamedTuple):
    """The widths of a column, in em, in ascending order."""

    minimum: float  # at which no word is broken
    body: float  # at which only the header wraps
    maximum: float  # at which nothing wraps


def _measure_column(content: TableContent, index: int, max_word_em: float) -> ColumnWidths:
    ratios = {row[index]: BOLD_WIDTH_RATIO if row[index].is_bold else 1 for row in content.rows}
    word_width = max((measure_longest_word(cell.text) * ratio for cell, ratio in ratios.items()), default=0)
    body_width = max((measure_text(cell.text) * ratio for cell, ratio in ratios.items()), default=0)
    if index < content.label_column_count:  # so that a long name does not become a column of single words
        word_width = max(word_width, body_width / 3)
    minimum = min(max(word_width, measure_longest_word(content.header[index])), max_word_em)
    return ColumnWidths(minimum, max(minimum, body_width), max(body_width, measure_text(content.header[index])))


def _split_columns(widths: list[float], content: TableContent, max_width: float) -> list[list[int]]:
    """Return the column indices of the fewest blocks that fit, with sizes that are as equal as possible."""
    label_indices = list(range(content.label_column_count))
    available_width = max_width - sum(widths[index] for index in label_indices)
    value_widths = widths[len(label_indices) :]
    if max(value_widths, default=0) > available_width:
        return []

    def fill_blocks(max_column_count: int) -> list[list[int]]:
        blocks: list[list[int]] = [[]]
        for index, width in enumerate(value_widths, len(label_indices)):
            if len(blocks[-1]) == max_column_count or sum(widths[i] for i in blocks[-1]) + width > available_width:
                blocks.append([])
            blocks[-1].append(index)
        return blocks

    blocks = fill_blocks(len(value_widths))
    balanced_blocks = fill_blocks(math.ceil(len(value_widths) / len(blocks)))
    return [label_indices + indices for indices in min(balanced_blocks, blocks, key=len)]


def _distribute_width(columns: list[ColumnWidths], total_width: float) -> list[float]:
    """Return each column's width. The space beyond the minimums goes to the bodies first, and then to the headers."""
    widths = [column.minimum for column in columns]
    for targets in ([column.body for column in columns], [column.maximum for column in columns]):
        deficits = [max(target - width, 0) for target, width in zip(targets, widths, strict=True)]
        for count, index in enumerate(sorted(range(len(columns)), key=deficits.__getitem__)):
            widths[index] += min(deficits[index], max(total_width - sum(widths), 0) / (len(columns) - count))
    return [width + 1e-6 for width in widths]  # so that a rounding error does not wrap the widest text
