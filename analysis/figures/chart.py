"""`Chart`, a figure of the report with its caption and data, and the rendering of its files."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from analysis.figures.fonts import omit_layout_tables


@dataclass(frozen=True)
class RenderedChart:
    """A chart's files, and the attributes of its figure that `fonts.describe_missing_glyphs` reads."""

    files: dict[str, bytes]  # by extension
    missing_characters: list[str]
    missing_families: list[str]


@dataclass(frozen=True, eq=False)
class Chart:
    """One figure of the report. It is drawn when `figure` is first read."""

    name: str  # the stem of its files
    title: str
    caption: str
    data: pd.DataFrame  # written as CSV; it includes the rows that `limit_plotted_rows` omits from the figure
    draw: Callable[[], Figure]

    @cached_property
    def figure(self) -> Figure:
        return self.draw()

    def render_files(self) -> RenderedChart:
        characters, families = (getattr(self.figure, name, []) for name in ("missing_characters", "missing_families"))
        return RenderedChart(render_figure(self.figure), characters, families)


def build_paged_charts(
    name: str,
    title: str,
    caption: str,
    data: pd.DataFrame | None,
    pages: list[pd.DataFrame],
    draw: Callable[[pd.DataFrame], Figure],
) -> list[Chart]:
    """Return a chart for the rows of each page, named `name`, `name_2` and so on.

    A chart's data are its page's rows. The first chart has `data` instead, unless that is None.
    """
    return [
        Chart(
            name=name if number == 1 else f"{name}_{number}",
            title=title if len(pages) == 1 else f"{title}, page {number} of {len(pages)}",
            caption=caption,
            data=data if number == 1 and data is not None else page.drop(columns="_panel", errors="ignore"),
            draw=partial(draw, page),
        )
        for number, page in enumerate(pages, 1)
    ]


def sanitize_file_stem(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)[:60]


def limit_plotted_rows(data: pd.DataFrame, **max_counts: int) -> tuple[pd.DataFrame, str]:
    """Limit each column's distinct values: `panel=12` keeps the rows of the first 12 panels.

    The second value is a sentence to append to the caption, or "" if no row is omitted.
    """
    plotted_data = data
    for column, max_count in max_counts.items():
        plotted_data = plotted_data[plotted_data[column].isin(plotted_data[column].unique()[:max_count])]
    if len(plotted_data) == len(data):
        return plotted_data, ""
    return plotted_data, " Only the first panels and lines are plotted; the CSV file contains all the data."


def render_figure(figure: Figure) -> dict[str, bytes]:
    """Return the PNG and PDF files by extension. They contain no date, so equal results give identical files."""
    files, layout_engine = {}, figure.get_layout_engine()
    # `finish_figure` has computed the layout. With an engine, each `savefig` repeats it, which is an extra draw.
    with matplotlib.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)  # None selects the engine that those rcParams name
    for extension, metadata in (("png", None), ("pdf", {"CreationDate": None})):
        with omit_layout_tables():
            figure.savefig(buffer := io.BytesIO(), format=extension, metadata=metadata)
        files[extension] = buffer.getvalue()
    figure.set_layout_engine(layout_engine)
    return files
