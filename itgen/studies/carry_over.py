"""Finding a learner that remembers its earlier runs, as one model that all of them train does.

A run that starts afresh cannot know the coins of an earlier one. So, over those coins, it does as
well on the members that the earlier run trained on as on their partners.
"""

import numpy as np

# In standard errors. Chance alone passes it about once in a million studies.
_MARGIN = 5.0
# With several workers, the run before in the same process lies further back.
_RUNS_AHEAD = (1, 4, 16)
_REMEMBERS = (
    "The runs are not separate: each does better on the rows that earlier runs trained on, so the "
    "measured gap is too low and THE BOUNDS DO NOT HOLD. Build the model and its optimizer inside "
    "the training function, so that nothing is kept from one call to the next."
)


class CarryOver:
    """The evidence, gathered one supersample at a time."""

    def __init__(self) -> None:
        self._advantage, self._variance = np.zeros((2, len(_RUNS_AHEAD)))

    def add(self, losses: np.ndarray, coins: np.ndarray) -> None:
        """`losses` is shaped (runs, pairs, slots), and `coins` (runs, pairs)."""
        so_far = np.cumsum(losses[..., 0].astype(np.int64) - losses[..., 1], axis=0)
        for index, ahead in enumerate(_RUNS_AHEAD):
            later = so_far[np.minimum(np.arange(len(coins)) + ahead, len(coins) - 1)] - so_far
            self._advantage[index] += ((2 * coins - 1) * later).sum()
            self._variance[index] += np.square(later).sum()

    def warnings(self) -> list[str]:
        return [_REMEMBERS] * bool((self._advantage > _MARGIN * np.sqrt(self._variance)).any())
