"""Turning Ctrl-C and SIGTERM into a stop between two steps, which leaves no rank behind."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

_FIRST_RANK = "ITGEN_FIRST_RANK_PID"
_POLL_SECONDS = 0.1


class StoppedError(RuntimeError):
    """A signal stopped the work, which was saved and can be resumed.

    Args:
        message: how far the work got.
        signal_number: the signal, such as `signal.SIGTERM`. It is kept as an attribute.

    Examples:
        >>> config = itgen.runs.load_config({"data.name": "breast-cancer", "sgld.steps": 2})
        >>> try:
        ...     run = itgen.runs.run_sgld(config, "run")
        ... except itgen.runs.StoppedError:
        ...     print("Stopped. Call it again with resume=True.")
    """

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class SignalFlag:
    """Notes the first signal in `received`. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous.setdefault(number, signal.signal(number, self._note))

    def remove(self) -> None:
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number


@contextlib.contextmanager
def leading_ranks() -> Iterator[None]:
    """Let the ranks that are started inside this block know which process they serve."""
    os.environ[_FIRST_RANK] = str(os.getpid())
    try:
        yield
    finally:
        os.environ.pop(_FIRST_RANK, None)


@functools.cache
def _first_rank() -> int | None:
    """The process that started this one as a further rank, if one did."""
    pid = os.environ.pop(_FIRST_RANK, None)
    further = os.name == "posix" and os.environ.get("LOCAL_RANK", "0") != "0"
    return int(pid) if pid and further else None


@contextlib.contextmanager
def ending_with_first_rank() -> Iterator[None]:
    """End a further rank as soon as the first has gone, however that came about.

    Before the first step it would otherwise wait half an hour for its partner, in code that no
    signal handler can interrupt.
    """
    parent, done = _first_rank(), threading.Event()

    def watch() -> None:
        while not done.wait(_POLL_SECONDS):
            if os.getppid() != parent:
                os._exit(1)

    if parent is not None:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except RuntimeError as error:
        if parent is not None and not isinstance(error, StoppedError):
            # A lost connection is no news if the first rank is on its way out, and has said why.
            time.sleep(20 * _POLL_SECONDS)
        raise
    finally:
        done.set()
