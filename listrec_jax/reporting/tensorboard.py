"""The TensorBoard log of a run."""

import time
from collections.abc import Iterable
from pathlib import Path

from listrec_jax.training.loop import RoundMetrics

_UNLOGGED_NAMES = ("round", "users", "users_without_history", "sampled_from")


class EventLog:
    """An event file with one step per round.

    It writes synchronously, because the background thread of `SummaryWriter` hangs on a full disk.
    """

    def __init__(self, directory: Path, earlier_rounds: Iterable[RoundMetrics] = ()) -> None:
        """Replaces the log in `directory`, which may go beyond the checkpoint that has `earlier_rounds`."""
        from tensorboardX.event_file_writer import EventsWriter

        directory.mkdir(parents=True, exist_ok=True)
        for path in directory.glob("events.out.tfevents.*"):
            path.unlink()
        self._writer = EventsWriter(str((directory / "events").absolute()))
        for metrics in earlier_rounds:
            self.write_round(metrics)

    def write_round(self, metrics: RoundMetrics) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        for name, value in metrics.items():
            if name not in _UNLOGGED_NAMES:
                summary = scalar(name.replace("@", "_at_"), value)
                self._writer.write_event(Event(wall_time=time.time(), step=metrics["round"], summary=summary))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
