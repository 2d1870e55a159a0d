"""`--shard I/N`: the subset of a grid's runs that one of N independent processes trains."""

import re

from trainables.errors import InputError


class Shard:
    """Assigns runs round-robin, in the order in which they are first queried. That order is the same in each shard."""

    def __init__(self, text: str) -> None:
        match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"--shard is {text}, but it should be I/N, with I from 1 to N")
        self.number, self.count = int(match[1]), int(match[2])
        self._run_indices: dict[str, int] = {}

    def contains_run(self, run: str) -> bool:
        return self._run_indices.setdefault(run, len(self._run_indices)) % self.count == self.number - 1
