"""The notice and the location of the custom code in an exported model. This module does not import torch."""

import json
from pathlib import Path

from safetensors import safe_open

from study.storage.provenance import read_provenance
from study.storage.relocation import find_relocation
from trainables.user_code.source_collector import EXTERNAL


def find_method_paths(study_directory: Path) -> dict[str, Path]:
    """Return the source files of a study's custom methods, by label."""
    provenance, relocation = read_provenance(study_directory), find_relocation(study_directory)
    records = provenance.methods if provenance else {}
    paths = {label: next(iter(record.get("source_digests", ())), None) for label, record in records.items()}
    return {label: Path(relocation.resolve_path(path)) for label, path in paths.items() if path}


def describe_embedded_code(model_path: Path) -> str | None:
    with safe_open(model_path, "numpy") as file:
        code = json.loads(file.metadata()["uda-study"]).get("code")
    if not code:
        return None
    file_names = ", ".join(key.removeprefix(f"{EXTERNAL}/") for key in code["sources"])
    return (
        f"{model_path.name} contains the code that prediction needs from: {file_names}. "
        "Anyone who has the model file can read that code."
    )
