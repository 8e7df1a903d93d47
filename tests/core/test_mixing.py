"""A model that mixes examples is refused, whichever rows, sizes or steps bring it out."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import itgen
from itgen import InputError
from itgen.core.evaluated_loss import ZERO_ONE
from itgen.core.evaluation import example_losses
from itgen.core.examples import Examples
from itgen.core.guards import check_examples_stay_apart
from itgen.core.ranks import Ranks
from itgen.sgld.gradients import engine
from tests.helpers import (
    Apply,
    blobs,
    flat,
    looped_gradients,
    make_accountant,
    mlp,
    run_python,
    train,
)


@pytest.fixture
def frequent_checks(monkeypatch):
    monkeypatch.setattr(engine, "_CHUNKS_FOR_EACH_CHECK", 2)


def texts(lengths):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 30, (len(lengths), 12), generator=generator)
    return tokens * (torch.arange(12) < torch.tensor(lengths)[:, None]), tokens[:, 0] % 3


class Text(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.body = nn.Embedding(30, 4, padding_idx=0), nn.Linear(4, 3), body
        self.double()

    def forward(self, x):
        return self.head(self.body(self.embed, x))


@pytest.mark.slow
@pytest.mark.parametrize(("usual", "odd"), [(12, 3), (5, 12)])
@pytest.mark.parametrize("wrap", [lambda data: data, list])
def test_one_row_of_another_length_shows_padding_to_the_longest(usual, odd, wrap):
    data = TensorDataset(*texts([usual] * 313 + [odd] + [usual] * 86))
    model = Text(lambda embed, x: embed(x[:, : (x != 0).sum(1).max()]).mean(1))
    with pytest.raises(InputError, match="depends on the others"):
        train(make_accountant(model, wrap(data), sampling="uniform", batch_size=4), 1)


@pytest.mark.slow
@pytest.mark.parametrize("detour", ["index", "index_select", "split"])
def test_a_model_that_sorts_its_batch_gets_each_examples_own_factor(detour):
    def body(embed, x):
        order = (x != 0).sum(1).argsort(descending=True, stable=True)
        summed, back = embed(x[order]).sum(1), order.argsort()
        if detour == "split":
            return torch.stack([summed[i] for i in back.tolist()])
        return summed[back] if detour == "index" else summed.index_select(0, back)

    inputs, targets = texts([12] * 20 + [2, 7, 12, 4] * 3)
    accountant = make_accountant(Text(body), TensorDataset(inputs, targets), clip_norm=0.5)
    accountant.backward(next(accountant.batches(1)))
    rows = looped_gradients(accountant.model, inputs, targets)
    expected = (rows * (0.5 / rows.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)
    gradient = flat(p.grad for p in accountant.model.parameters())
    torch.testing.assert_close(gradient, expected, rtol=1e-5, atol=1e-9)


def test_picking_each_rows_last_position_stays_in_one_pass():
    model = Text(lambda embed, x: embed(x)[torch.arange(len(x)), (x != 0).sum(1) - 1])
    data = TensorDataset(*texts([3, 12, 7] * 5))
    assert make_accountant(model, data, clip_norm=1).gradient_path == "one_pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0) if len(x) > 40 else x,
        lambda x: x * (torch.arange(len(x)) < 55)[:, None],
        lambda x: F.dropout(x, 0.5) + 0.1 * x[torch.randperm(len(x))],
        lambda x: x + x[torch.rand(len(x)).argsort()],
        lambda x: x + x.flip(0) if torch.rand(()) < 0.1 else x,
        lambda x: x + x.flip(0) if random.random() < 0.3 else x,
    ],
)
def test_mixing_in_large_batches_or_at_random_is_refused_before_any_step(function):
    accountant = make_accountant(mlp(Apply(function, only_training=True)))
    with pytest.raises(InputError, match="depends on the others"):
        train(accountant, 1)
    assert accountant.optimizer.steps == 0


def test_a_spot_check_in_training_withdraws_all_bounds(frequent_checks):
    accountant = train(make_accountant(mlp(layer := Apply(lambda x: x, only_training=True))), 2)
    layer.function = lambda x: x - x.mean(0)
    with pytest.raises(InputError, match="depends on the others"):
        train(accountant, 4)
    report = accountant.report()
    assert not report.bounds
    assert "depends on the others" in report.unavailable["certificate"]


def test_a_spot_check_finds_gradients_that_mix_behind_right_outputs(frequent_checks):
    def mix(x, strength=0):
        return x + (x.mean(0) - x.mean(0).detach()) * strength

    # The graph stays the same, since a new one has its order checked before any step.
    accountant = train(make_accountant(mlp(layer := Apply(mix)), clip_norm=1), 2)
    layer.function = lambda x: mix(x, strength=5)
    with pytest.raises(InputError, match="differs from its gradient alone"):
        train(accountant, 4)
    assert set(accountant.bounds()) == {"gradient_norm"}


def test_a_spot_check_in_evaluation_withdraws_all_bounds():
    accountant = train(make_accountant(mlp(layer := Apply(lambda x: x))), 2)
    layer.function = lambda x: x - x.mean(0)
    with pytest.raises(InputError, match="depends on the others"):
        accountant.report()
    assert not accountant.bounds(evaluate=False)


def test_an_evaluated_loss_that_ranks_the_batch_is_refused():
    ranks = itgen.EvaluatedLoss(lambda o, t: o[:, 0].argsort().argsort() / 60, low=0, high=1)
    with pytest.raises(InputError, match="depends on the others"):
        make_accountant(evaluated_loss=ranks).report()


@pytest.mark.slow
def test_spot_checks_change_no_number_and_refuse_no_sound_run(monkeypatch):
    def run(interval):
        monkeypatch.setattr(engine, "_CHUNKS_FOR_EACH_CHECK", interval)
        model = mlp(nn.ReLU(), nn.Dropout(0.3), dtype=torch.float32)
        accountant = train(make_accountant(model, blobs(dtype=torch.float32), clip_norm=1), 8)
        return accountant.report(), flat(model.parameters()).tolist(), torch.rand(()).item()

    assert run(1) == run(10**9)


def test_evaluation_turns_dropout_off():
    accountant = train(make_accountant(mlp(nn.Dropout(0.9))), 5)
    inputs, targets = blobs().tensors
    wrong = copy.deepcopy(accountant.model).eval()(inputs).argmax(1) != targets
    assert accountant.report().train_error == wrong.sum().item() / 60
    assert accountant.model.training
    losses = example_losses(accountant.model, Examples(blobs()), ZERO_ONE, 7, Ranks())
    assert (losses.dtype, losses.tolist()) == (np.float64, wrong.tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "coin",
    [
        lambda x: torch.randn(()) > 0,
        lambda x: np.random.rand() > 0.5,  # noqa: NPY002
        lambda x: random.random() > 0.5,
        lambda x: F.dropout(torch.ones(len(x), 1), 0.5) > 0,
        lambda x: (F.dropout(torch.ones(len(x), 1), 0.5) > 0) ^ (torch.rand(()) > 0.5),
        lambda x: torch.from_numpy(np.random.rand(len(x), 1) > 0.5),  # noqa: NPY002
    ],
)
def test_a_model_that_is_random_in_evaluation_draws_for_each_example(coin):
    model = nn.Sequential(nn.Linear(4, 1), Apply(lambda x: x.tanh() + 4.0 * coin(x) - 2)).double()
    data = TensorDataset(blobs(300).tensors[0], torch.ones(300).double())
    accountant = make_accountant(model, data, loss_fn=F.binary_cross_entropy_with_logits)
    error = accountant.evaluate()
    assert abs(error - 0.5) < 4 * 0.5 / 300**0.5  # One draw for all would give 0 or 1.
    assert accountant.evaluate() == error


def test_a_generator_of_the_models_own_is_refused():
    layer = Apply(lambda x: x if layer.generator.random() < 0.999 else -x)
    layer.generator = np.random.default_rng(0)
    with pytest.raises(InputError, match=r"own random generator '1\.generator'"):
        make_accountant(mlp(layer)).evaluate()


ON_TWO_RANKS = """
import sys, torch.distributed as dist
from itgen import InputError
from itgen.sgld.gradients import engine
from tests.helpers import Apply, make_accountant, mlp, train

rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
engine._CHUNKS_FOR_EACH_CHECK = 2
for action in (lambda accountant: train(accountant, 4), lambda accountant: accountant.report()):
    accountant = train(make_accountant(mlp(layer := Apply(lambda x: x))), 4)
    assert "certificate" in accountant.bounds()
    if rank:
        layer.function = lambda x: x - x.mean(0)
    try:
        action(accountant)
    except InputError:
        print("refused", len(accountant.bounds(evaluate=False)))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_spot_check_that_fails_on_one_rank_stops_both(tmp_path):
    def start(rank):
        return run_python("-c", ON_TWO_RANKS, rank, (tmp_path / "meeting").as_uri())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(start, range(2))) == ["refused 0\n" * 2] * 2


@pytest.mark.slow
def test_a_loss_that_is_fitted_down_to_rounding_is_not_taken_for_mixing(frequent_checks):
    torch.manual_seed(0)
    inputs = torch.randn(100, 5)
    data = TensorDataset(inputs, 1000 * inputs @ torch.randn(5, 1))
    accountant = make_accountant(nn.Linear(5, 1), data, {"noise_std": 1e-2}, loss_fn=F.mse_loss)
    assert train(accountant, 50).optimizer.steps == 50


def test_outputs_may_have_another_form_in_training():
    heads = Apply(lambda x: (x, 2 * x), only_training=True)
    model = nn.Sequential(mlp(), heads)
    accountant = make_accountant(model, loss_fn=lambda o, t: F.cross_entropy(o[1], t), clip_norm=1)
    assert "certificate" in train(accountant, 1).bounds()


@pytest.mark.parametrize("field", ["logits", "prediction"])
def test_mixing_is_seen_in_a_plain_objects_attributes(field):
    model = nn.Sequential(mlp(), Apply(lambda x: SimpleNamespace(**{field: x - x.mean(0)})))
    with pytest.raises(InputError, match="batch"):
        check_examples_stay_apart(model, Examples(blobs()), next(model.parameters()))


class Merging(nn.Linear):
    """Adds its adapter to its weight for evaluation, as loralib's layers do."""

    def __init__(self, merges):
        super().__init__(4, 3, dtype=torch.float64)
        self.adapter, self.merges = nn.Parameter(torch.zeros_like(self.weight)), merges
        self.merged = False

    def train(self, mode=True):
        if self.merges and mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight + self.adapter * (not self.merged), self.bias)


def test_a_layer_that_merges_its_weights_for_evaluation_is_refused_and_left_as_it_was():
    model = Merging(merges=True)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match="merge_weights=False"):
        make_accountant(model, blobs(40))
    loader = torch.utils.data.DataLoader(blobs(120), 8)
    with pytest.raises(InputError, match="merge_weights=False"):
        itgen.Certifier(model, torch.optim.SGD(model.parameters(), 0.1), loader, steps=1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and not model.merged
    make_accountant(Merging(merges=False), blobs(40))


def test_a_draw_by_another_thread_does_not_change_the_run():
    def weights(disturbed):
        calls = []

        def layer(x):
            calls.append(None)
            if len(calls) == disturbed:
                random.random()
            return x

        accountant = train(make_accountant(mlp(Apply(layer)), blobs(12)), 1)
        return flat(accountant.model.parameters()), accountant.gradient_path, len(calls)

    expected, path, count = weights(0)
    for call in range(1, count + 1):
        found = weights(call)
        assert torch.equal(found[0], expected) and found[1] == path
