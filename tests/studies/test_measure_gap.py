import random
import signal

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_info

from itgen import SGLD, InputError
from itgen.report import write_report
from itgen.runs import RunFolder, StoppedError
from itgen.studies import RunsFailedError, Snapshot, measure_gap

pytestmark = pytest.mark.slow

INPUTS = np.random.default_rng(0).normal(size=(240, 5))
LABELS = (INPUTS[:, 0] + np.random.default_rng(1).normal(size=240) > 0) * 1


def study(train, inputs=INPUTS, labels=LABELS, **options):
    options = {"n": 20, "supersamples": 2, "splits": 3, "progress": False} | options
    return measure_gap(train, inputs, labels, **options)


class Tree:
    """Counts its calls, and does `event` at the given ones."""

    def __init__(self, at=(), event=None, depth=None):
        self.at, self.event, self.depth, self.seeds = at, event, depth, []

    def __call__(self, inputs, labels, seed):
        self.seeds.append(seed)
        if len(self.seeds) in self.at:
            self.event()
        return DecisionTreeClassifier(max_depth=self.depth, random_state=seed).fit(inputs, labels)


def test_tables_with_text_labels_give_what_arrays_do():
    frame = pd.DataFrame(INPUTS, index=range(240, 0, -1), columns=list("abcde"))
    words = pd.Series(np.array(["no", "yes"])[LABELS], index=frame.index)
    expected = study(Tree())
    assert expected.measured_gap.mean > 0.2
    assert study(Tree(), frame, words).to_dict() == expected.to_dict()
    assert study(Tree(), INPUTS.tolist(), LABELS.tolist()).to_dict() == expected.to_dict()


def test_the_learner_gets_one_member_of_each_pair_and_a_seed_of_its_own():
    seen = {}

    def train(rows, labels, seed):
        seen[seed] = rows
        return lambda new: new % 2

    study(train, np.arange(240), splits=20)
    assert len(seen) == 40
    members = np.array(list(seen.values())[:20]).T
    assert [len(set(pair)) for pair in members] == [2] * 20 and len(np.unique(members)) == 40


def test_results_do_not_depend_on_the_workers_or_the_backend():
    def careless(inputs, labels, seed):
        """Draws from every global generator, and never seeds one."""
        assert torch.get_num_threads() == 1 == max(x["num_threads"] for x in threadpool_info())
        noisy = inputs + np.random.normal(size=inputs.shape) * random.random()  # noqa: NPY002
        model = torch.nn.Sequential(torch.nn.Linear(5, 2), torch.nn.Dropout(0.3))
        for _ in range(3):
            model.zero_grad()
            outputs = model(torch.tensor(noisy).float())
            torch.nn.functional.cross_entropy(outputs, torch.tensor(labels)).backward()
            model[0].weight.data -= model[0].weight.grad
        return model

    state = torch.get_rng_state()
    alone = study(careless).to_dict()
    assert torch.equal(state, torch.get_rng_state())
    assert study(careless, workers=2).to_dict() == alone
    with joblib.parallel_config(backend="threading"):
        assert study(careless, workers=3).to_dict() == alone
    assert study(careless, seed=1).to_dict() != alone


def test_a_backend_that_returns_only_lists_works_too():
    class Lists(joblib.parallel.ThreadingBackend):
        supports_return_generator = False

    with joblib.parallel_config(backend=Lists(nesting_level=0)):
        assert study(Tree(), workers=2).to_dict() == study(Tree()).to_dict()


def test_runs_are_shared_out_among_the_devices():
    given = []

    def train(inputs, labels, seed, device):
        given.append(device)
        return Tree()(inputs, labels, seed)

    study(train, devices=["cpu:0", "cpu:1"])
    assert sorted(given) == ["cpu:0"] * 3 + ["cpu:1"] * 3


def test_a_failed_run_leaves_no_estimate_until_a_resume_repeats_it(tmp_path):
    options = {"out": tmp_path, "settings": {"depth": None}}
    with pytest.raises(RunsFailedError, match="1 of 6 runs failed and 5 finished") as caught:
        study(Tree(at=[2], event=lambda: 1 / 0), **options)
    assert "supersample 0, split 1" in str(caught.value) and len(caught.value.failures) == 1
    assert "ZeroDivisionError" in (tmp_path / "failures.txt").read_text()
    assert not (tmp_path / "result.json").exists()
    assert study(again := Tree(), resume=True, **options).to_dict() == study(Tree()).to_dict()
    assert len(again.seeds) == 1 and not (tmp_path / "failures.txt").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_finished_runs(tmp_path, number):
    handler, options = signal.getsignal(number), {"out": tmp_path, "settings": {}}
    with pytest.raises(StoppedError, match="3 of 6") as caught:
        study(Tree(at=[4], event=lambda: signal.raise_signal(number)), **options)
    assert caught.value.signal_number == number and signal.getsignal(number) == handler
    assert study(rest := Tree(), resume=True, **options).to_dict() == study(Tree()).to_dict()
    assert len(rest.seeds) == 3


def test_a_resume_may_add_runs_and_change_nothing_else(tmp_path):
    study(Tree(), out=tmp_path)
    before = (tmp_path / "result.json").read_bytes()
    for train, options, message in [
        (Tree(), {"resume": False}, "already holds"),
        (Tree(depth=1), {}, "does not repeat a run"),
        (Tree(), {"labels": 1 - LABELS}, "other data"),
        (Tree(), {"n": 21}, "n=20, not 21"),
        (Tree(), {"splits": 2}, "splits=3, not 2"),
        (Tree(), {"settings": {"depth": 1}}, "settings=None"),
        (Tree(depth=1), {"splits": 9}, "does not repeat a run"),
    ]:
        with pytest.raises(InputError, match=message):
            study(train, **{"out": tmp_path, "resume": True} | options)
    assert (tmp_path / "result.json").read_bytes() == before
    larger = study(Tree(), out=tmp_path, resume=True, supersamples=3, splits=4)
    assert larger.to_dict() == study(Tree(), supersamples=3, splits=4).to_dict()
    assert RunFolder(tmp_path).result()["measured_gap"]["mean"] == larger.measured_gap.mean


def test_a_study_made_in_python_has_a_report_unless_it_is_damaged(tmp_path):
    result = study(Tree(), out=tmp_path, n=100)
    page = write_report([tmp_path], tmp_path).read_text()
    assert f"{abs(result.measured_gap.mean):.4f}" in page and "supersamples share rows" in page
    stored = tmp_path / "result.json"
    stored.write_text(stored.read_text().replace('"measured_gap"', '"lost"'))
    with pytest.raises(InputError, match="lacks 'measured_gap'"):
        write_report([tmp_path], tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"supersamples": 1}, "too few for an interval"),
        ({"splits": 1}, "too few for an estimate"),
        ({"n": 121}, "needs 242 rows, and the data has 240"),
        ({"labels": LABELS[1:]}, "240 rows and targets 239"),
        ({"labels": INPUTS[:, 0]}, "class labels"),
        ({"devices": ["cpu"]}, "keyword argument `device`"),
        ({"resume": True}, "needs out"),
        ({"train": DecisionTreeClassifier()}, "function of"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        study(**{"train": Tree()} | options)


@pytest.mark.parametrize(
    ("predictor", "message"),
    [
        (None, "must return a predictor"),
        (lambda rows: rows[:, 0], "no label"),
        (lambda rows: ["yes"] * len(rows), "no label"),
        (lambda rows: rows[:, :2] * np.nan, "NaN"),
        (lambda rows: [0], "shape"),
    ],
)
def test_what_is_no_prediction_is_not_counted_as_an_error(predictor, message):
    with pytest.raises(RunsFailedError, match=f"5 of 6 runs failed.*{message}"):
        study(lambda inputs, labels, seed: predictor)


@pytest.mark.parametrize("memories", [0, 1, 3])
def test_a_learner_that_remembers_earlier_runs_is_warned_of(memories, recwarn):
    """Three memories in turn are what three workers with a global model amount to."""
    coins, kept = np.random.default_rng(2).integers(2, size=800), [{} for _ in range(memories)]

    def memorize(rows, labels, seed):
        kept.append(known := kept.pop(0) if memories else {})
        known.update(zip(rows, labels, strict=True))
        return lambda new: np.array([known.get(row, 0) for row in new])

    result = study(memorize, np.arange(800), coins, n=200, splits=10)
    assert (result.measured_gap.high < 0.45) == bool(memories)
    assert ["not separate" in text for text in result.warnings] == [True] * bool(memories)
    assert [str(x.message) for x in recwarn] == list(result.warnings)


def test_copies_in_the_pool_are_warned_of(tmp_path):
    copies = np.arange(240) % 30
    with pytest.warns(UserWarning, match="rows of a supersample equal an earlier row"):
        result = study(Tree(), INPUTS[copies], LABELS[copies], out=tmp_path / "study")
    assert result.warnings[0] in (tmp_path / "study" / "result.json").read_text()


def test_shuffled_targets_and_a_column_of_groups_are_warned_of():
    frame = pd.DataFrame(INPUTS, columns=list("abcde")).assign(patient_id=np.arange(240) // 4)
    with pytest.warns(UserWarning):
        found = study(Tree(), frame, pd.Series(LABELS)[::-1]).warnings
    assert len(found) == 2 and "targets" in found[0] and "keep one row of each" in found[1]


@pytest.mark.parametrize("collected", [False, True])
def test_a_bound_that_the_measured_gap_refutes_is_warned_of(collected):
    def steps(rows, labels):
        weights = torch.zeros(400, requires_grad=True)
        optimizer = SGLD([weights], lr=lambda t: t - 1, noise_std=1e-3, max_grad_norm=1, seed=0)
        for step in (1, 2):
            weights.grad = -(2.0 * labels - 1) @ rows
            optimizer.step()
            report = optimizer.report(n=len(rows))
            yield Snapshot(step=step, predictor=lambda x: (x @ weights > 0).long(), report=report)

    def train(rows, labels, seed):
        yield from list(steps(rows, labels)) if collected else steps(rows, labels)

    torch.manual_seed(0)
    found = study(train, torch.randn(400, 400), torch.randint(2, (400,)), n=50, supersamples=4)
    assert ["At step 1 the measured gap" in text for text in found.warnings] == [True] * collected


@pytest.mark.parametrize("coding", [(-1, 1), (4, 9), (1, 2)])
def test_a_predictor_that_codes_the_labels_otherwise_is_warned_of(coding):
    labels = np.array(coding)[LABELS]
    assert not study(Tree(), labels=labels).warnings
    with pytest.warns(UserWarning, match="none of the targets"):
        found = study(lambda x, y, seed: Tree()(x, y == coding[1], seed), labels=labels)
    assert "TOO LOW" in found.warnings[0]


def test_scores_for_labels_that_are_text_come_with_the_order_that_is_assumed():
    def scoring(inputs, labels, seed):
        return Tree()(inputs, labels, seed).predict_proba

    assert not study(scoring).warnings
    with pytest.warns(UserWarning, match="order that begins 'high', 'low'"):
        study(scoring, labels=np.array(["low", "high"])[LABELS])


def test_a_kept_model_that_learns_only_once_is_warned_of():
    coins, known = np.random.default_rng(2).integers(2, size=1000), {}

    def once(rows, labels, seed):
        known.update({} if known else zip(rows, labels, strict=True))
        return lambda new: np.array([known.get(row, 0) for row in new])

    with pytest.warns(UserWarning, match="not separate"):
        study(once, np.arange(1000), coins, n=100, supersamples=5, splits=30)


@pytest.mark.parametrize(
    ("rule", "labels", "warned"),
    [
        (lambda x: x > 0, LABELS, True),
        (lambda x: x > 9, LABELS, False),
        (lambda x: x > 0, INPUTS[:, 0] > 0, False),
    ],
)
def test_runs_that_ignore_their_rows_are_warned_of(rule, labels, warned, recwarn):
    found = study(lambda x, y, seed: lambda new: rule(new[:, 0]), labels=labels, splits=5)
    assert ["predict the same" in text for text in found.warnings] == [True] * warned
    assert not study(
        lambda x, y, seed: lambda new: rule(new[:, 0]), labels=labels, splits=4
    ).warnings
