"""The report as HTML: a self-contained page, and the fragment that a notebook displays."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader, StrictUndefined

if TYPE_CHECKING:
    from analysis.figures.chart import Chart
    from analysis.tables import Table

MAX_NOTEBOOK_ROWS = 40
MAX_TABLE_ROWS = 300  # on the page; a table's files contain all its rows


@dataclass(frozen=True)
class RunFailure:
    """A run that failed or diverged."""

    run_hash: str
    description: str  # its cell, phase and seed
    reason: str
    traceback: str | None


@dataclass(frozen=True)
class HtmlReport:
    """The content of the report page. Each field is a variable of the template."""

    name: str
    findings: Sequence[str]
    cautions: Sequence[str]
    charts: Sequence["Chart"]
    chart_images: Mapping[str, bytes]  # PNG files, by the chart's name
    negative_grids: Mapping[str, bytes]  # JPEG files of mined or generated negatives, by the cell's name
    tables: Sequence["Table"]
    failures: Sequence[RunFailure]
    reproduction_sections: Mapping[str, Sequence[str]]  # list items, by heading
    study_text: str  # the study file, as YAML

    def render_html(self) -> str:
        """Return the page. A name that the template uses but that is not defined raises `UndefinedError`."""
        return _create_environment().get_template("page.html.jinja").render(vars(self), max_rows=MAX_TABLE_ROWS)


def render_notebook_html(
    table: "Table", paragraphs: Sequence[str] = (), attributes: Mapping[str, object] | None = None
) -> str:
    """Return `paragraphs`, then `table`, then a line for each of the displayed object's `attributes`."""
    template = _create_environment().get_template("notebook.html.jinja")
    return template.render(table=table, paragraphs=paragraphs, attributes=attributes or {}, max_rows=MAX_NOTEBOOK_ROWS)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment
