import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

import itgen
from itgen.errors import InputError
from itgen.models import FeaturesConfig, ModelConfig, build_network, fit_features

CONFIGS = [
    ModelConfig(),
    ModelConfig(kind="mlp"),
    ModelConfig(kind="mlp", hidden=[64, 32], activation="tanh", bias=False),
    ModelConfig(kind="cnn"),
    ModelConfig(kind="cnn", hidden=[16], kernel=3, max_pool=[True], norm="channel"),
]


def build(config, shape=(1, 8, 8), classes=10, seed=0):
    return build_network(config, input_shape=shape, classes=classes, seed=seed)


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters())


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 9, 14)])
def test_a_network_starts_undecided_and_has_no_buffer(config, shape):
    network = build(config, shape, classes=3)
    assert torch.equal(network(torch.ones(5, *shape)), torch.zeros(5, 3))
    assert not list(network.buffers())


@pytest.mark.parametrize("config", CONFIGS[1:])
def test_initial_weights_follow_the_seed_alone(config):
    state = torch.get_rng_state()
    first = weights(build(config))
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(3)
    assert torch.equal(weights(build(config)), first)
    assert not torch.equal(weights(build(config, seed=1)), first)


def test_the_sizes_are_those_asked_for():
    assert len(weights(build(ModelConfig(bias=False)))) == 64 * 10
    assert len(weights(build(ModelConfig(kind="mlp", hidden=[7])))) == 65 * 7 + 8 * 10
    cnn = ModelConfig(kind="cnn", hidden=[4, 6], kernel=7)
    assert len(weights(build(cnn))) == 4 * 49 + 6 * 4 * 9 + (6 * 2 * 2 + 1) * 10


@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_the_last_layer_sees_unit_norm_whatever_the_initial_scale(kind):
    inputs = F.normalize(torch.randn(200, 64, generator=torch.Generator().manual_seed(0)))
    small, large = (build(ModelConfig(kind=kind, init_scale=s, bias=False)) for s in (1.0, 8.0))
    hidden = small[:-1](inputs.view(-1, 1, 8, 8))
    assert hidden.norm(dim=1).mean().item() == pytest.approx(1, abs=0.1)
    assert torch.allclose(large[:-1](inputs.view(-1, 1, 8, 8)), hidden, atol=1e-4)
    assert torch.allclose(weights(large), 8 * weights(small))


@pytest.mark.slow
@pytest.mark.parametrize("config", CONFIGS)
def test_the_same_settings_teach_every_kind_the_digits(config):
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images, labels = digits.images[order, None] / 16, torch.tensor(digits.target)[order]
    inputs = fit_features(FeaturesConfig(), images[:50]).transform(images)
    network = build(config)
    optimizer = itgen.SGLD(
        network.parameters(), lr=20, noise_std=0.02, momentum=0.8, average_power=3, seed=0
    )
    train_set = TensorDataset(inputs[50:1050], labels[50:1050])
    accountant = itgen.Accountant(
        network, optimizer, train_set, loss_fn=F.cross_entropy, clip_norm=1.0
    )
    for batch in accountant.batches(steps=40):
        accountant.backward(batch)
        optimizer.step()
    assert accountant.gradient_path == "one_pass"
    assert accountant.evaluate(TensorDataset(inputs[1050:], labels[1050:])) < 0.1


def test_shapes_that_cannot_work_are_refused():
    with pytest.raises(InputError, match=r"needs images.*\(30,\)"):
        build(ModelConfig(kind="cnn"), (30,))
    with pytest.raises(InputError, match="single value"):
        build(ModelConfig(kind="cnn", hidden=[4, 4, 4], norm="channel"))
    with pytest.raises(InputError, match="number of classes"):
        build(ModelConfig(), classes=1)
