"""Finding a learner that remembers its earlier runs, as one model that all of them train does.

A run that starts afresh cannot know the coins of an earlier one. So, over those coins, it does as
well on the members that the earlier run trained on as on their partners.
"""

import numpy as np

# In standard errors. Chance alone passes it about once in a million studies.
_MARGIN = 5.0
# With several workers, the run before in the same process lies further back.
_RUNS_AHEAD = (1, 4, 16)
_FEWEST_RUNS = 5
_FIXED = (
    "All runs on a supersample predict the same, whichever rows they were given. If the training "
    "function ignores its arguments, or fits a model that has stopped learning, THE GAP AND ITS "
    "BOUNDS ARE NOT THOSE OF YOUR LEARNER. Build the model inside it, and fit it on the rows that "
    "it is given."
)
_REMEMBERS = (
    "The runs are not separate: each does better on the rows that earlier runs trained on, so the "
    "measured gap is too low and THE BOUNDS DO NOT HOLD. Build the model and its optimizer inside "
    "the training function, so that nothing is kept from one call to the next."
)


class CarryOver:
    """The evidence, gathered one supersample at a time."""

    def __init__(self) -> None:
        self._advantage, self._variance = np.zeros((2, len(_RUNS_AHEAD)))
        self._knows_first: bool | None = None
        self._fixed: list[bool] = []

    def add(self, losses: np.ndarray, coins: np.ndarray) -> None:
        """`losses` is shaped (runs, pairs, slots), and `coins` (runs, pairs)."""
        so_far = np.cumsum(losses[..., 0].astype(np.int64) - losses[..., 1], axis=0)
        for index, ahead in enumerate(_RUNS_AHEAD):
            later = so_far[np.minimum(np.arange(len(coins)) + ahead, len(coins) - 1)] - so_far
            self._advantage[index] += ((2 * coins - 1) * later).sum()
            self._variance[index] += np.square(later).sum()

        if self._knows_first is None:  # A kept model may learn in its first run alone.
            later = so_far[-1] - so_far[0]
            margin = _MARGIN * np.sqrt(np.square(later).sum())
            self._knows_first = bool(((2 * coins[0] - 1) * later).sum() > margin)

    def compare(self, predictions: np.ndarray, labels: np.ndarray) -> None:
        """A constant or a faultless predictor may well be the same in all runs."""
        first = predictions[0]
        is_telling = len(predictions) >= _FEWEST_RUNS and np.ptp(first) and (first != labels).any()
        self._fixed.append(bool(is_telling and (predictions == first).all()))

    def warnings(self) -> list[str]:
        if self._knows_first or (self._advantage > _MARGIN * np.sqrt(self._variance)).any():
            return [_REMEMBERS]
        return [_FIXED] * (bool(self._fixed) and all(self._fixed))
