"""Event files. Our own take a batch of events at once, which is cheaper than a queue."""

import hashlib
import os
import struct
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import google_crc32c
from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter


def _checksum(content: bytes) -> bytes:
    """TensorBoard's own takes a step in Python for each byte."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _record(event: Event) -> bytes:
    length = struct.pack("<Q", len(content := event.SerializeToString()))
    return b"".join([length, _checksum(length), content, _checksum(content)])


def records(summaries: Iterable[tuple[int, Summary]], *, started: float | None = None) -> bytes:
    """Summaries with their steps, as a stretch of an event file. `started` begins a new file."""
    now = time.time()
    events = [] if started is None else [Event(wall_time=started, file_version="brain.Event:2")]
    events += [Event(wall_time=now, step=step, summary=summary) for step, summary in summaries]
    return b"".join(map(_record, events))


def _file_name(owner: str) -> str:
    """New each time, since TensorBoard never reads a file twice."""
    return f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.{_suffix(owner)}"


def remove_files(lines: Path, owner: str) -> None:
    """Take what `owner` wrote out of a folder of lines that it shares."""
    for path in lines.glob(f"*/events.out.tfevents.*.{_suffix(owner)}"):
        path.unlink(missing_ok=True)


def _suffix(owner: str) -> str:
    return hashlib.sha256(owner.encode()).hexdigest()[:8]


class EventFile:
    """One file in `folder`, which may be remote, as a logger's may. The first write makes both."""

    def __init__(self, folder: str, owner: str = "", *, started: float | None = None) -> None:
        self.folder, self._owner, self._started = folder, owner, started
        self._file: tf.io.gfile.GFile | None = None

    def write(self, summaries: Sequence[tuple[int, Summary]]) -> None:
        if not summaries:
            return
        content = records(summaries, started=None if self._file else self._started or time.time())
        if self._file is None:
            tf.io.gfile.makedirs(self.folder)
            self._file = tf.io.gfile.GFile(os.path.join(self.folder, _file_name(self._owner)), "wb")
        self._file.write(content)
        self._file.flush()

    def flush(self) -> None:
        """Nothing is held back."""


class LoggersFile:
    """The file of a user's `SummaryWriter`. Not every TensorBoard follows two files in a folder."""

    def __init__(self, writer: SummaryWriter) -> None:
        self.folder, self._writer = str(writer.get_logdir()), writer

    def write(self, summaries: Sequence[tuple[int, Summary]]) -> None:
        file = self._writer._get_file_writer()
        for step, summary in summaries:
            file.add_summary(summary, step)

    def flush(self) -> None:
        self._writer.flush()
