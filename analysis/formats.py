"""Serialization of tables to CSV and Markdown. Names from a study file are escaped in each format."""

import math
import re
from functools import cache

import numpy as np
import pandas as pd

from analysis.tables import Table

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as CSV. Text that a spreadsheet would evaluate as a formula is prefixed with an apostrophe."""
    columns = [_format_column(column) for _, column in frame.items()]
    escaped_frame = pd.concat(columns, axis=1) if columns else frame
    header = [str(_escape_formula(name)) for name in frame.columns]
    return escaped_frame.to_csv(index=False, header=header, lineterminator="\n")


def format_markdown(table: Table) -> str:
    escape = cache(_escape_markdown)
    header = [escape(name) for name in table.display_text.columns]
    body = [[escape(text) for text in row] for row in table.display_text.to_numpy().tolist()]
    for row_index, column_index in table.bold_cells:
        body[row_index][column_index] = f"**{body[row_index][column_index]}**"
    alignments = [":--" if index < table.label_column_count else "--:" for index in range(len(header))]
    lines = [f"| {' | '.join(row)} |" for row in (header, alignments, *body)]
    return "\n".join([*lines, "", _escape_markdown(table.caption)]) + "\n"


def _format_column(column: pd.Series) -> pd.Series:
    if column.dtype == np.float64:
        # This gives the text that `to_csv` does, but formats each distinct value once. The bits distinguish -0.0.
        codes, bits = pd.factorize(column.to_numpy().view(np.int64))
        texts = np.array(["" if math.isnan(value) else repr(value) for value in bits.view(float).tolist()], object)
        return pd.Series(texts[codes], column.index, dtype=object)
    if column.dtype.kind != "O":
        return column
    values = column.tolist()
    if not any(value.startswith(FORMULA_PREFIXES) for value in values if isinstance(value, str)):
        return column
    return pd.Series([_escape_formula(value) for value in values], column.index, dtype=object)


def _escape_formula(value: object) -> object:
    if not isinstance(value, str) or not value.startswith(FORMULA_PREFIXES):
        return value
    is_signed_number = re.fullmatch(r"[-+][\d.]+", value)
    return value if is_signed_number else f"'{value}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>&$~\[\]])", r"\\\1", " ".join(text.split()))
