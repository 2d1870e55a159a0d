"""The exception for invalid user input, and functions that build error messages."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
DISK_FULL_MESSAGE = "the disk is full. Free some space, and run the same command again to resume."
MAX_LISTED_NAMES = 60


class InputError(Exception):
    """Invalid user input. The command prints the message with no traceback, and exits with status 2."""


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a suffix for an error about an unknown `name`: the most similar of `known_names`, or else all of them."""
    names = sorted(known_names)
    names_by_lowercase = {candidate.lower(): candidate for candidate in names}
    if matches := difflib.get_close_matches(name.lower(), names_by_lowercase, n=1):
        return f"; did you mean {names_by_lowercase[matches[0]]}?"
    return f"; choose from {', '.join(names)}" if 0 < len(names) <= MAX_LISTED_NAMES else ""


@contextmanager
def prefix_errors(location: object) -> Iterator[None]:
    """Prefix the message of an InputError raised inside the block with `location`, such as a file or a key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error


def is_disk_full(error: OSError) -> bool:
    return error.errno in DISK_FULL_ERRNOS
