"""The formulas against networks whose weights, biases too, are really drawn."""

import numpy as np
import pytest
import torch

from itgen.core.streams import stream
from itgen.errors import InputError
from itgen.pacbayes import SignNetwork, evaluate, predict
from itgen.pacbayes.posteriors.base import Draws, Embedded
from itgen.pacbayes.posteriors.sign.aggregation import pattern_chances, sign_patterns
from itgen.pacbayes.posteriors.sign.argmax import chance_right

NETWORKS = 60_000
ROW = np.array([[0.15, -0.1]])
KINDS = {
    "linear": {},
    "linear without bias": {"bias": False},
    "linear, 4 classes": {"classes": 4},
    "one layer": {"hidden": [3]},
    "one layer without bias": {"hidden": [3], "bias": False},
    "one wide layer": {"hidden": [14]},
    "one layer, 3 classes": {"hidden": [3], "classes": 3},
    "tree": {"hidden": [2, 3], "posterior": "tree"},
    "tree, 3 classes": {"hidden": [2, 3], "posterior": "tree", "classes": 3},
    "shared": {"hidden": [2, 3]},
    "shared, 3 layers and 3 classes": {"hidden": [2, 3, 2], "classes": 3},
}


def network(**options):
    model = SignNetwork(2, **options).double()
    generator = torch.Generator().manual_seed(5)
    with torch.no_grad():
        for k, layer in enumerate(model.layers):
            layer.mean.normal_(0, 2.5 if k else 0.7, generator=generator)
    return model


def drawn_classes(model, count=NETWORKS):
    """The predictions for ROW, by `count` networks with weights of their own."""
    rng = np.random.default_rng(0)
    means = [layer.mean.detach().numpy() for layer in model.layers]

    def outputs(k, units):
        if k == 0:
            below = np.repeat(model.input_scale * ROW, count, 0)
        elif model.posterior == "tree" and len(units) > 1 and k < len(means) - 1:
            return np.hstack([outputs(k, [unit]) for unit in units])
        else:
            below = np.where(outputs(k - 1, range(len(means[k - 1]))) > 0, 1.0, -1.0)
        if model.bias:
            below = np.hstack([below, np.ones((count, 1))])
        weights = means[k][list(units)] + rng.standard_normal((count, len(units), below.shape[1]))
        return np.einsum("nuh,nh->nu", weights, below)

    last = outputs(len(means) - 1, range(len(means[-1])))
    return (last[:, 0] > 0).astype(int) if model.binary else last.argmax(1)


def training_loss(model, label, rows, samples=2):
    batch = Embedded(torch.tensor(ROW).repeat(rows, 1), torch.full((rows,), label))
    loss = model.training_loss(aggregation="auto", samples=samples)
    return loss(batch, Draws(stream(0, "test"), rows, slice(None)), 0, []).mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_errors_and_predictions_are_those_of_drawn_networks(kind):
    model = network(**KINDS[kind])
    shares = np.bincount(drawn_classes(model), minlength=len(model.classes)) / NETWORKS
    label = int(shares.argmax())
    assert shares[label] < 0.97
    errors = evaluate(model, (ROW, [label]), draws=NETWORKS)
    assert errors.gibbs == pytest.approx(1 - shares[label], abs=0.01)
    assert errors.vote == 0
    assert (errors.draws is not None) == model.sampled
    loss = training_loss(model, label, 20_000 if model.sampled else 1)
    assert loss.item() == pytest.approx(1 - shares[label], abs=0.01)
    predicted = predict(model, ROW.repeat(15_000, 0), seed=0)
    np.testing.assert_allclose(
        np.bincount(predicted, minlength=len(shares)) / 15_000, shares, atol=0.017
    )


def test_tree_and_shared_differ_where_units_read_one_coin():
    errors = {}
    for posterior in ("tree", "shared"):
        model = SignNetwork(2, [1, 3], posterior=posterior, bias=False).double()
        with torch.no_grad():
            model.layers[0].mean.copy_(torch.tensor([[0.5, 0]]))
            model.layers[1].mean.fill_(20)
            model.layers[2].mean.fill_(20)
        errors[posterior] = evaluate(model, (ROW, [1]), draws=NETWORKS).gibbs
        assert errors[posterior] == pytest.approx(1 - drawn_classes(model).mean(), abs=0.01)
    p = errors["shared"]
    assert errors["tree"] == pytest.approx(3 * p**2 - 2 * p**3, abs=0.01)


def test_the_sampled_gradient_for_several_classes_is_unbiased():
    model = network(hidden=[2], classes=3)
    training_loss(model, 0, 30_000).backward()
    u, v = model.layers[1].standardized(torch.float64)
    right = chance_right(sign_patterns(2, u) @ u.T + v, torch.zeros(4).long(), tolerance=1e-10)
    loss = 1 - pattern_chances(model._signs.first_means(torch.tensor(ROW))) @ right
    weights = [layer.mean for layer in model.layers]
    for weight, exact in zip(weights, torch.autograd.grad(loss.sum(), weights), strict=True):
        assert exact.abs().max() > 0.02
        torch.testing.assert_close(weight.grad, exact, atol=0.003, rtol=0)


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"hidden": [10, 10, 10], "posterior": "tree"}, [100, 10, 1, 1]),
        ({"hidden": [2, 3, 5], "posterior": "tree", "classes": 4}, [15, 5, 1, 1]),
        ({"hidden": [2, 3, 5]}, [1, 1, 1, 1]),
    ],
)
def test_kl_counts_every_gaussian_weight_once_for_each_copy(options, copies):
    model = network(**options)
    normal = torch.distributions.Normal
    expected = sum(
        count * torch.distributions.kl_divergence(normal(x.mean, 1), normal(x.prior, 1)).sum()
        for count, x in zip(copies, model.layers, strict=True)
    )
    assert model.layers[0].mean.shape[1] == 3
    assert model.kl().item() == pytest.approx(expected.item())


@pytest.mark.parametrize("classes", [2, 3])
def test_an_all_zero_row_is_an_error_for_a_linear_model_without_bias(classes):
    errors = evaluate(network(bias=False, classes=classes), (np.zeros((2, 2)), [0, 1]))
    assert (errors.gibbs, errors.vote) == (1, 1)


def test_an_all_zero_row_gives_signs_of_minus_one_without_bias():
    model = network(hidden=[3], bias=False)
    margin = -model.layers[1].mean.sum() / 3**0.5
    error = evaluate(model, (np.zeros((1, 2)), [0])).gibbs
    assert error == pytest.approx(torch.special.ndtr(margin).item())


@pytest.mark.parametrize(
    "classes", [(0, 1), (-1, 1), (False, True), ("no", "yes"), ("=1+1", 2.5)], ids=str
)
def test_labels_of_any_type_give_the_same_error_and_come_back(classes):
    x = np.array([[3.0, 0], [-3, 0], [1, 1]])
    labels = [classes[k] for k in (1, 0, 0)]
    assert evaluate(network(classes=classes), (x, labels)) == evaluate(network(), (x, [1, 0, 0]))
    positions = predict(network(), x, vote=True, seed=0)
    predicted = predict(network(classes=classes), x, vote=True, seed=0)
    assert predicted.tolist() == [classes[k] for k in positions]


def test_a_column_of_labels_does_not_broadcast():
    x, y = np.eye(2), torch.tensor([1, 0])
    assert evaluate(network(), (x, y[:, None])) == evaluate(network(), (x, y))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((np.eye(2), [-1, 1]), r"classes=\(-1, 1\)"),
        ((np.eye(2), [0, 1, 1]), "one length"),
        ((np.eye(2), np.eye(2)), "labels must be shaped"),
        ((np.eye(3), [0, 1, 1]), "reads 2 features"),
        ((np.ones(2), [0, 1]), "inputs must be shaped"),
        ((np.full((1, 2), np.nan), [0]), "NaN"),
        ((np.eye(2), [0, 1], [7, 7]), "occurs twice"),
        ((np.zeros((0, 2)), []), "at least 1"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    with pytest.raises(InputError, match=message):
        evaluate(network(), rows)


@pytest.mark.parametrize("classes", [1, ["only"], [1, 1]], ids=str)
def test_one_class_is_refused(classes):
    with pytest.raises(InputError, match="classes must"):
        SignNetwork(2, classes=classes)
