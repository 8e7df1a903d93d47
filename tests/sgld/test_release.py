import pytest
import torch
from torch import nn

import itgen
from tests.helpers import blobs, make_accountant, train


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    "alias",
    [
        lambda w: w,
        lambda w: nn.Parameter(w.data),
        lambda w: nn.Parameter(w.data.T),
        lambda w: nn.Parameter(w.data[1:]),
    ],
)
def test_a_weight_that_is_listed_twice_is_refused(alias):
    weight = nn.Parameter(torch.zeros(3, 4))
    with pytest.raises(itgen.InputError, match="listed twice"):
        itgen.SGLD([weight, alias(weight)], lr=1.0, noise_std=0.1)


def test_parameters_may_lie_side_by_side_in_one_buffer():
    for parts in (torch.zeros(3, 4).unbind(0), torch.zeros(3, 4).unbind(1)):
        optimizer = itgen.SGLD(map(nn.Parameter, parts), lr=1.0, noise_std=0.1)
        optimizer.step()
        assert optimizer.steps == 1


def test_a_warning_is_given_once_and_survives_a_resume():
    accountant = train(make_accountant(), 2)
    with pytest.warns(UserWarning, match="look out") as caught:
        accountant.optimizer.release.warn("look out")
        accountant.optimizer.release.warn("look out")
    assert len(caught) == 1
    resumed = make_accountant()
    resumed.model.load_state_dict(accountant.model.state_dict())
    resumed.optimizer.load_state_dict(accountant.optimizer.state_dict())
    assert resumed.report().warnings == ("look out",)
    assert "WARNING: look out" in str(resumed.report())


def test_a_ledger_opens_without_a_column_that_came_later():
    accountant = train(make_accountant(clip_norm=1.0), 3)
    expected, state = accountant.bounds(), accountant.optimizer.state_dict()
    del state["ledger"]["columns"]["weighted_examples"]
    accountant.optimizer.load_state_dict(state)
    report = train(accountant, 0).report()
    assert "incoherence" in report.unavailable
    assert report.bounds["certificate"] == expected["certificate"]


def test_a_resume_still_pays_for_the_search():
    picked, resumed = train(make_accountant(candidates=1000), 2), make_accountant()
    resumed.model.load_state_dict(picked.model.state_dict())
    resumed.optimizer.load_state_dict(picked.optimizer.state_dict())
    assert resumed.report() == picked.report()
    assert "1,000 candidates" in resumed.report().unavailable["folds"]


def test_class_weights_that_were_counted_on_the_training_rows_are_warned_of():
    counts = blobs().tensors[1].bincount()
    with pytest.warns(UserWarning, match="balance the training rows exactly"):
        make_accountant(class_weights=1 / counts)
    assert not make_accountant(class_weights=1 / (counts + 1)).report().warnings
