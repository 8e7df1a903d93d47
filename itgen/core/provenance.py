"""Recognizing weights that SGLD has trained, when they turn up without their ledger.

A mark on the tensor follows it through any change. A checksum follows its value into any copy.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from itgen.core.checksums import checksums
from itgen.core.examples import Examples
from itgen.core.ranks import Ranks
from itgen.core.seen_rows import SeenRows, order_key

_MARK, _LOGS = "_itgen_trained", "_itgen_export_logs"
_CPU = torch.device("cpu")
# The checksums after recent steps of this process, each with those that its run began with, and
# its rows if they are known.
_recent: deque[tuple[Tensor, Tensor, SeenRows | None]] = deque(maxlen=20_000)
_known: deque[int] = deque(maxlen=200_000)
_known_with_rows: deque[tuple[int, SeenRows | None]] = deque(maxlen=200_000)


def mark_trained(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        setattr(parameter, _MARK, True)


def remember(sums: Tensor, initial: Tensor, rows: SeenRows | None) -> None:
    _recent.append((sums, initial, rows))


def remember_change(parameters: Iterable[Tensor], initial: Iterable[Tensor]) -> None:
    """For weights that a method other than SGLD has trained."""
    remember(checksums(parameters, _CPU), checksums(initial, _CPU), None)


def _settle() -> None:
    while _recent:
        sums, initial, rows = _recent.popleft()
        # A tensor that never moved may well start another run too.
        moved = set(sums.tolist()) - {0, *initial.tolist()}
        _known.extend(moved)
        _known_with_rows.extend((value, rows) for value in moved)


def _telling_sums(parameters: Iterable[Tensor]) -> list[int]:
    """A tensor of less than eight bytes has too few checksums to tell anything."""
    return checksums((p for p in parameters if p.nbytes >= 8), _CPU).tolist()


def was_trained(parameters: Sequence[Tensor]) -> bool:
    """Whether any of these weights is known to come out of an earlier SGLD run."""
    _settle()
    marked = any(hasattr(parameter, _MARK) for parameter in parameters)
    return marked or not set(_telling_sums(parameters)).isdisjoint(_known)


def rows_behind(parameters: Sequence[Tensor]) -> set[SeenRows | None]:
    """The rows of the runs that left any of these weights; None for those that are unknown."""
    _settle()
    sums = set(_telling_sums(parameters))
    return {rows for value, rows in _known_with_rows if value in sums}


def came_from(parameters: Sequence[Tensor], rows: Examples) -> bool:
    """Whether a run left any of these weights after it read these very rows."""
    earlier = [seen for seen in rows_behind(parameters) if seen is not None]
    return bool(earlier) and order_key(rows) in {key for seen in earlier for key in seen.keys}


class _ExportLog:
    """Notes in a file the trained weights that leave a model through `state_dict`."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def __call__(self, model: nn.Module, *_: object) -> None:
        _settle()
        trained = set(_telling_sums(model.parameters())).intersection(_known)
        if trained and Ranks.current().rank == 0:
            with contextlib.suppress(OSError), self.file.open("a") as lines:
                print(*trained, file=lines)


def share_through(file: Path, model: nn.Module) -> None:
    """Learn what earlier processes have trained, and tell later ones of `model`."""
    if str(file) not in (files := getattr(model, _LOGS, ())):
        setattr(model, _LOGS, (*files, str(file)))
        model.register_state_dict_pre_hook(_ExportLog(file))
    with contextlib.suppress(OSError, ValueError):
        file.parent.mkdir(parents=True, exist_ok=True)
        _known.extend(map(int, file.read_text().split()))
