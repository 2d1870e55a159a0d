"""Checks that a matplotlib figure is ready for a paper, from the positions at which matplotlib draws its texts."""

import itertools
from unittest import mock

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

MIN_FONT_SIZE, MAX_HEIGHT = 7, 8


def list_drawn_texts(figure):
    """Draw `figure`, and return each text that is drawn, with its bounding box in pixels."""
    boxes, draw_text = {}, Text.draw

    def record_text(text, renderer):
        draw_text(text, renderer)
        if text.get_visible() and text.get_text().strip():
            boxes[text] = text.get_window_extent(renderer).frozen()

    with mock.patch.object(Text, "draw", record_text):
        FigureCanvasAgg(figure).draw()
    return boxes


def list_layout_violations(figure):
    """Describe each text that is too small, is clipped, or overlaps another text or the inside of another panel."""
    boxes = {text: box.padded(-0.005 * figure.dpi) for text, box in list_drawn_texts(figure).items()}
    violations = []
    for text, box in boxes.items():
        if text.get_fontsize() < MIN_FONT_SIZE:
            violations.append(f"{text.get_text()!r} has {text.get_fontsize()} pt")
        if not all(figure.bbox.contains(*corner) for corner in box.corners()):
            violations.append(f"{text.get_text()!r} is clipped")
        if not any(text in axes.texts for axes in figure.axes) and any(box.overlaps(axes.bbox) for axes in figure.axes):
            violations.append(f"{text.get_text()!r} overlaps a panel")
    violations += [
        f"{first.get_text()!r} overlaps {second.get_text()!r}"
        for first, second in itertools.combinations(boxes, 2)
        if boxes[first].overlaps(boxes[second])
    ]
    violations += [
        f"the legend {legend.get_window_extent()} is clipped"
        for legend in figure.legends
        if not all(figure.bbox.padded(1).contains(*corner) for corner in legend.get_window_extent().corners())
    ]
    return violations


def assert_fits(figure, width):
    """Assert that `figure` is `width` inches wide, fits a page in height, and has only legible texts."""
    assert figure.get_figwidth() == pytest.approx(width)
    assert figure.get_figheight() <= MAX_HEIGHT
    assert list_layout_violations(figure) == []
