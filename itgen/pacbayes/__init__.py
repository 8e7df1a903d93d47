"""PAC-Bayes certificates for sign networks, and for any torch network with Gaussian weights."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.pacbayes.config import PacBayesConfig
    from itgen.pacbayes.learner import Learner
    from itgen.pacbayes.posteriors.base import Errors
    from itgen.pacbayes.posteriors.gaussian.network import GaussianNetwork
    from itgen.pacbayes.posteriors.sign.aggregation import expected_sign
    from itgen.pacbayes.posteriors.sign.network import SignNetwork
    from itgen.pacbayes.priors import learn_prior, transfer_prior
    from itgen.pacbayes.rows import evaluate, predict

__all__ = [
    "Errors",
    "GaussianNetwork",
    "Learner",
    "PacBayesConfig",
    "SignNetwork",
    "evaluate",
    "expected_sign",
    "learn_prior",
    "predict",
    "transfer_prior",
]

__getattr__ = lazy_exports(
    __name__,
    {
        ".posteriors.sign.aggregation": ["expected_sign"],
        ".config": ["PacBayesConfig"],
        ".posteriors.base": ["Errors"],
        ".posteriors.gaussian.network": ["GaussianNetwork"],
        ".rows": ["evaluate", "predict"],
        ".learner": ["Learner"],
        ".posteriors.sign.network": ["SignNetwork"],
        ".priors": ["learn_prior", "transfer_prior"],
    },
)
