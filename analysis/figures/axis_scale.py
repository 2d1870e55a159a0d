"""The positions and ticks of a setting's values on an x axis."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from analysis.figures.text import get_font_size, measure_text, truncate_text
from analysis.metadata import format_rounded_value

TICK_LABEL_GAP_INCHES, MAX_TICK_LABEL_INCHES = 0.04, 0.7
MARGIN_SPACINGS = 0.35  # the axis extends beyond its values by at least this fraction of their smallest spacing


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class AxisScale:
    """A linear, logarithmic or categorical x axis for the values of one setting.

    On a logarithmic axis, 0 is plotted to the left of the smallest positive value. Categories are evenly spaced.
    """

    def __init__(self, values: Sequence[Any], prefer_log: bool) -> None:
        distinct_values = list(dict.fromkeys(values))
        self.is_numeric = all(map(is_number, distinct_values))
        self.values = sorted(distinct_values) if self.is_numeric else distinct_values
        self.is_log = prefer_log and self.is_numeric and self.values[0] >= 0 and self.values[-1] > 0
        self._positive_values = [value for value in self.values if value > 0] if self.is_log else []

    def compute_positions(self, values: Sequence[Any], offset: float | np.ndarray = 0) -> np.ndarray:
        """Return the x coordinates of `values`, shifted by `offset` times the smallest spacing on the axis."""
        positions: np.ndarray = self._to_linear_positions(values) + offset * self._min_spacing
        return 10**positions if self.is_log else positions

    def configure_x_axis(self, axes: Axes, get_value_name: Callable[[Any], Any]) -> None:
        """Set the scale, limits and ticks. The ticks are the values if their labels fit, and else round numbers."""
        if self.is_log:
            axes.set_xscale("log")
        bounds = self._to_linear_positions([self.values[0], self.values[-1]])
        limits = bounds + np.array([-1, 1]) * max(0.07 * np.ptp(bounds), MARGIN_SPACINGS * self._min_spacing)
        # The width that the panel has before the layout is a slight underestimate.
        inches_per_unit = axes.bbox.width / axes.figure.dpi / np.ptp(limits)
        ticks, size = self.values, get_font_size("xtick.labelsize")
        if self.is_numeric and not self._can_fit_labels(ticks, inches_per_unit):
            candidates = (candidate for candidate in self._list_tick_candidates() if len(candidate) > 1)
            fitting_candidates = (item for item in candidates if self._can_fit_labels(item, inches_per_unit))
            ticks = next(fitting_candidates, [ticks[0], ticks[-1]])
        labels = [format_rounded_value(get_value_name(tick)) for tick in ticks]
        labels = [truncate_text(label, MAX_TICK_LABEL_INCHES * size / 7, size) for label in labels]
        axes.set_xticks(self.compute_positions(ticks), labels)
        axes.set_xticks([], minor=True)
        axes.set_xlim(*(10**limits if self.is_log else limits))

    def _to_linear_positions(self, values: Sequence[Any]) -> np.ndarray:
        """Return coordinates that are proportional to distance in the figure: logarithms on a logarithmic axis."""
        if not self.is_numeric:
            return np.array([self.values.index(value) for value in values], float)
        if not self.is_log:
            return np.array(values, float)
        low, high = self._positive_values[0], self._positive_values[-1]
        zero_substitute = low / max(2, (high / low) ** 0.3)
        return np.array([math.log10(value or zero_substitute) for value in values])

    @cached_property
    def _min_spacing(self) -> float:
        return float(np.diff(self._to_linear_positions(self.values)).min()) if len(self.values) > 1 else 1.0

    def _can_fit_labels(self, ticks: Sequence[Any], inches_per_unit: float) -> bool:
        size = get_font_size("xtick.labelsize")
        widths = np.array([measure_text(format_rounded_value(tick), size) + TICK_LABEL_GAP_INCHES for tick in ticks])
        spacings = np.diff(self._to_linear_positions(ticks)) * inches_per_unit
        return bool((spacings >= (widths[1:] + widths[:-1]) / 2).all())

    def _list_tick_candidates(self) -> list[list[Any]]:
        """Return lists of round tick values, from the densest to the sparsest."""
        low, high = (self._positive_values[0] if self.is_log else self.values[0]), self.values[-1]
        if self.is_log:
            decade_multiples = [(1.0, 1.5, 2.0, 3.0, 5.0, 7.0), (1.0, 2.0, 5.0), (1.0, 3.0), (1.0,)]
            candidates = [LogLocator(subs=subs, numticks=99).tick_values(low, high) for subs in decade_multiples]
            candidates += [candidates[-1][::2], candidates[-1][::4]]
        else:
            candidates = [MaxNLocator(bin_count).tick_values(low, high) for bin_count in (5, 3)]
        tolerance = 1e-9 * abs(high)
        zero_tick = [0] if self.is_log and self.values[0] == 0 else []
        return [
            zero_tick + [float(f"{tick:.6g}") for tick in ticks if low - tolerance <= tick <= high + tolerance]
            for ticks in candidates
        ]
