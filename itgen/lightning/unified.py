"""The same modules for the Trainer of `lightning.pytorch`, which refuses the other package's."""

from lightning.pytorch import LightningModule

from itgen.lightning.certify.callback import Certify
from itgen.lightning.monitor import Monitor
from itgen.lightning.pacbayes import PacBayesHooks
from itgen.lightning.sgld import SGLDHooks

__all__ = ["Certify", "Monitor", "PacBayesModule", "SGLDModule"]


class SGLDModule(SGLDHooks, LightningModule):  # type: ignore[misc]
    """See `itgen.lightning.SGLDModule`."""


class PacBayesModule(PacBayesHooks, LightningModule):  # type: ignore[misc]
    """See `itgen.lightning.PacBayesModule`."""
