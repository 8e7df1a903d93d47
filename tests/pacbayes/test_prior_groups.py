"""A prior may have seen no row of a certified group, by whichever way it saw rows."""

import numpy as np
import pytest
import torch

from itgen import InputError
from itgen.pacbayes import Learner, SignNetwork, learn_prior, transfer_prior

IDS = np.arange(120)
GROUPS = IDS // 4
X = torch.randn(120, 5, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def divide(model, rows, **options):
    return learn_prior(model, rows, steps=1, **options)


def new():
    return SignNetwork(5, (), classes=2)


def test_whole_groups_may_be_divided_again():
    rest = divide(model := new(), (X, Y), groups=GROUPS)
    rest = divide(model, rest, fraction=0.2)
    assert Learner(model, rest).n == 12


def test_groups_that_are_named_after_a_split_by_rows_are_refused():
    rest = divide(model := new(), (X, Y))
    rest = divide(model, rest, groups=GROUPS[rest.ids])
    with pytest.raises(InputError, match="start from a new model"):
        Learner(model, rest)


def test_later_rows_of_the_sources_groups_are_refused():
    early = IDS % 4 < 2
    divide(source := new(), (X[early], Y[early], IDS[early]), groups=GROUPS[early])
    model = transfer_prior(source)
    rest = divide(model, (X[~early], Y[~early], IDS[~early]), groups=GROUPS[~early])
    with pytest.raises(InputError, match="other rows of these groups"):
        Learner(model, rest)
    assert Learner(model, rest, independent_prior=True).n == 15


def test_rows_keep_their_groups_in_any_form():
    rest = divide(model := new(), (X, Y), groups=GROUPS)
    plain = (2 * rest.inputs, rest.targets, rest.ids)
    assert Learner(model, plain, groups=[f"p{k}" for k in rest.groups]).n == 15
    for finer in (None, rest.ids // 2):
        with pytest.raises(InputError, match="come in groups"):
            Learner(model, plain, groups=finer, independent_prior=True)
    with pytest.raises(InputError, match="come in groups"):
        divide(model, plain)
    with pytest.raises(InputError, match="other rows of these groups"):
        Learner(model, plain, groups=rest.ids // 16)


def test_a_prior_that_is_loaded_later_is_checked_too():
    early = IDS % 4 < 2
    divide(source := new(), (X[early], Y[early], IDS[early]), groups=GROUPS[early])
    learner = Learner(model := new(), (X[~early], Y[~early], IDS[~early]), groups=GROUPS[~early])
    model.load_state_dict(source.state_dict())
    with pytest.raises(InputError, match="other rows of these groups"):
        learner.report()
