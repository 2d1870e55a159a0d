"""One run's TensorBoard event file. Unlike a `SummaryWriter`, it has no thread, and is open only during a write."""

import math
import struct
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboardX.proto.api_pb2 import STATUS_FAILURE, STATUS_SUCCESS
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.record_writer import masked_crc32c

FILE_NAME_FORMAT = "events.out.tfevents.{}.uda-study"
FILE_PATTERN = FILE_NAME_FORMAT.format("*")

Scalars = Iterable[tuple[int, Mapping[str, float]]]  # steps, each with its values by tag


class EventFile:
    """Replaces any earlier file of this program in `directory`, so that no step appears twice."""

    def __init__(self, directory: Path, hyperparameters: Mapping[str, object]) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for path in directory.glob(FILE_PATTERN):
            path.unlink()
        # A running TensorBoard notices only a file with a new name, which must sort after the previous one.
        self.path = directory / FILE_NAME_FORMAT.format(time.time_ns())
        session = HParamsPluginData()
        session.session_start_info.start_time_secs = time.time()
        for name, value in hyperparameters.items():
            field = session.session_start_info.hparams[name]
            if isinstance(value, bool):
                field.bool_value = value
            elif isinstance(value, int | float) and math.isfinite(value):
                field.number_value = value
            else:
                field.string_value = str(value)
        self._append_events([Event(file_version="brain.Event:2"), _build_session_event("session_start_info", session)])

    def append_scalars(self, scalars: Scalars) -> None:
        """NaN values are omitted."""
        events = []
        for step, values in scalars:
            event = Event(step=step)
            for tag, value in values.items():
                if not math.isnan(value):
                    event.summary.value.add(tag=tag, simple_value=value)
            if event.summary.value:
                events.append(event)
        self._append_events(events)

    def end_session(self, *, is_success: bool) -> None:
        session = HParamsPluginData()
        session.session_end_info.status = STATUS_SUCCESS if is_success else STATUS_FAILURE
        self._append_events([_build_session_event("session_end_info", session)])

    def _append_events(self, events: list[Any]) -> None:
        """Write TFRecords: the length and the data, each followed by its checksum."""
        if not events:
            return
        with self.path.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                data = event.SerializeToString()
                for part in (struct.pack("<Q", len(data)), data):
                    file.write(part + struct.pack("<I", masked_crc32c(part)))


def _build_session_event(name: str, session: Any) -> Any:
    event = Event()
    plugin_data = event.summary.value.add(tag=f"_hparams_/{name}").metadata.plugin_data
    plugin_data.plugin_name, plugin_data.content = "hparams", session.SerializeToString()
    return event
