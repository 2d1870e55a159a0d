"""`study export --model`: a selected configuration's network as one safetensors file. This module imports torch."""

from collections.abc import Callable

from study.reporting.snapshot import StudySnapshot
from trainables.inference.model_file import has_complete_weights, serialize_exported_model
from trainables.storage.atomic_write import write_atomically


def serialize_model(snapshot: StudySnapshot, configuration: int, retrain: Callable[[str], bytes]) -> bytes:
    """Return the model file of the configuration's first reported seed.

    If that run's weights are missing or damaged, they are replaced by the result of `retrain(run_hash)`.
    """
    entry, seed = snapshot.entries[configuration], snapshot.metadata.seeds[0]
    run_hash, detail = entry.runs[seed], snapshot.load_run_detail(configuration, seed)
    weights_path = snapshot.store.get_run_directory(run_hash).weights_path
    if not has_complete_weights(weights_path):
        name = snapshot.metadata.format_full_name(entry.cell)
        cause = "are damaged or incomplete" if weights_path.exists() else "were not kept"
        print(f"The weights of {name} {cause}, so it is trained again.", flush=True)
        write_atomically(weights_path, retrain(run_hash))
    return serialize_exported_model(weights_path, detail.classes, detail.threshold)
