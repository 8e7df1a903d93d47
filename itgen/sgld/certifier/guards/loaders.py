"""Noticing a second loader that feeds training rows to the loop, outside their folds."""

import gc
import weakref
from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader

from itgen.sgld.certifier.guards.rows import share_rows

_BEGIN = "_get_iterator"
_SECOND_LOADER = (
    "Another DataLoader over the training rows is being read beside the certifier's batches. If "
    "its rows enter the loss, each fold reads the others and THE CERTIFICATE DOES NOT HOLD: train "
    "only on the batch that the certifier gives, and form any second view from that batch."
)


def _position(iterator: Any) -> int:
    return iterator._num_yielded


class _PassCounter:
    """Stands in for one loader's `_get_iterator`, since `next(iter(loader))` leaves no trace."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._begin, self.passes = loader, getattr(loader, _BEGIN), 0
        vars(loader)[_BEGIN] = self

    def __call__(self) -> Any:
        self.passes += torch.is_grad_enabled()  # An evaluation may read the rows.
        return self._begin()

    def remove(self) -> None:
        vars(self._loader).pop(_BEGIN, None)


class OtherLoaders:
    """The loaders and iterators over any of `sources` that are alive now, until `close`."""

    def __init__(self, sources: list[Any]) -> None:
        iterators = [
            kind
            for kind in vars(dataloader).values()
            if isinstance(kind, type) and hasattr(kind, "__next__")
        ]
        loaders = [DataLoader, *DataLoader.__subclasses__()]
        alive = gc.get_referrers(*iterators, *loaders)
        self._watched = [
            (weakref.ref(found), _position(found))
            for found in alive
            if type(found) in iterators and share_rows(sources, getattr(found, "_dataset", ()))
        ]
        self._counters = [
            _PassCounter(found)
            for found in alive
            if type(found) in loaders and share_rows(sources, getattr(found, "dataset", ()))
        ]

    def warnings(self) -> list[str]:
        """A warning if a pass has begun, moved on or ended since. One left over does none."""
        moved = any(
            (iterator := ref()) is None or _position(iterator) != start
            for ref, start in self._watched
        )
        return [_SECOND_LOADER] * (moved or any(counter.passes for counter in self._counters))

    def close(self) -> None:
        for counter in self._counters:
            counter.remove()
