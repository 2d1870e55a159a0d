"""Resolves a study's data directory and output directory, with their defaults."""

import os
from pathlib import Path

from study.config.arguments.locations import get_default_directory
from study.config.loader import StudyDocument
from study.storage.path_settings import expand_home


def resolve_data_directory(data_directory: Path | None) -> Path:
    """Return the absolute path of `data_directory`, or else of `STUDY_DATA`, or else of `./data`."""
    return expand_home(data_directory or os.environ.get("STUDY_DATA") or "data").absolute()


def resolve_output_directory(output_directory: Path | None, document: StudyDocument, shard: str | None = None) -> Path:
    """Return the absolute path of `output_directory`, or else of the study directory named, or `results/<name>`."""
    default_directory = (document.study_directory or get_default_directory(document.content["name"])).absolute()
    if shard:  # shards run concurrently, and only one driver may write to a directory
        default_directory = get_shards_directory(default_directory) / shard.partition("/")[0].strip()
    return expand_home(output_directory or default_directory).absolute()


def get_shards_directory(output_directory: Path) -> Path:
    """Return the directory that has a study directory for each shard of the study in `output_directory`."""
    return output_directory.with_name(f"{output_directory.name}-shards")
