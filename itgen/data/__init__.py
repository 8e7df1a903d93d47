"""Built-in sets and users' files, split at random and encoded without reading a certified row."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.data.config import DataConfig
    from itgen.data.encoding.encoder import Encoder
    from itgen.data.loading import load_split
    from itgen.data.split import Rows, Split

__all__ = ["DataConfig", "Encoder", "Rows", "Split", "load_split"]

__getattr__ = lazy_exports(
    __name__,
    {
        ".config": ["DataConfig"],
        ".encoding.encoder": ["Encoder"],
        ".loading": ["load_split"],
        ".split": ["Rows", "Split"],
    },
)
