"""Copies of a row that are not equal to it as a whole, and fields that repeat by nature."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import Subset, TensorDataset

from itgen import InputError
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.core.guards import check_repeats, check_shared_rows, row_marks
from itgen.core.guards.generators import Generators
from tests.core.test_rows_and_start import Lazy

_draw = functools.partial(torch.randint, generator=torch.Generator().manual_seed(0))
X = torch.randn(200, 24, generator=torch.Generator().manual_seed(1))
Y, BITS, TOKENS = _draw(2, (200,)), _draw(2, (200, 40)), _draw(1000, (200, 64))
LENGTHS, STATES = _draw(20, 64, (200,)), _draw(30, (200,))
MASKS = (torch.arange(64) < LENGTHS[:, None]).long()
_SEEDS = itertools.count()
TEXTS = [f"a sentence that has the number {k} in it" for k in range(200)]


def warnings_of(read, grouping=None):
    return check_repeats(Examples(Lazy(read)), grouping)


@pytest.mark.parametrize(
    "row",
    [
        lambda k, i: {"x": X[k], "index": i, "labels": Y[k]},
        lambda k, i: {"x": X[k, :2], "name": f"row-{i}", "labels": X[k, 3]},
        lambda k, i: {"x": X[k], "weight": i / 7.1, "labels": Y[k]},
        lambda k, i: {"x": BITS[k], "copy": i // 50, "labels": Y[k]},
        lambda k, i: {"text": TEXTS[k], "index": i, "labels": Y[k]},
        lambda k, i: ((TOKENS[k] * MASKS[k], MASKS[k], i), Y[k]),
    ],
)
def test_copies_are_counted_though_each_has_a_field_of_its_own(row):
    assert "150 of the 200" in warnings_of(lambda i: row(i % 50, i))[0]
    assert not warnings_of(lambda i: row(i, i))


def test_copies_with_an_index_are_found_in_tensors_and_allowed_within_a_group():
    copies = torch.arange(200) % 50
    data = TensorDataset(X[copies], Y[copies], torch.arange(200))
    examples = Examples(data, collate_fn=lambda rows: torch.utils.data.default_collate(rows)[:2])
    assert "150 of the 200" in check_repeats(examples)[0]
    assert not check_repeats(examples, Grouping.of(copies, 200))


@pytest.mark.parametrize(
    "row",
    [
        # Here the mask, the positions or the category even tell the label.
        lambda i: ((TOKENS[i], MASKS[i], torch.arange(64) * MASKS[i]), LENGTHS[i] // 32),
        lambda i: ((X[i, 0], F.one_hot(STATES[i], 30)), STATES[i] % 2),
        lambda i: ((i, F.one_hot(STATES[i], 30)), Y[i]),
        lambda i: ((X[i], BITS[STATES[i]]), STATES[i] % 2),
        lambda i: ((X[i], X[STATES[i]]), Y[i]),
        lambda i: ((X[i], X[STATES[i]]), X[i, 0]),
        lambda i: ((X[i], f"class {STATES[i]}"), STATES[i]),
        lambda i: ((TEXTS[i], i), F.one_hot(STATES[i], 30) * 0.9 + 0.1 / 30),
    ],
)
def test_fields_that_repeat_by_nature_raise_no_alarm(row):
    assert not warnings_of(row)


class Jitter:
    def __init__(self):
        self.generators = {"noise": np.random.RandomState(0)}

    def __call__(self):
        return self.generators["noise"].normal()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "slack"),
    [
        (np.random.default_rng(0).normal, 0),
        (random.Random(0).random, 0),
        (functools.partial(torch.randn, 24, generator=torch.Generator()), 0),
        (Jitter(), 0),
        # Where the draws cannot be repeated, the count is an estimate.
        (lambda: 0.01 * torch.from_numpy(np.random.default_rng(next(_SEEDS)).normal(size=24)), 5),
    ],
)
def test_copies_are_found_behind_a_generator_of_the_dataset(noise, slack):
    warning = warnings_of(lambda i: (X[i % 50] + noise(), Y[i % 50]))[0]
    assert 150 - slack <= int(warning.partition(" of the 200")[0]) <= 150
    assert not warnings_of(lambda i: (X[i] + noise(), Y[i]))


def test_seeded_generators_repeat_themselves_and_then_go_on_as_before():
    generators, draws = Generators(jitter := Jitter()), []
    for seed in (1, 1, 2):
        with generators.seeded(seed):
            draws.append(jitter())
    assert draws[0] == draws[1] != draws[2]
    assert jitter() == Jitter()()


def test_rows_that_two_sets_share_are_counted():
    def shared(seen, certified):
        return check_shared_rows(seen, Examples(certified), learner="the start")

    indexed = Lazy(lambda i: ((X[i % 170], i), Y[i % 170]))
    first = Examples(Subset(indexed, range(100)))
    assert "30 of the 100 certified" in shared(first, Subset(indexed, range(100, 200)))[0]
    assert not shared(first, Subset(indexed, range(100, 170)))
    marks = row_marks(Examples(TensorDataset(X[:100].double(), Y[:100])))
    assert "10 of the 110 certified" in shared(marks, TensorDataset(X[90:], Y[90:]))[0]
    assert not shared(marks, TensorDataset(X[100:], Y[100:]))


@pytest.mark.parametrize("in_a_dict", [True, False])
def test_a_dataset_that_refills_one_object_is_refused(in_a_dict):
    class Refilling(torch.utils.data.Dataset):
        def __init__(self):
            self.row, self.buffer = {}, X[0].clone()

        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            self.row.update(input=X[index], labels=Y[index])
            return self.row if in_a_dict else (self.buffer.copy_(X[index]), Y[index])

    with pytest.raises(InputError, match="return a new object"):
        check_repeats(Examples(Refilling()))
