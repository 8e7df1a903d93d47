"""Groups, recall and precision of a posterior, against closed forms for a linear one."""

import numpy as np
import pytest
from scipy.stats import norm

import itgen
from itgen.pacbayes import Learner, SignNetwork, learn_prior
from itgen.theory.pacbayes import seeger_bound

GENERATOR = np.random.default_rng(0)
ROWS = GENERATOR.normal(size=(600, 2))
LABELS = (ROWS[:, 0] + 0.3 * GENERATOR.normal(size=600) > 0.5).astype(int)
GROUPS = np.sort(GENERATOR.integers(150, size=600))


def trained(**options):
    """The report, the KL, and each row's chance of being predicted as class 1."""
    model = SignNetwork(2, input_scale=1.0).double()
    report = Learner(model, (ROWS, LABELS), **options).fit(30).report()
    extended = np.column_stack([ROWS, np.ones(600)])
    margins = extended @ model.layers[0].mean.detach().numpy()[0] / np.linalg.norm(extended, axis=1)
    return report, float(model.kl().detach()), norm.cdf(margins)


def test_recall_and_precision_follow_from_seegers_bound():
    report, kl, ones = trained(claims=["recall/1", "precision/1"], delta=0.06)
    rare = LABELS == 1
    recall = 1 - seeger_bound(1 - ones[rare].mean(), kl, n=rare.sum(), delta=0.02)
    hits = 1 - seeger_bound(1 - (ones * rare).mean(), kl, n=600, delta=0.01)
    alarms = seeger_bound((ones * ~rare).mean(), kl, n=600, delta=0.01)
    assert report.claims["recall/1"].at_least == pytest.approx(recall)
    assert report.claims["precision/1"].at_least == pytest.approx(hits / (hits + alarms))
    assert report.claims["precision/1"].train == pytest.approx(ones[rare].sum() / ones.sum())
    error = np.abs(LABELS - ones).mean()
    assert report.bounds["certificate"].risk == pytest.approx(
        seeger_bound(error, kl, n=600, delta=0.02)
    )


def test_each_group_counts_once():
    report, kl, ones = trained(groups=GROUPS, claims=["recall/1"])
    wrong = np.abs(LABELS - ones)
    for bound, rows in [
        (report.bounds["certificate"].risk, LABELS >= 0),
        (1 - report.claims["recall/1"].at_least, LABELS == 1),
    ]:
        means = [wrong[rows & (k == GROUPS)].mean() for k in np.unique(GROUPS[rows])]
        assert bound == pytest.approx(seeger_bound(np.mean(means), kl, n=len(means), delta=0.025))


def test_a_learned_prior_takes_whole_groups():
    rest = learn_prior(model := SignNetwork(2), (ROWS, LABELS), groups=GROUPS, steps=2)
    assert not set(GROUPS[model.seen]) & set(GROUPS[rest.ids])
    assert Learner(model, rest).n == len(set(GROUPS[rest.ids]))
    rest = learn_prior(model := SignNetwork(2), (ROWS, LABELS), steps=2)
    with pytest.raises(itgen.InputError, match="give groups to learn_prior"):
        Learner(model, rest, groups=GROUPS[rest.ids])
