"""Modules for the `pytorch_lightning` Trainer, and callbacks for modules of your own.

`itgen.lightning.unified` has the same names for the Trainer of `lightning.pytorch`.
"""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.lightning.certify.callback import Certify
    from itgen.lightning.monitor import Monitor
    from itgen.lightning.pacbayes import PacBayesModule
    from itgen.lightning.sgld import SGLDModule

__all__ = ["Certify", "Monitor", "PacBayesModule", "SGLDModule"]

__getattr__ = lazy_exports(
    __name__,
    {
        ".certify.callback": ["Certify"],
        ".monitor": ["Monitor"],
        ".pacbayes": ["PacBayesModule"],
        ".sgld": ["SGLDModule"],
    },
)
