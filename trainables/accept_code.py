"""`make accept-code`: declare that the current training code changes no result without a raised `version`."""

import json

from trainables.code_analysis.training_code import TABLE_PATH, compute_table
from trainables.methods.registry import METHODS


def format_table() -> str:
    return json.dumps(compute_table(method.__module__ for method in METHODS.values()), indent=1) + "\n"


if __name__ == "__main__":
    TABLE_PATH.write_text(format_table(), "utf-8")
