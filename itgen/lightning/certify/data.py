"""The stand-ins for a training loader and a data module."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from itgen.errors import InputError
from itgen.sgld.certifier.loading import batching


class Source(NamedTuple):
    """The callback's side of a loader."""

    epoch_length: Callable[[DataLoader], int]
    epoch: Callable[[DataLoader], Iterator[Any]]


class CertifiedLoader:
    """An epoch of batches, each from one fold. As no `DataLoader`, Lightning leaves it alone."""

    def __init__(self, loader: DataLoader, source: Source) -> None:
        self.batch_size, _ = batching(loader)
        self.loader, self.dataset, self.source = loader, loader.dataset, source

    def __len__(self) -> int:
        return self.source.epoch_length(self.loader)

    def __iter__(self) -> Iterator[Any]:
        # Lightning makes the iterator before there is an optimizer, so nothing happens until then.
        yield from self.source.epoch(self.loader)

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that a resume within an epoch is exact; the callback has the state."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def certified_datamodule(datamodule: Any, source: Source) -> Any:
    """A second face of the same data module: the two share all their attributes."""
    base = type(datamodule)
    if not all(hasattr(datamodule, name) for name in ("train_dataloader", "prepare_data")):
        raise InputError(f"expected a LightningDataModule, but got {base.__name__}")

    class Certified(base):  # type: ignore[misc, valid-type]
        @property  # It also outranks a function that was assigned to the instance.
        def train_dataloader(self) -> Any:
            def train_dataloader() -> CertifiedLoader:
                return CertifiedLoader(datamodule.train_dataloader(), source)

            return train_dataloader

        def __reduce__(self) -> tuple[Any, ...]:
            return certified_datamodule, (datamodule, source)

    # Checkpoints keep a data module's state under the name of its class.
    Certified.__name__, Certified.__qualname__ = base.__name__, base.__qualname__
    face = object.__new__(Certified)
    face.__dict__ = vars(datamodule)
    return face
