"""Measures and wraps text in the current style's font. All lengths are in inches."""

import re
from functools import lru_cache
from typing import Any

import matplotlib
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from analysis.figures.fonts import find_fallback_families

MAX_LINES = 4
LINE_SPACING = 1.25  # relative to the font size


def get_font_size(key: Any) -> float:
    """Return the rcParam `key` in points. `use_report_style` has resolved names such as `small`."""
    return float(matplotlib.rcParams[key])


def compute_line_height(size: float) -> float:
    return LINE_SPACING * size / 72


def measure_text(text: str, size: float | None = None, weight: Any = "normal") -> float:
    """Return the width of the longest line. `size` is in points, and defaults to that of tick labels."""
    families = tuple(matplotlib.rcParams["font.family"])
    em_width = max(sum(_measure_character(letter, families, weight) for letter in line) for line in text.split("\n"))
    return em_width * (size or get_font_size("ytick.labelsize")) / 72


@lru_cache(maxsize=10_000)
def _measure_character(character: str, families: tuple[str, ...], weight: Any) -> float:
    """Return its advance relative to the font size. A sum of advances ignores kerning, but needs no text layout."""
    fallbacks, _ = find_fallback_families(character, families)
    font = FontProperties(family=[*families, *fallbacks], weight=weight, size=1)
    widths = [text_to_path.get_text_width_height_descent(text, font, False)[0] for text in (f"|{character}|", "||")]
    return float(widths[0] - widths[1])


def wrap_text(
    text: str, width: float, size: float | None = None, weight: Any = "normal", max_lines: int = MAX_LINES
) -> str:
    """Wrap `text` to `width`. If it has more than `max_lines`, omit lines before the last, in which names differ.

    A `method; task` label breaks at the semicolon if both parts then fit. A clause such as `Batch size = 36` is
    broken only if it is wider than a line.
    """

    def can_fit(line: str) -> bool:
        return measure_text(line.rstrip(), size, weight) <= width

    if can_fit(text):
        return text
    if "; " in text and can_fit(two_lines := ";\n".join(text.rsplit("; ", 1))):
        return two_lines
    lines, clauses = [""], re.split(r"(?<=[,;]) +", text.strip())
    for word in (word for clause in clauses for word in ([clause] if can_fit(clause) else clause.split())):
        # A word that is wider than a line breaks after a separator, or else after any character.
        parts = [word] if can_fit(word) else re.findall(r"[^_/.:-]+[_/.:-]*|[_/.:-]+", word)
        for piece in (piece for part in parts for piece in ([part] if can_fit(part) else part)):
            if lines[-1] and not can_fit(lines[-1] + piece):
                lines.append("")
            lines[-1] += piece
        lines[-1] += " "
    lines = [line.rstrip() for line in lines]
    if len(lines) > max_lines:
        lines = [*lines[: max_lines - 2], truncate_text(f"{lines[max_lines - 2]}…", width, size, weight), lines[-1]]
    return "\n".join(lines)


def truncate_text(text: str, width: float, size: float | None = None, weight: Any = "normal") -> str:
    """Replace the end of `text` with an ellipsis if it is wider than `width`."""
    while len(text) > 2 and measure_text(text, size, weight) > width:
        text = f"{text[:-2]}…"
    return text
