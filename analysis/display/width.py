"""The widths, in inches, that `report.width` accepts."""

NAMED_WIDTHS = {"column": 3.25, "page": 6.75}
MIN_WIDTH, MAX_WIDTH = 2.0, 20.0


def parse_width(width: object) -> float:
    """Return `width` in inches. Raise `ValueError`, with a message that follows the option's name, if it is invalid."""
    try:
        inches = NAMED_WIDTHS.get(str(width)) or float(str(width))
    except ValueError:
        inches = 0
    if not MIN_WIDTH <= inches <= MAX_WIDTH:
        raise ValueError(
            f"is {width}, but it should be column ({NAMED_WIDTHS['column']} inches), page ({NAMED_WIDTHS['page']} "
            f"inches), or a number of inches from {MIN_WIDTH:g} to {MAX_WIDTH:g}"
        )
    return inches
