"""Information-theoretic generalization bounds and certificates, while you train."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports
from itgen.errors import InputError

if TYPE_CHECKING:
    from itgen import pacbayes, schedules, theory
    from itgen.core.claims import Claim
    from itgen.core.evaluated_loss import EvaluatedLoss
    from itgen.estimators.held_out import certify_held_out
    from itgen.sgld.accountant import Accountant, Batch
    from itgen.sgld.certifier.certifier import Certifier
    from itgen.sgld.defaults import default_settings
    from itgen.sgld.optimizer import SGLD
    from itgen.theory import Bound, Report

__version__ = "0.1.0"

__all__ = [
    "SGLD",
    "Accountant",
    "Batch",
    "Bound",
    "Certifier",
    "Claim",
    "EvaluatedLoss",
    "InputError",
    "Report",
    "certify_held_out",
    "default_settings",
    "pacbayes",
    "schedules",
    "theory",
]

_SUBPACKAGES = (
    "data",
    "estimators",
    "lightning",
    "models",
    "pacbayes",
    "report",
    "runs",
    "schedules",
    "studies",
)

__getattr__ = lazy_exports(
    __name__,
    {
        ".sgld.accountant": ["Accountant", "Batch"],
        ".sgld.certifier.certifier": ["Certifier"],
        ".core.claims": ["Claim"],
        ".core.evaluated_loss": ["EvaluatedLoss"],
        ".estimators.held_out": ["certify_held_out"],
        ".sgld.defaults": ["default_settings"],
        ".sgld.optimizer": ["SGLD"],
        ".theory": ["Bound", "Report", "theory"],
        **{f".{name}": [name] for name in _SUBPACKAGES},
    },
)
