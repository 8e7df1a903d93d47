import warnings

import numpy as np
import pytest
import torch

from itgen import InputError
from itgen.errors import ItgenWarning
from itgen.methods import METHODS
from itgen.methods.probe import passes, take_probe
from itgen.runs import Predictor, load_config, run_sgld
from itgen.runs.fit import fit
from itgen.runs.prepare import prepare
from tests.runs import networks

pytestmark = pytest.mark.slow

WHOLE, FORGETFUL = "tests.runs.networks:whole", "tests.runs.networks:forgetful"


def fitted(rows, factory, method="sgld", **settings):
    config = load_config(rows, {"model.factory": factory}, settings)
    return fit(METHODS[method], config, prepare(config))


@pytest.mark.parametrize("method", ["sgld", "held_out"])
def test_values_that_the_weights_leave_out_are_noticed_at_once_and_on_load(rows, method):
    with pytest.warns(ItgenWarning, match="predict will refuse"):
        run = fitted(rows, FORGETFUL, method)
    assert "persistent buffers" in run.result.warnings[-1]
    with pytest.raises(InputError, match="other outputs than the certified one"):
        Predictor(run, factory=FORGETFUL)


def test_a_factory_is_accepted_until_its_code_changes(rows, tmp_path, monkeypatch):
    config = load_config(rows, {"model.factory": WHOLE, "sgld.independent_start": True})
    result, test = run_sgld(config, tmp_path / "run").result(), prepare(config).split.test
    predictions = Predictor(tmp_path / "run", factory=WHOLE).predict_encoded(test.inputs)
    assert np.mean(predictions != test.targets) == result["test_error"]
    assert result["warnings"] == []
    monkeypatch.setitem(networks.SETTINGS, "sign", 1.01)
    with pytest.raises(InputError, match="code has changed"):
        Predictor(tmp_path / "run", factory=WHOLE)


def test_a_factory_that_draws_from_numpy_is_rebuilt_alike(rows):
    run = fitted(rows, factory := "tests.runs.networks:drawing")
    test = prepare(run.config).split.test
    predictions = Predictor(run, factory=factory).predict_encoded(test.inputs)
    assert np.mean(predictions != test.targets) == run.result.test_error


def test_pretrained_weights_are_warned_of_unless_the_user_vouches_for_them(rows):
    with pytest.warns(ItgenWarning, match="sgld.independent_start=true"):
        (warning,) = fitted(rows, "tests.runs.networks:pretrained").result.warnings
    assert "beat chance" in warning
    vouched = fitted(rows | {"sgld.independent_start": True}, "tests.runs.networks:pretrained")
    assert vouched.result.warnings == () and vouched.result.certificate is not None


def test_the_probe_is_the_same_whatever_the_rows(rows, tmp_path):
    np.savez(
        tmp_path / "other.npz", X=np.sin(np.arange(2400.0)).reshape(200, 12), y=np.arange(200) % 2
    )
    runs = [fitted(rows, None), fitted(rows | {"data.path": tmp_path / "other.npz"}, None)]
    first, second = ([batch for batch, _ in run.stored["model"]["probe"]] for run in runs)
    assert len(first) == 4
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("factory", [None, WHOLE])
def test_a_run_without_a_probe_loads_with_a_warning_if_it_has_a_factory(rows, factory):
    del (run := fitted(rows, factory)).stored["model"]["probe"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Predictor(run, factory=factory)
    assert ["holds no outputs" in str(x.message) for x in caught] == [True] * bool(factory)


def test_a_network_that_refuses_some_rows_or_draws_is_probed_on_what_it_takes():
    class Lookup(torch.nn.Embedding):
        def forward(self, inputs):
            return super().forward(inputs.long()).sum(1) + torch.randn(len(inputs), 2)

    network = Lookup(2, 2)
    probe = take_probe(network, (5,), 0)
    assert 0 < len(probe) < 4 and passes(network, probe)
    assert not passes(Lookup(2, 2), probe)


@pytest.mark.parametrize("vouched", [False, True])
def test_the_held_out_bound_warns_of_pretrained_weights_too(rows, vouched):
    settings = rows | {"sgld.independent_start": vouched}
    warnings = fitted(settings, "tests.runs.networks:pretrained", "held_out").result.warnings
    assert ["HELD-OUT BOUND DOES NOT HOLD" in text for text in warnings] == [True] * (not vouched)
