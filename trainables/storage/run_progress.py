"""The progress file of an unfinished run. `study status` reads it, so this module imports only the standard library."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

PROGRESS_FILE_NAME = "progress.json"
LOCATION_KEY = "place"  # the stored key of the `location` field, in progress.json and result.json


@dataclass(frozen=True)
class RunProgress:
    """Where a run is training, and which of its `steps` it has reached."""

    location: str  # see `DeviceConfig.describe_location`
    step: int
    steps: int
    train_seconds: float

    def write_file(self, run_directory: Path) -> None:
        """Write without syncing to disk, since no result depends on this file."""
        record = asdict(self)
        location = record.pop("location")
        (run_directory / PROGRESS_FILE_NAME).write_text(json.dumps({LOCATION_KEY: location} | record))


def read_progress(run_directory: Path) -> RunProgress | None:
    """Return the progress, or None if its file is missing or partly written."""
    try:
        record = json.loads((run_directory / PROGRESS_FILE_NAME).read_bytes())
    except (OSError, ValueError):
        return None
    return RunProgress(record.pop(LOCATION_KEY), **record)
