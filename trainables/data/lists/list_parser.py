"""Parsing the text of a list file into a path and a label per line.

Rule: if `list_columns` finds a header, the file is a table, unless the header is just `path label`. Otherwise each line
is a path up to its last image extension, and then an optional label, separated by whitespace, `,`, `;` or `|`:

    cat/photo 1.jpg 0           path `cat/photo 1.jpg`, label `0`
    bag/2.png,back pack         path `bag/2.png`, label `back pack`
    cat/3.jpg 0 2               an error: a third column needs a header

Blank lines, comments (`# `), a title before the first image, and hidden files are skipped. Any other line that cannot
be parsed is an error, so that no image is dropped silently. Error messages call the file "it", because the caller
prefixes them with its path.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trainables.data.class_names import format_truncated_list, normalize_name
from trainables.data.image_directory import has_image_extension, is_ignored_name
from trainables.data.images.decoding import IMAGE_EXTENSIONS
from trainables.data.lists.list_columns import COLUMN_ADVICE, Header, find_header, read_records
from trainables.errors import InputError
from trainables.storage.text_files import ENCODING_ADVICE, decode_text, is_undecodable

# A path may contain spaces and commas, so its end is identified by its extension.
PATH_LABEL_LINE = re.compile(
    rf"""["']?(?P<path>.+(?:{"|".join(map(re.escape, IMAGE_EXTENSIONS))}))["']?"""
    r"""(?:(?P<separator>[\s,;|]+["']?)(?P<label>[^\t,;|"]*?|\d+,00?)["']?)?[\s,;|]*""",
    re.IGNORECASE,
)
NUMBER = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d+)?")
# A line with an integer label, a path or a file name is never a title.
DATA_LINE = re.compile(r"\S+[\s,;]+-?\d+|[^\s,;]*[/\\].*|.*\w\.[a-zA-Z]\w{1,3}\b.*")
MAX_LINE_LENGTH = 5000
MAX_TITLE_LINES = 10
IGNORED_DIRECTORY = re.compile(r"(^|/)(\.ipynb_checkpoints|__MACOSX)/")


class Line(NamedTuple):
    """One image of a list file."""

    number: int  # the line number, from 1
    path: str  # normalized, with forward slashes
    label: str  # as written; empty if there is none

    @property
    def directory(self) -> str:
        return self.path.rpartition("/")[0]

    @property
    def directory_name(self) -> str:
        return self.directory.rpartition("/")[2]


def read_list_lines(path: Path, *, labeled: bool = False) -> list[Line]:
    """Parse the list file `path`. If `labeled` is False, only the paths are validated, and every label is empty."""
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error
    if "\0" in text:
        raise InputError(f"it is not a text file with a line of `path label` for each image; {ENCODING_ADVICE}")
    rows = text.split("\n")
    header = find_header(rows)
    if header and not header.is_path_label_format:
        lines = _parse_table(rows, header, labeled)
    else:
        lines = _parse_path_label_lines(rows, header.line_number if header else 0, labeled)
    lines = [line for line in lines if not _is_ignored_path(line.path)]
    if not lines:
        raise InputError("it lists no images")
    undecodable_numbers = [line.number for line in lines if is_undecodable(line.path + line.label)]
    _reject_lines(rows, undecodable_numbers, "is in a legacy encoding", ENCODING_ADVICE.replace("save", "Save"))
    return lines


def _is_ignored_path(path: str) -> bool:
    return is_ignored_name(path.rpartition("/")[2]) or bool(IGNORED_DIRECTORY.search(path))


def _build_line(number: int, path: str, label: str) -> Line:
    return Line(number, posixpath.normpath(path.replace("\\", "/")), label)


def _parse_table(rows: Sequence[str], header: Header, labeled: bool) -> list[Line]:
    path_column = header.select_path_column()
    label_column = header.select_label_column(path_column) if labeled else None
    column_count = len(header.names)
    lines, invalid_numbers = [], []
    (_, header_cells), *records = read_records(rows, header.delimiter, header.line_number - 1)
    for number, cells in records:
        if cells == header_cells:  # the header is repeated in concatenated tables
            continue
        cells += [""] * column_count
        path = cells[path_column]
        label = "" if label_column is None else cells[label_column]
        is_path = has_image_extension(path) if path_column in header.image_columns else bool(path)
        if not is_path or any(cells[column_count:]) or _contains_rows(cells, header.delimiter):
            invalid_numbers.append(number)
        else:
            lines.append(_build_line(number, path, label.replace("\n", " ")))
    _reject_lines(
        rows,
        invalid_numbers,
        f"should have an image's path in the column {header.names[path_column]}, and at most {column_count} cells",
        "Check the delimiters and quotation marks, and remove rows that are not images",
    )
    return lines


def _contains_rows(cells: list[str], delimiter: str) -> bool:
    """Return whether an unclosed quotation mark has made the following rows part of a cell."""
    continuations = (row for cell in cells if "\n" in cell for row in cell.split("\n")[1:])
    return any(delimiter in row and any(map(has_image_extension, row.split(delimiter))) for row in continuations)


def _parse_path_label_lines(rows: Sequence[str], start: int, labeled: bool) -> list[Line]:
    lines: list[Line] = []
    multiword_lines, invalid_numbers, title_numbers = [], [], []
    for number, row in _enumerate_content(rows, start):
        if len(row) <= MAX_LINE_LENGTH and (match := PATH_LABEL_LINE.fullmatch(row)):
            label = (match["label"] or "") if labeled else ""
            lines.append(_build_line(number, match["path"], label))
            tokens = label.split()
            # After a quote or a delimiter other than a space, several tokens are one name, unless all are numbers.
            if len(tokens) > 1 and (match["separator"].strip(" ") == "" or all(map(NUMBER.fullmatch, tokens))):
                multiword_lines.append(lines[-1])
        elif lines or number > MAX_TITLE_LINES or DATA_LINE.fullmatch(row[:MAX_LINE_LENGTH]):
            invalid_numbers.append(number)
        else:
            title_numbers.append(number)
    _reject_lines(
        rows,
        invalid_numbers if lines else sorted(title_numbers + invalid_numbers),
        "should be an image's path and then its label",
        f"Images end in {format_truncated_list(IMAGE_EXTENSIONS, 20)}. A table with other columns needs a header. "
        f"{COLUMN_ADVICE}",
    )
    _reject_lines(
        rows,
        [line.number for line in _find_extra_columns(multiword_lines, lines)],
        "has another column after its label",
        "Remove that column, or add a header such as `path label site`. If it is one class name, put it in quotes",
    )
    return lines


def _enumerate_content(rows: Sequence[str], start: int) -> Iterator[tuple[int, str]]:
    """Yield the line number and text of each row of `rows[start:]` that is neither blank nor a comment."""
    for number, row in enumerate(rows[start:], start + 1):
        if row.strip(',; \t\xa0"\x1a') and not row.startswith("# "):
            yield number, row.strip().removeprefix("\ufeff")


def _find_extra_columns(multiword_lines: list[Line], lines: list[Line]) -> list[Line]:
    """Return the lines whose label is two columns (`0 2`, `cat site2`), as opposed to one name (`back pack`)."""
    candidates = [line for line in multiword_lines if normalize_name(line.label) != normalize_name(line.directory_name)]
    is_every_line = len(candidates) == len(lines)
    if is_every_line and _has_independent_suffixes(line.label for line in candidates):
        return candidates
    labels = {line.label for line in lines}

    def has_extra_column(line: Line) -> bool:
        tokens = line.label.split()
        if NUMBER.fullmatch(tokens[0]):
            return is_every_line or tokens[0] in labels or bool(NUMBER.fullmatch(tokens[1]))
        return is_every_line and normalize_name(" ".join(tokens[:-1])) == normalize_name(line.directory_name)

    return list(filter(has_extra_column, candidates))


def _has_independent_suffixes(labels: Iterable[str]) -> bool:
    """Return whether the text after the first token varies independently of that token, as a second column would.

    It does if two suffixes follow the same first tokens (`cat a`, `dog a`, `cat b`, `dog b`), or if an integer follows
    several first tokens (`cat 2`, `dog 2`).
    """
    suffix_to_prefixes = defaultdict(set)
    for label in labels:
        prefix, suffix = label.split(maxsplit=1)
        suffix_to_prefixes[suffix].add(prefix)
    recurring = {suffix: frozenset(prefixes) for suffix, prefixes in suffix_to_prefixes.items() if len(prefixes) > 1}
    return len(set(recurring.values())) < len(recurring) or any(map(str.isdecimal, recurring))


def _reject_lines(rows: Sequence[str], line_numbers: list[int], problem: str, advice: str) -> None:
    """Raise an `InputError` that quotes the first of `line_numbers`, unless there are none."""
    if not line_numbers:
        return
    if len(line_numbers) > 1:
        problem += f" ({len(line_numbers):,} such lines: {format_truncated_list(line_numbers)})"
    raise InputError(f"line {line_numbers[0]} is {rows[line_numbers[0] - 1][:120]!r}, but it {problem}. {advice}")
