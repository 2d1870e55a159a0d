"""The fonts of figures: installed fonts for the characters that a figure's font does not have, and their embedding."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

from matplotlib.font_manager import FontProperties, findfont, findSystemFonts, fontManager, get_font
from matplotlib.ft2font import FT2Font

DEFAULT_FAMILY = "DejaVu Sans"  # it is bundled with matplotlib
# These map code points to other symbols, or to placeholder boxes.
EXCLUDED_FAMILY_PREFIXES = ("cm", "STIXNonUnicode", "STIXSize", "Last Resort", "LastResort", ".LastResort")
MAX_LISTED_CHARACTERS = 20
LAYOUT_TABLES = ["GDEF", "GPOS", "GSUB", "MATH"]  # of an OpenType font


def find_installed_family(family: str) -> str | None:
    """Return the name of the font that `family` selects. It can be a generic family, such as `serif`."""
    for is_scanned in (False, True):
        if is_scanned:
            _register_system_fonts()
        with suppress(ValueError):
            return get_font(findfont(FontProperties(family=[family]), fallback_to_default=False)).family_name
    return None


def find_fallback_families(text: str, families: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the families to append to `families` for `text`, and the characters that no installed font has."""
    fallbacks: list[str] = []
    missing_characters = []
    for character in sorted(set(text)):
        if character.isascii() or not character.isprintable():
            continue
        if not any(ord(character) in _read_code_points(family) for family in (*families, *fallbacks)):
            if family := _find_family_with_glyph(character):
                fallbacks.append(family)
            else:
                missing_characters.append(character)
    return fallbacks, missing_characters


def describe_missing_glyphs(figures: Iterable[object]) -> list[str]:
    """Return a warning for the characters that no installed font has, and one for a missing font of the style.

    `figures` has `StyledFigure` or `RenderedChart` objects. Any other figure has no warning.
    """
    characters: set[str] = set()
    families: set[str] = set()
    for figure in figures:
        characters.update(getattr(figure, "missing_characters", ()))
        families.update(getattr(figure, "missing_families", ()))
    messages = []
    if characters:
        listed = " ".join(sorted(characters)[:MAX_LISTED_CHARACTERS])
        if len(characters) > MAX_LISTED_CHARACTERS:
            listed += f" and {len(characters) - MAX_LISTED_CHARACTERS} more"
        messages.append(
            f"No installed font has glyphs for {listed}, so the figures show boxes for them. Install a TrueType font "
            "for that script (such as the package fonts-noto-core, or fonts-wqy-microhei for Chinese, Japanese and "
            "Korean) and repeat `study report`, or set other names in report.labels."
        )
    if families:
        messages.append(
            f"report.style has the font {', '.join(sorted(families))}, which is not installed, so the figures use "
            f"{DEFAULT_FAMILY}. Install it and repeat `study report`, or change font.family in the style."
        )
    return messages


@contextmanager
def omit_layout_tables() -> Iterator[None]:
    """Embed fonts without LAYOUT_TABLES, which take 0.1 s to subset. A PDF has glyph positions, so it never reads them.

    matplotlib has no option for this. If fontTools renames its private default, the tables are only embedded again.
    """
    from fontTools.subset import Options

    dropped_tables = getattr(Options, "_drop_tables_default", [])
    dropped_tables.extend(LAYOUT_TABLES)
    try:
        yield
    finally:
        del dropped_tables[-len(LAYOUT_TABLES) :]


@cache
def _register_system_fonts() -> None:
    """Add the fonts that were installed after matplotlib wrote its font cache, which it does not refresh."""
    for path in sorted(set(findSystemFonts()) - {font.fname for font in fontManager.ttflist}):
        with suppress(OSError, RuntimeError, ValueError):  # a damaged file, or a bitmap font
            fontManager.addfont(path)


@cache
def _read_code_points(family: str) -> frozenset[int]:
    return frozenset(get_font(findfont(FontProperties(family=[family]))).get_charmap())


@cache
def _list_regular_fonts() -> list[tuple[str, frozenset[int]]]:
    """Return each family with its code points: first those with TrueType outlines, and of those the sans-serif ones."""
    _register_system_fonts()
    paths = {
        font.name: font.fname
        for font in fontManager.ttflist
        if font.style == "normal" and font.weight == 400 and not font.name.startswith(EXCLUDED_FAMILY_PREFIXES)
    }
    fonts = []
    for family in sorted(paths, key=lambda name: (_has_postscript_outlines(paths[name]), "Sans" not in name, name)):
        with suppress(OSError, RuntimeError):  # it was removed after matplotlib wrote its font cache
            fonts.append((family, frozenset(FT2Font(paths[family]).get_charmap())))
    return fonts


def _has_postscript_outlines(path: str) -> bool:
    return path.lower().endswith(".otf") or "CJK" in path  # Noto's CJK collections have them too


def _find_family_with_glyph(character: str) -> str | None:
    return next((family for family, code_points in _list_regular_fonts() if ord(character) in code_points), None)
