"""Writes metrics as TensorBoard's events, to one file for each run, and without importing torch."""

from collections.abc import Sequence
from pathlib import Path

from rlx.runs.metrics import Report

_EVENTS = "events.out.tfevents."


def comes_late(new: Sequence[Report], old: Sequence[Report]) -> bool:
    """TensorBoard takes a step back for a restart, and may drop the points after it."""
    latest = {key: item.stage.epoch for item in sorted(old, key=_epoch) for key in item.values}
    return any(item.stage.epoch < latest.get(key, 0) for item in new for key in item.values)


def _epoch(item: Report) -> int:
    return item.stage.epoch


def _file(folder: Path, edition: int) -> Path:
    """A running TensorBoard goes on only to files whose names sort later."""
    return folder / f"{_EVENTS}{edition:010d}.rlx"


def size(folder: Path, edition: int) -> int:
    return file.stat().st_size if (file := _file(folder, edition)).exists() else 0


def write(folder: Path, edition: int, items: Sequence[Report], append: bool) -> None:
    """Write this edition's file, and remove the others."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    file = _file(folder, edition)
    with file.open("ab" if append else "wb") as stream:
        writer = RecordWriter(stream)
        for item in items:
            values = [Summary.Value(tag=key, simple_value=value) for key, value in item.values.items()]
            event = Event(wall_time=item.time, step=item.stage.epoch, summary=Summary(value=values))
            writer.write(event.SerializeToString())
    for other in set(folder.glob(f"{_EVENTS}*.rlx")) - {file}:
        other.unlink()
