"""Where a study's two warnings begin, on evidence of a known size."""

import numpy as np
import pytest

from itgen.studies.carry_over import CarryOver
from itgen.studies.estimates import _contradictions
from itgen.studies.supersamples import Design


@pytest.mark.parametrize(("pairs", "warned"), [(24, False), (26, True)])
def test_memory_must_show_by_five_standard_errors(pairs, warned):
    """The second run errs on just what the first left out, which is √pairs standard errors."""
    losses = np.zeros((2, pairs, 2), bool)
    losses[1, :, 1] = True
    (evidence := CarryOver()).add(losses, np.zeros((2, pairs), int))
    assert bool(evidence.warnings()) == warned


@pytest.mark.parametrize(
    ("mean", "low", "warned"), [(0.19, 0.19, False), (0.21, 0.21, True), (0.3, 0.09, False)]
)
def test_a_gap_must_exceed_its_bound_by_four_times_the_coins_noise(mean, low, warned):
    design = Design(pool=400, n=100, supersamples=2, splits=8, seed=0)  # That noise is 1/40.
    row = {"measured_gap": mean, "low/measured_gap": low, "gap_bound/own": 0.1}
    assert bool(_contradictions(design, np.array([1]), [row], {"own": ("a_priori", "")})) == warned


@pytest.mark.parametrize(("pairs", "warned"), [(24, False), (26, True)])
def test_memory_of_the_first_run_alone_must_show_by_five_standard_errors(pairs, warned):
    """All later runs err on what the first left out, and their own coins take turns."""
    losses, coins = np.zeros((41, pairs, 2), bool), np.zeros((41, pairs), int)
    losses[..., 1], coins[1::2] = True, 1
    (evidence := CarryOver()).add(losses, coins)
    assert bool(evidence.warnings()) == warned
