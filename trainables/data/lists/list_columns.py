"""Finding the header, the delimiter, and the path and label columns of a list file that is a table.

Rule: each delimiter is tried on the rows above the first image, and the header is the plausible row with the most
recognized column names. The path column is the one that contains image file names, or else the one with a name such as
`path`, `image_id` or `id`. The label column is the one with a name such as `label`, `class` or `y`, or else the only
other column, unless its name suggests metadata. It is an error if either column is ambiguous.

    header                  first row           path column     label column
    id,filename,y,split     7,cat/1.jpg,0,2     filename        y
    id;breed                0a1b;beagle         id              breed
    file,species,genus      cat/1.jpg,0,4       file            an error
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise

from trainables.data.class_names import normalize_name
from trainables.data.image_directory import has_image_extension
from trainables.errors import InputError

DELIMITERS = "\t;,| "
MAX_HEADER_ROW = 30
# Column names are compared after `normalize_name`.
PATH_COLUMN = re.compile(r"(image|img|file)?(file)?(path|name|file)?|(image|img|file)id")
ID_COLUMN = re.compile(r"id(code)?")  # the path column, with file stems, if there is no other candidate
LABEL_COLUMN = re.compile(r"(label|class|category|target)(name|id|index|idx)?")
METADATA_COLUMN = re.compile(
    r".*(id|index|date|time|source|url)|idx|unnamed.*|no\.?|split|fold|set|subset|domain|site|camera|width|height"
    r"|size|weight|score|(note|comment|remark)s?"
)
ROW_NAME = re.compile(r'"\d+"')
COLUMN_ADVICE = (
    "Name the column of images `path` and the column of classes `label`, and give no other column a similar name"
)

Record = tuple[int, list[str]]  # the line number at which a row starts, and its cells


@dataclass(frozen=True)
class Header:
    """The header row of a table, which selects the path and label columns."""

    line_number: int
    delimiter: str
    names: list[str]
    image_columns: list[int]  # the columns in which the first row has an image's file name

    def find_columns(self, pattern: re.Pattern[str]) -> list[int]:
        return [index for index, name in enumerate(self.names) if name and pattern.fullmatch(normalize_name(name))]

    @property
    def recognized_count(self) -> int:
        return len(self.find_columns(PATH_COLUMN) + self.find_columns(LABEL_COLUMN))

    @property
    def is_path_label_format(self) -> bool:
        """Whether the rows are `path label`, in which a path may contain unquoted spaces."""
        is_label_first = self.find_columns(LABEL_COLUMN) == [0]
        return self.delimiter == " " and len(self.names) <= 2 and bool(self.image_columns) and not is_label_first

    def select_path_column(self) -> int:
        named_columns = self.find_columns(PATH_COLUMN)
        candidates = (
            self._drop_suffixed([index for index in self.image_columns if index in named_columns], "id")
            or self.image_columns
            or named_columns
            or self.find_columns(ID_COLUMN)
        )
        if len(candidates) != 1:
            raise self._build_error("the images")
        return candidates[0]

    def select_label_column(self, path_column: int) -> int | None:
        """Return the index of the label column, or None if `path_column` is the only named column."""
        other_columns = [index for index, name in enumerate(self.names) if name and index != path_column]
        name_to_column = {normalize_name(self.names[index]): index for index in other_columns}
        candidates = self._drop_suffixed(
            [index for index in self.find_columns(LABEL_COLUMN) if index in other_columns], "idx"
        )
        if not candidates and "y" in name_to_column and "x" not in name_to_column:  # with x, y is a coordinate
            candidates = [name_to_column["y"]]
        if not candidates and len(other_columns) == 1 and other_columns[0] not in self.find_columns(METADATA_COLUMN):
            candidates = other_columns
        if other_columns and len(candidates) != 1:
            raise self._build_error("the classes", ". If the images have no labels, set `unlabeled_target: true`")
        return candidates[0] if candidates else None

    def _drop_suffixed(self, columns: list[int], suffix: str) -> list[int]:
        """Prefer `path` to `image_id`, and `label` to `label_idx`."""
        return [index for index in columns if not normalize_name(self.names[index]).endswith(suffix)] or columns

    def _build_error(self, content: str, advice: str = "") -> InputError:
        columns = ", ".join(filter(None, self.names))
        return InputError(
            f"line {self.line_number} has the columns {columns}, and it is ambiguous which of them contains {content}. "
            f"{COLUMN_ADVICE}{advice}"
        )


def read_records(rows: Sequence[str], delimiter: str, start: int = 0) -> Iterator[Record]:
    """Yield the non-empty records of `rows[start:]`. A quoted cell may span several lines."""
    reader = csv.reader((f"{row.strip(' ')}\n" for row in rows[start:]), delimiter=delimiter, skipinitialspace=True)
    line_number = start + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]) and not cells[0].startswith("# "):
                yield line_number, cells
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line_number} is not valid CSV ({error}); check its quotation marks") from error


def find_header(rows: Sequence[str]) -> Header | None:
    """Return the header row, or None if there is none. It may be below a title or Excel's `sep=` line."""
    headers: list[Header] = []
    for delimiter in DELIMITERS:
        with suppress(InputError):  # the text is not CSV with this delimiter
            headers += _list_header_candidates(rows, delimiter)
    return max(headers, key=lambda header: (header.recognized_count, header.line_number), default=None)


def _list_header_candidates(rows: Sequence[str], delimiter: str) -> Iterator[Header]:
    for (line_number, names), (row_number, cells) in pairwise(islice(read_records(rows, delimiter), MAX_HEADER_ROW)):
        # R's write.table has no header cell for its row names.
        row_name_header = [""] if len(cells) == len(names) + 1 and ROW_NAME.match(rows[row_number - 1]) else []
        image_columns = [index for index, cell in enumerate(cells) if has_image_extension(cell)]
        header = Header(line_number, delimiter, [name.lstrip("#") for name in row_name_header + names], image_columns)
        if any(map(has_image_extension, names)):
            return
        if _is_plausible(header, cells):
            yield header


def _is_plausible(header: Header, first_row: list[str]) -> bool:
    """Return whether a row is a header, as opposed to a title or data. `first_row` is the row below it."""
    names = list(filter(None, header.names))
    if header.recognized_count == len(names):
        return True
    if header.delimiter == " ":  # a title may contain a word such as `image`
        return bool(header.find_columns(PATH_COLUMN) and header.image_columns) and len(first_row) == len(header.names)
    if len(names) < 2 or len(first_row) < 2:
        return False
    is_data = any("/" in name or "\\" in name or name.isdecimal() for name in names)
    return (
        header.recognized_count > 0
        or bool(header.find_columns(ID_COLUMN))
        or (bool(header.image_columns) and not is_data)
    )
