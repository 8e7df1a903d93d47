import sys

import pytest
import torch

from itgen.errors import InputError
from itgen.models import ModelConfig, build_network

SOURCE = """
from torch import nn

number = 3

def build(input_shape, classes):
    return nn.Linear(input_shape[0], classes)

body = nn.LayerNorm(5)

def shared(input_shape, classes):
    return nn.Sequential(body, nn.LazyLinear(classes))

def lazy(input_shape, classes):
    return nn.Sequential(nn.Dropout(), nn.LazyLinear(classes))

def one_logit(input_shape, classes):
    return nn.Linear(input_shape[0], 1)

def other_inputs(input_shape, classes):
    return nn.Linear(784, classes)

def no_arguments():
    return nn.Linear(1, 1)

def nothing(input_shape, classes):
    pass

def broken(input_shape, classes):
    raise TypeError("the user's own")
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "own_networks.py").write_text(SOURCE)
    (tmp_path / "needy_networks.py").write_text("import not_installed_anywhere")
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("own_networks", None)


def build(factory, seed=0):
    return build_network(ModelConfig(factory=factory), input_shape=(5,), classes=3, seed=seed)


def test_a_factory_in_the_current_folder_is_found_and_seeded():
    path = list(sys.path)
    weight = build("own_networks:build").weight
    assert weight.shape == (3, 5)
    assert torch.equal(build("own_networks:build").weight, weight)
    assert not torch.equal(build("own_networks:build", seed=1).weight, weight)
    assert sys.path == path


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("absent_networks:build", "no module 'absent_networks'"),
        ("needy_networks:build", "no module 'not_installed_anywhere'"),
        ("own_networks:absent", "has no 'absent'"),
        ("own_networks:number", "must be a function"),
        ("own_networks:no_arguments", r"no_arguments\(input_shape, classes\)"),
        ("own_networks:nothing", "returned NoneType"),
    ],
)
def test_a_bad_factory_is_refused(factory, message):
    with pytest.raises(InputError, match=message):
        build(factory)


@pytest.mark.parametrize(
    ("name", "cause"), [("one_logit", r"gave \(2, 1\)"), ("other_inputs", "784")]
)
def test_a_network_that_does_not_fit_the_data_is_refused(name, cause):
    with pytest.raises(InputError, match=rf"shaped \(5,\) to 3 logits.*{cause}"):
        build(f"own_networks:{name}")


def test_a_layer_that_the_factory_keeps_is_not_trained():
    first = build("own_networks:shared")
    start = first[0].weight.detach().clone()
    first[0].weight.data += 1
    assert torch.equal(build("own_networks:shared")[0].weight, start)


def test_lazy_layers_get_their_weights_from_the_seed():
    first, second = build("own_networks:lazy"), build("own_networks:lazy")
    assert torch.equal(first[1].weight, second[1].weight)
    assert first[0].training


def test_an_error_inside_the_factory_is_not_disguised():
    with pytest.raises(TypeError, match="the user's own"):
        build("own_networks:broken")
