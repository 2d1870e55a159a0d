"""The `table` and `figure` environments that a paper includes with `\\input`."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from analysis.latex.escaping import escape_latex, find_unsupported_characters
from analysis.latex.page import MAX_WIDTH_FRACTION, POINTS_PER_INCH, TEXT_HEIGHT, estimate_caption_height
from analysis.latex.table_layout import Block, Row, TableLayout, fit_table
from analysis.tables import Table

MAX_COLUMN_INCHES = 4  # a wider float spans both columns
MAX_FLOAT_HEIGHT = TEXT_HEIGHT - 30  # of a table, whose height is an estimate
MAX_PENDING_FLOATS = 12  # of one table; LaTeX fails if more than 52 floats wait for a page
MAX_LISTED_CHARACTERS = 8


def format_latex_table(table: Table, width_inches: float, study_name: str) -> str:
    """Return the table's floats, which need the booktabs package. A table that is higher than a page has several."""
    table = _move_single_task_to_caption(table)
    layout = fit_table(table, width_inches * POINTS_PER_INCH * MAX_WIDTH_FRACTION)
    caption = table.caption
    if layout.has_short_names:
        caption += _describe_short_names(table.short_names) + table.short_name_caption
    if layout.is_transposed:
        caption = caption.replace("of each column", "of each row")
    caption_height = estimate_caption_height(caption, width_inches)
    font, environment, lines = layout.font, _get_environment("table", width_inches), []
    for index, blocks in enumerate(_paginate_blocks(layout, caption_height)):
        if index and index % MAX_PENDING_FLOATS == 0:
            lines.append(r"\clearpage")
        lines += [rf"\begin{{{environment}}}[tp]", r"\centering"]
        if index:
            lines.append(rf"\addtocounter{{table}}{{-1}}\caption[]{{{escape_latex(table.title)} (continued).}}")
        else:
            lines += [_format_caption(caption), _format_label("tab", study_name, table.name)]
        lines.append(
            rf"\fontsize{{{font.size:g}}}{{{font.line_height:g}}}\selectfont\frenchspacing"
            rf"\setlength{{\tabcolsep}}{{{font.column_gap / 2:g}pt}}\renewcommand{{\arraystretch}}{{1}}"
        )
        for block in blocks:
            lines += [r"\par\smallskip", *_format_block(block)]
        lines.append(rf"\end{{{environment}}}")
    return "\n".join(lines) + "\n"


def format_latex_figure(name: str, caption: str, width_inches: float, study_name: str) -> str:
    """Return a float, which needs the graphicx package, for the file `name`.pdf in the directory of the float."""
    environment, width = _get_environment("figure", width_inches), f"{width_inches:g}in"
    caption_height = estimate_caption_height(caption, width_inches)
    lines = [
        rf"\begin{{{environment}}}[tp]",
        r"\centering",
        rf"\edef\studyfigure{{\ifx\CurrentFilePath\empty\else\CurrentFilePath/\fi\detokenize{{{name}}}.pdf}}",
        rf"\includegraphics[width=\ifdim\linewidth<{width}\linewidth\else {width}\fi,"
        rf"height=\dimexpr\textheight-{caption_height}pt\relax,keepaspectratio]{{\studyfigure}}",
        _format_caption(caption),
        _format_label("fig", study_name, name),
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def describe_unsupported_characters(files: Mapping[str, str]) -> list[str]:
    """Return a caution if pdflatex cannot typeset the LaTeX `files`, which are given by name."""
    characters_by_file = {name: find_unsupported_characters(latex) for name, latex in files.items()}
    file_names = [name for name, characters in characters_by_file.items() if characters]
    if not file_names:
        return []
    characters = list(dict.fromkeys(character for name in file_names for character in characters_by_file[name]))
    examples = " ".join(characters[:MAX_LISTED_CHARACTERS]) + (" …" if characters[MAX_LISTED_CHARACTERS:] else "")
    return [
        f"pdflatex cannot typeset the characters {examples} in the LaTeX files, such as {file_names[0]}. Compile with "
        "XeLaTeX or LuaLaTeX and a font that has them, or give those names Latin labels in `report.labels`."
    ]


def _move_single_task_to_caption(table: Table) -> Table:
    """A study's only task needs no abbreviation, and no column that repeats its name in every row."""
    if len(table.short_names) != 1:
        return table
    (task,) = table.short_names
    if table.label_column_count == 1 or set(table.display_text.iloc[:, 0]) != {task}:
        return replace(table, short_names={})
    return replace(
        table,
        caption=f"{table.caption} The task is {task}.",
        text=table.text.iloc[:, 1:],
        label_column_count=table.label_column_count - 1,
        bold_cells=frozenset((row, column - 1) for row, column in table.bold_cells),
        short_names={},
    )


def _format_caption(caption: str) -> str:
    """A paper can replace the caption by defining `\\studycaption`."""
    return rf"\ifdefined\studycaption\caption{{\studycaption}}\else\caption{{{escape_latex(caption)}}}\fi"


def _get_environment(name: str, width_inches: float) -> str:
    return f"{name}*" if width_inches > MAX_COLUMN_INCHES else name


def _format_label(prefix: str, study_name: str, name: str) -> str:
    study_key = re.sub(r"[^\w.-]", "_", study_name, flags=re.ASCII)
    return rf"\label{{{prefix}:{study_key}:{name}}}"


def _describe_short_names(short_names: Mapping[str, str]) -> str:
    """Return a sentence with enough examples to define each domain's abbreviation, or "" if there is none."""
    examples, defined_parts = [], set[str]()
    for name, short_name in short_names.items():
        parts = set(short_name.partition(", ")[0].split("→"))
        if short_name != name and not parts <= defined_parts:
            examples.append(f"{short_name} is {name}")
            defined_parts |= parts
    return f" Task names are abbreviated: {'; '.join(examples)}." if examples else ""


def _paginate_blocks(layout: TableLayout, caption_height: float) -> list[list[Block]]:
    """Return the blocks of each float. A block is divided only if it does not fit a float of its own."""
    max_line_count = max(MAX_FLOAT_HEIGHT - caption_height, MAX_FLOAT_HEIGHT / 3) / layout.font.line_height
    floats: list[list[Block]] = [[]]
    for block in layout.blocks:
        for part in _divide_block(block, max_line_count):
            if floats[-1] and sum(other.line_count + 0.5 for other in floats[-1]) + part.line_count > max_line_count:
                floats.append([])
            floats[-1].append(part)
    return floats


def _divide_block(block: Block, max_line_count: float) -> Iterator[Block]:
    rows: list[Row] = []
    line_count = header_line_count = replace(block, rows=[]).line_count
    for row in block.rows:
        heading_line_count = len(row.group) + 0.5 if row.group else 0
        line_count += row.line_count + (0 if rows and row.group == rows[-1].group else heading_line_count)
        if rows and line_count > max_line_count:
            yield replace(block, rows=rows)
            rows, line_count = [], header_line_count + heading_line_count + row.line_count
        rows.append(row)
    yield replace(block, rows=rows)


def _format_block(block: Block) -> list[str]:
    alignments = ("l" * block.label_column_count).ljust(len(block.header.cells), "c")
    lines = [rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}", r"\toprule", _format_row(block.header, alignments, "b")]
    lines.append(r"\midrule")
    for index, row in enumerate(block.rows):
        if row.group and (index == 0 or row.group != block.rows[index - 1].group):
            if index:
                lines.append(r"\addlinespace")
            heading = _format_lines(row.group, "l", "t")
            lines.append(rf"\multicolumn{{{len(alignments)}}}{{@{{}}l@{{}}}}{{\textit{{{heading}}}}} \\")
        lines.append(_format_row(row, alignments, "t"))
    return [*lines, r"\bottomrule", r"\end{tabular}"]


def _format_row(row: Row, alignments: str, position: str) -> str:
    texts = [_format_lines(lines, alignment, position) for lines, alignment in zip(row.cells, alignments, strict=True)]
    for index in row.bold_columns:
        texts[index] = rf"\textbf{{{texts[index]}}}"
    return " & ".join(texts) + r" \\"


def _format_lines(lines: tuple[str, ...], alignment: str, position: str) -> str:
    """Return a cell's content. `position` is `t` or `b`: the line that is aligned with the rest of the row."""
    if len(lines) == 1:
        return escape_latex(lines[0])
    content = r"\\".join(map(escape_latex, lines))
    return rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}{content}\end{{tabular}}"
