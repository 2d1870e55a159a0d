"""The label of a rejected image in tables and figures."""

from collections.abc import Collection


def get_rejection_label(classes: Collection[str], label: str = "unknown") -> str:
    """Return `label`, enclosed in parentheses until it differs from every name in `classes`."""
    while label in classes:
        label = f"({label})"
    return label
