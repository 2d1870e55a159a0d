"""Splits sbatch's arguments into options, and formats them as `#SBATCH` lines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from trainables.errors import InputError

LONG_NAMES = {"N": "nodes", "G": "gpus", "c": "cpus-per-task", "t": "time", "a": "array", "n": "ntasks"}
VALUELESS_LETTERS = "HOQsvW"  # these can precede another short option in one argument, as in -HN2


@dataclass(frozen=True)
class SbatchOption:
    """One option as the user wrote it: its name, and its value if that is a separate argument."""

    arguments: tuple[str, ...]

    def __str__(self) -> str:
        return " ".join(self.arguments)

    def parse_option(self) -> tuple[str | None, str]:
        """Return the long name without dashes, and the value. The name is None for a letter not in `LONG_NAMES`."""
        argument, separate_value = self.arguments[0], "".join(self.arguments[1:])
        if argument.startswith("--"):
            name, _, value = argument[2:].partition("=")
            return name, value + separate_value
        letters = argument[1:].lstrip(VALUELESS_LETTERS)
        if letters[:1] in LONG_NAMES and letters != argument[1:]:
            raise InputError(f"{argument} combines several options of sbatch; pass -{letters} as a separate argument")
        return LONG_NAMES.get(letters[:1]), letters[1:] + separate_value

    def format_line(self) -> str:
        """`#SBATCH` lines are parsed by sbatch and not by the shell, so values are quoted with double quotes."""
        return " ".join(map(_quote_argument, self.arguments))


def split_options(arguments: Sequence[str]) -> list[SbatchOption]:
    options: list[SbatchOption] = []
    for argument in arguments:
        is_option_name = argument.startswith("-")
        is_value = bool(options) and len(options[-1].arguments) == 1 and not re.match(r"--.*=", str(options[-1]))
        if not argument.isprintable() or not argument.strip("-") or not (is_option_name or is_value):
            raise InputError(
                f"{argument!r} is not an option of sbatch; start with an option name, such as --partition, "
                "give it at most one value, and use only printable characters"
            )
        options.append(SbatchOption((argument,) if is_option_name else (*options.pop().arguments, argument)))
    return options


def _quote_argument(argument: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", argument):
        return argument
    escaped_argument = re.sub(r'(["\\])', r"\\\1", argument)
    return f'"{escaped_argument}"'
