"""Writes a project with a custom method, from fragments of its source."""

from tests.studies import write_study

METHOD = """
import importlib.util
import sys
from pathlib import Path

from trainables.feed import View
from trainables.methods.source_only import SourceOnly

COMMON = Path(__file__).parents[1] / "common"
{header}

class Mine(SourceOnly):
    def add_heads(self):
        super().add_heads()
        {in_add_heads}

    def loss(self, batch):
        {in_loss}
        return super().loss(batch)

    {members}
"""
ADD_PATH = "sys.path.insert(0, str(COMMON))"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def write_method(directory, settings=None, **parts):
    defaults = dict.fromkeys(["header", "in_add_heads", "in_loss", "members"], "")
    write_files(directory, {"project/mine.py": METHOD.format(**defaults | parts)})
    return write_study(directory / "project", **{"method": "mine.py:Mine", "seeds": 1, "steps": 2} | (settings or {}))
