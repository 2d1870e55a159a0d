"""The page that figures and tables are sized for: that of LaTeX's `article` class, with two columns, at 10 pt."""

from analysis.latex.text_metrics import wrap_text

POINTS_PER_INCH = 72.27
TEXT_HEIGHT = 550  # in points
# The column of `article` is 2.3% narrower than the width `column`, and its text block is 3.9% narrower than `page`.
MAX_WIDTH_FRACTION = 0.96
CAPTION_FONT_SIZE, CAPTION_LINE_HEIGHT = 10, 12


def estimate_caption_height(caption: str, width_inches: float) -> int:
    """Return the height in points, including the float's number and the space around the caption."""
    max_em = width_inches * POINTS_PER_INCH * MAX_WIDTH_FRACTION / CAPTION_FONT_SIZE
    return CAPTION_LINE_HEIGHT * (2 + len(wrap_text(caption, max_em)))


def compute_max_figure_height(caption: str, width_inches: float) -> float:
    """Return the height in inches that a page has for a figure above `caption`."""
    return (TEXT_HEIGHT - estimate_caption_height(caption, width_inches)) / POINTS_PER_INCH
