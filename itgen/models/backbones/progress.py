"""How far the embedding has got: a bar on a terminal, and otherwise a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

_LINE_SECONDS = 30


@contextlib.contextmanager
def embedding_progress(done: int, total: int, *, shown: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each row. `done` rows were found in the cache."""
    console = Console(stderr=True)
    bar = Progress(
        "Embedding",
        BarColumn(bar_width=24),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True, compact=True),
        console=console,
        redirect_stdout=False,
        refresh_per_second=2,
    )
    task, last = bar.add_task("", total=total, completed=done), time.monotonic()
    lines = shown and not console.is_terminal

    def say() -> None:
        print(f"Embedding: {int(bar.tasks[0].completed):,} of {total:,} rows", file=sys.stderr)

    def advance() -> None:
        nonlocal last
        bar.advance(task)
        if lines and (bar.finished or time.monotonic() - last > _LINE_SECONDS):
            last = time.monotonic()
            say()

    if lines:
        say()
    with bar if shown and not lines else contextlib.nullcontext():
        yield advance
