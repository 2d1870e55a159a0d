"""The matplotlib settings of all figures. matplotlib's global settings are never changed."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from analysis.figures.fonts import DEFAULT_FAMILY, find_installed_family
from analysis.metadata import ReportOptions

GRAY = "#555555"
MIN_FONT_SIZE, MAX_FONT_SIZE = 7.3, 12  # the minimum is 7 pt after scaling by `latex.page.MAX_WIDTH_FRACTION`
FONT_SIZE_KEYS = (
    *("font.size", "axes.titlesize", "axes.labelsize"),
    *("xtick.labelsize", "ytick.labelsize", "legend.fontsize"),
)

# `report.style` overrides these.
DEFAULT_RC_PARAMS: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": "medium",
    "axes.titlepad": 4,
    "axes.labelpad": 2.5,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.5,
    "legend.fontsize": "small",
    "legend.frameon": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.8,
    "lines.markeredgewidth": 0.7,
    "savefig.dpi": 200,
    **{
        f"{axis}tick.{key}": value
        for axis in "xy"
        for key, value in {"labelsize": "small", "major.size": 2.5, "major.width": 0.6, "major.pad": 2}.items()
    },
}
# These override `report.style`, because the width, the fonts and the layout depend on them.
REQUIRED_RC_PARAMS: dict[Any, Any] = {
    "figure.dpi": 200,
    "savefig.bbox": "standard",
    "pdf.fonttype": 42,  # TrueType, which publishers require
    "ps.fonttype": 42,
    "pdf.use14corefonts": False,
    "text.usetex": False,
    "text.parse_math": True,  # for the ticks that are created after a user's edit; see `use_report_style`
    "text.hinting": "no_hinting",  # so that a text has the same width in the PNG and the PDF
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-6, 9),
    "axes.autolimit_mode": "data",
    "axes.titley": 1.0,  # the automatic position measures both axes at every draw
}


@cache
def _resolve_rc_params(style_items: tuple[tuple[str, str], ...]) -> tuple[dict[Any, Any], list[str]]:
    """Return the complete rcParams of a style, and its font families that are not installed."""
    style: dict[Any, Any] = dict(style_items)
    with matplotlib.style.context(["default", DEFAULT_RC_PARAMS, style, REQUIRED_RC_PARAMS]):
        current: Any = matplotlib.rcParams
        rc_params = {key: current[key] for key in (*DEFAULT_RC_PARAMS, *style, *REQUIRED_RC_PARAMS)}
        for key in FONT_SIZE_KEYS:
            size = FontProperties(size=current[key]).get_size_in_points()
            rc_params[key] = min(max(size, MIN_FONT_SIZE), MAX_FONT_SIZE)
        families = {family: find_installed_family(family) for family in current["font.family"]}
    rc_params["legend.title_fontsize"] = rc_params["legend.fontsize"]
    rc_params["font.family"] = list(dict.fromkeys([*filter(None, families.values()), DEFAULT_FAMILY]))
    return rc_params, [] if any(families.values()) else list(families)


@contextmanager
def _use_style(style: Mapping[str, str]) -> Iterator[None]:
    rc_params, _ = _resolve_rc_params(tuple(style.items()))
    with matplotlib.style.context(["default", rc_params]), warnings.catch_warnings():
        # `fonts.describe_missing_glyphs` reports them once, instead of at every draw.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


@contextmanager
def use_report_style(options: ReportOptions) -> Iterator[None]:
    """Apply the report's rcParams over matplotlib's defaults. Every figure is created inside this context.

    A `$` in a text that is created here does not start a formula, because it can be part of a user's name.
    """
    with _use_style(options.style), matplotlib.rc_context({"text.parse_math": False}):
        yield


class StyledFigure(Figure):
    """A figure that applies the report's style whenever it is drawn or saved, and that a notebook can display."""

    def __init__(self, style: Mapping[str, str], max_height: float, **options: Any) -> None:
        super().__init__(**options)
        self.max_height = max_height  # in inches, including the legend
        self._style, self._is_style_active = dict(style), False
        self.missing_families = _resolve_rc_params(tuple(style.items()))[1]
        self.missing_characters: list[str] = []  # no installed font has a glyph for them

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with self._activate_style():
            super().savefig(*arguments, **options)

    def draw(self, renderer: RendererBase) -> None:
        with self._activate_style():
            super().draw(renderer)

    @contextmanager
    def _activate_style(self) -> Iterator[None]:
        """`savefig` calls `draw`, which then does not validate every rcParam again."""
        was_active, self._is_style_active = self._is_style_active, True
        try:
            with nullcontext() if was_active else _use_style(self._style):
                yield
        finally:
            self._is_style_active = was_active

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=130)
        return buffer.getvalue()
