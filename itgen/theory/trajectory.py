"""What the noise that a run drew says about single examples.

h is an example's part of a release and ξ the release's noise, both in units of the noise.
"""

import numpy as np
from scipy import special

# Past this c, the weight of an example has a variance above 19.
LARGEST_RELIABLE_EXPOSURE = 3.0


def leave_one_out_risk(exposures: np.ndarray, projections: np.ndarray, losses: np.ndarray) -> float:
    """Σ w_i·loss_i / Σ w_i, with w_i = exp(−c_i/2 − Σ_t ⟨h, ξ⟩) and c_i = Σ_t ‖h‖².

    w_i is the likelihood ratio of the run without example i to the real one.
    """
    return float(special.softmax(-exposures / 2 - projections) @ losses)


def coin_information(log_odds: np.ndarray) -> np.ndarray:
    """ln 2 − H(sigmoid Λ): what a trajectory with these log-odds tells about a fair coin."""
    entropy = special.entr(special.expit(log_odds)) + special.entr(special.expit(-log_odds))
    return np.maximum(np.log(2) - entropy, 0)


def haghifam_increment(squared_shifts: np.ndarray, log_odds_before: np.ndarray) -> np.ndarray:
    """‖ζ‖²·sigmoid(−Λ)²/2, a step's term in the bound of Haghifam et al. (2020)."""
    return squared_shifts * special.expit(-log_odds_before) ** 2 / 2
