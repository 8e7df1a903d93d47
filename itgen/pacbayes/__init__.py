"""PAC-Bayes certificates for linear classifiers and networks with sign activations."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.pacbayes.config import PacBayesConfig

__all__ = ["PacBayesConfig"]

__getattr__ = lazy_exports(__name__, {".config": ["PacBayesConfig"]})
