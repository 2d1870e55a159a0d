"""Upper bounds on the width of typeset text, in em, that hold for both Computer Modern and Times."""

import re
import unicodedata
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
from matplotlib.ft2font import FT2Font

from analysis.latex.escaping import normalize_text

FONT_FILE_NAMES = ("cmr10.ttf", "STIXGeneral.ttf")  # matplotlib includes both; STIX has the widths of Times
BOLD_WIDTH_RATIO = 1.15  # of Computer Modern's digits
# These are typeset in other fonts than the text, so the font files do not have their widths.
SYMBOL_WIDTHS = dict.fromkeys("±−×<>≤≥≈#%&@$", 0.93) | dict.fromkeys("±−", 0.78) | dict.fromkeys('\\{}|_"~^', 0.6)
DEFAULT_CHARACTER_WIDTH = 1.0  # of arrows, ligatures and CJK characters
MAX_KERN_WIDTH = 0.012  # per letter, on average: Computer Modern widens some pairs, such as `po`
# A line can break after a space, a hyphen, an underscore or a slash, but not in `1 ± 2`, `1 to 2`, `1 of 2` or `τ = 1`.
WORD_PATTERN = re.compile(
    r"(?:[+−]?[\d.]+ (?:±|to|of) [+−]?[\d.]+|[^ ]+ = [^ ]+|[^ ]+?(?:(?<=[^\W\d][-_/])(?=\w\w)|(?= )|$)) ?"
)


@lru_cache(maxsize=1 << 14)
def measure_text(text: str) -> float:
    return sum(map(_measure_character, normalize_text(text)))


@lru_cache(maxsize=1 << 14)
def measure_longest_word(text: str) -> float:
    return max(map(measure_text, WORD_PATTERN.findall(normalize_text(text))), default=0)


@lru_cache(maxsize=1 << 14)
def wrap_text(text: str, max_width: float) -> tuple[str, ...]:
    """Return the lines of `text`. A word that is wider than `max_width` is broken between two characters."""
    if measure_text(text) <= max_width:
        return (text,)
    lines = [""]
    for word in WORD_PATTERN.findall(normalize_text(text)):
        for part in [word] if measure_text(word) <= max_width else word:
            if lines[-1] and measure_text(lines[-1] + part) > max_width:
                lines.append("")
            lines[-1] += part
    return tuple(line.strip() for line in lines)


@cache
def _measure_character(character: str) -> float:
    if character in SYMBOL_WIDTHS:
        return SYMBOL_WIDTHS[character]
    base_character = unicodedata.normalize("NFD", character)[0]
    if not (base_character.isascii() and base_character.isprintable()):
        return DEFAULT_CHARACTER_WIDTH
    width = max(font.load_char(ord(base_character)).linearHoriAdvance for font in _load_fonts()) / 65536 / 1000
    return width + (MAX_KERN_WIDTH if character.isalpha() else 0)


@cache
def _load_fonts() -> list[FT2Font]:
    """Return the fonts at a size of 1,000 pixels per em."""
    directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [FT2Font(str(directory / name)) for name in FONT_FILE_NAMES]
    for font in fonts:
        font.set_size(1000, 72)
    return fonts
