"""Noticing a second loader that feeds training rows to the loop, outside their folds."""

import gc
import weakref
from typing import Any

from torch.utils.data import dataloader

from itgen.sgld.certifier.guards.rows import share_rows

_SECOND_LOADER = (
    "Another DataLoader over the training rows is being read beside the certifier's batches. If "
    "its rows enter the loss, each fold reads the others and THE CERTIFICATE DOES NOT HOLD: train "
    "only on the batch that the certifier gives, and form any second view from that batch."
)


def _position(iterator: Any) -> int:
    return iterator._num_yielded


class OtherLoaders:
    """The iterators over any of `sources` that are alive now. One that is left over never moves."""

    def __init__(self, sources: list[Any]) -> None:
        kinds = [
            kind
            for kind in vars(dataloader).values()
            if isinstance(kind, type) and hasattr(kind, "__next__")
        ]
        self._watched = [
            (weakref.ref(found), _position(found))
            for found in gc.get_referrers(*kinds)
            if type(found) in kinds and share_rows(sources, getattr(found, "_dataset", ()))
        ]

    def warnings(self) -> list[str]:
        """A warning if one of them has moved on since."""
        alive = (
            (iterator, start) for ref, start in self._watched if (iterator := ref()) is not None
        )
        return [_SECOND_LOADER] * any(_position(iterator) != start for iterator, start in alive)
