"""Conversion of text to LaTeX, and detection of the characters that pdflatex cannot typeset."""

import re
import unicodedata
from functools import lru_cache

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "→": r"$\rightarrow$",
    "−": "$-$",
    "×": r"$\times$",
    "←": r"$\leftarrow$",
    "↔": r"$\leftrightarrow$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≈": r"$\approx$",
    "∞": r"$\infty$",
    "ο": "o",
    "ς": r"$\varsigma$",
    '"': r'\texttt{"}',  # the default font encoding has a closing quotation mark at this code
    "`": r"\`{}",
}
# The Unicode names of the Greek letters that have a command in LaTeX's math mode.
GREEK_LETTER_PATTERN = re.compile(
    r"GREEK SMALL LETTER ((?!OMICRON)[A-Z]+)|GREEK CAPITAL LETTER (GAMMA|DELTA|THETA|LAMDA|XI|PI|SIGMA|PHI|PSI|OMEGA)"
)
# The non-ASCII characters that pdflatex typesets with no package, in its default font encoding.
NATIVE_CHARACTER_PATTERN = re.compile(r"(?![ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲųſ])[À-ſ¡£§©°²³µ·¹¿ȘșȚț–—‘’“”†‡•…]")


@lru_cache(maxsize=1 << 14)
def escape_latex(text: str) -> str:
    escaped_text = "".join(map(_escape_character, normalize_text(text)))
    return re.sub(r"([-'])(?=\1)", r"\1{}", escaped_text)  # prevents the ligatures of dashes and quotation marks


def normalize_text(text: str) -> str:
    """Collapse whitespace, and compose accents, because pdflatex rejects combining characters."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def find_unsupported_characters(latex: str) -> list[str]:
    """Return the distinct characters of escaped text that need XeLaTeX or LuaLaTeX."""
    characters = dict.fromkeys(re.findall(r"[^\x00-\x7f]", latex))
    return [character for character in characters if not NATIVE_CHARACTER_PATTERN.match(character)]


def _escape_character(character: str) -> str:
    if 0x391 <= ord(character) <= 0x3C9 and (match := GREEK_LETTER_PATTERN.fullmatch(unicodedata.name(character, ""))):
        command = match[1].lower() if match[1] else match[2].capitalize()
        return f"$\\{command.replace('amda', 'ambda')}$"  # Unicode spells it LAMDA
    return LATEX_ESCAPES.get(character, character)
