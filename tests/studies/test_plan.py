import json
import math
import shlex

import pytest

from itgen import InputError
from itgen.cli import main
from itgen.runs import load_config, run_sgld
from itgen.studies import plan_training

SMALL = {"data.train_size": 200, "sgld.steps": 8, "trainer.progress": False}
SIZES = {"plan.parameters": 100, "data.train_size": 1000, "sgld.lr": 0.5, "sgld.steps": 10}


def plan(*settings):
    return plan_training(load_config(*settings))


def tightest(report):
    return min(bound.gap for bound in report.bounds.values())


def test_known_values_need_no_data():
    sgld = {"steps": 500, "batch_size": 600, "lr": 0.5, "noise_std": 0.0025}
    bounds = plan({"plan.parameters": 25450, "data.train_size": 60000, "sgld": sgld}).report.bounds
    found = [bounds[name].information for name in ("pensia", "per_example", "subsampled")]
    assert found == pytest.approx([6016244.126, 16666.66667, 176.0650751], rel=1e-4)


def test_the_noise_is_that_of_the_closed_form():
    # At full batches I = T·η²/(2nσ²), and the gap is √(I/(2n)).
    found = plan(SIZES, {"sgld.noise_std": 1, "plan.gap": 0.05}).changes["sgld.noise_std"]
    assert found == pytest.approx(0.5 * math.sqrt(10) / (2 * 1000 * 0.05), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sgld", "name", "quantity", "amount"),
    [
        ({"sampling": "full"}, "per_example", "gap", 0.05),
        ({"batch_size": 20, "lr": {"kind": "cosine", "start": 5}}, "subsampled", "information", 3),
        ({"sampling": "shuffle", "batch_size": 30}, "individual", "gap", 0.1),
    ],
)
def test_a_budget_in_the_place_of_the_noise_is_met_when_trained(
    tmp_path, sgld, name, quantity, amount
):
    config = load_config(
        SMALL, {"sgld": sgld, "sgld.noise_std": {"kind": "budget", quantity: amount}}
    )
    trained = run_sgld(config, tmp_path).result()["bounds"][name][quantity]
    assert 0.9999 * amount < trained <= amount


@pytest.mark.parametrize("solve", ["noise", "steps"])
def test_what_is_solved_for_does_not_follow_the_poisson_batches(solve):
    sparse = {"sgld.sampling": "poisson", "sgld.batch_size": 1, "sgld.noise_std": 0.05}
    settings = (SIZES, sparse, {"plan.gap": 0.5, "plan.solve": solve})
    changes = [plan(*settings, {"seed": seed}).changes for seed in range(3)]
    assert changes[0] == changes[1] == changes[2]
    with pytest.raises(InputError, match="'individual'"):
        plan(*settings, {"plan.bound": "individual"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        ["--plan.gap=0.2", "--sgld.inverse_temperature=100"],
        ["--plan.gap=0.5", "--plan.solve=steps"],
        ["--plan.gap=0.35", "--plan.solve=steps", "--sgld.lr={kind: cosine, start: 1, floor: 0.1}"],
    ],
)
def test_the_printed_options_give_the_planned_run(capsys, given):
    base = ["plan", "--data.train_size=200", "--sgld.steps=8", *(x for x in given if "sgld" in x)]

    def bounds(*words):
        assert main([*words, "--plan.json=true"]) == 0
        return json.loads(capsys.readouterr().out)["bounds"]

    assert main([*base, *given]) == 0
    options = shlex.split(capsys.readouterr().out.partition("train with:\n")[2].splitlines()[0])
    assert bounds(*base, *options) == bounds(*base, *given)
    assert bounds(*base, *options) != bounds(*base)


@pytest.mark.parametrize("budget", [0.4, 1.5])
def test_one_more_step_would_break_the_budget(budget):
    """The default noise follows the number of steps, so the plan has to hold it."""
    found = plan(SMALL, {"plan.gap": budget, "plan.solve": "steps"})
    steps = found.changes["sgld.steps"]
    longer = plan(SMALL, found.changes, {"sgld.steps": steps + 1})
    assert steps != 8 and tightest(found.report) <= budget < tightest(longer.report)


def test_the_convex_schedule_comes_with_its_conditions(capsys):
    words = [
        "--plan.radius=3",
        "--plan.lipschitz=2",
        "--plan.sub_gaussian=0.5",
        "--sgld.steps=1000",
    ]
    words += ["--plan.parameters=20", "--data.train_size=1000000", "--sgld.batch_size=1"]
    assert main(["plan", *words, "--sgld.lr=1", "--sgld.noise_std=1"]) == 0
    text = capsys.readouterr().out
    assert "lr 0.0507767 and noise_std 0.0212132" in text and "at most 0.3545" in text
    assert "convex, Lipschitz" in text


def test_a_picked_config_is_told_that_these_bounds_do_not_cover_it():
    assert "picked from 4" in str(plan(SIZES, {"sgld.noise_std": 1, "candidates": 4}).report)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plan.gap": 0}, "above 0"),
        ({"plan.gap": 1e-30}, "no noise gives"),
        ({"plan.gap": 0.1, "sgld.clip_norm": None}, "without clipping"),
        ({"plan": {"gap": 0.1, "bound": "folds"}}, "not known before"),
        ({"plan": {"gap": 0.1, "bound": "folds", "solve": "steps"}}, "choose one of"),
        ({"plan": {"gap": 1e-6, "solve": "steps"}}, "one step already gives"),
        ({"plan": {"gap": 1, "solve": "steps"}, "sgld.noise_std": 0}, "one step already gives inf"),
        ({"plan": {"gap": 1, "solve": "steps"}, "sgld.noise_std": 100}, "no limit on the steps"),
        ({"plan": {"gap": 1, "information": 1}}, "only one"),
        ({"plan.solve": "steps"}, "need a budget"),
        ({"plan.radius": 1}, "plan.lipschitz and plan.sub_gaussian"),
        ({"sgld.lr": None}, "also give"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused(monkeypatch, settings, message):
    monkeypatch.setattr("itgen.studies.plan.MOST_STEPS", 200)
    with pytest.raises(InputError, match=message):
        plan(SIZES, {"sgld.noise_std": 0.01}, settings)


@pytest.mark.parametrize(("steps", "budget"), [(300, 50), (None, 1000)])
def test_solving_for_steps_holds_a_default_rate_too(steps, budget):
    given = {"sgld.steps": steps, "data.train_size": 200}
    found = plan(given, {"plan.information": budget, "plan.solve": "steps"})
    reached = plan(given, found.changes).report.bounds["subsampled"].information
    assert 0.9 * budget < reached <= budget
