import json
import re

import pytest

RISK = "bounds.certificate.risk"


@pytest.fixture
def three(edited):
    def build(sgld, pacbayes, held_out):
        risks = {"sgld": sgld, "pacbayes": pacbayes, "held-out": held_out}
        return [edited(part, {RISK: risk}) for part, risk in risks.items()]

    return build


def quotes(page):
    return re.findall(r"<blockquote>(.*?)</blockquote>", page.html)


def test_the_pick_is_rounded_up_and_pays_for_all_three(three, words):
    page = words(*three(0.12301, 0.2, 0.3))
    assert (
        "SGLD gives the tightest guarantee: with probability 85%, an error of at most 12.4%"
        in page.text
    )
    assert "holds by itself with probability 95%" in page.text
    (quote,) = quotes(page)
    assert "at least 85%" in quote and "at most 12.4%" in quote and "tightest of 3" in quote
    assert "--delta=0.0166" in page.text


def test_the_advised_delta_gives_95_percent(edited, words):
    changes = {"delta": 0.0166, "bounds.certificate.delta": 0.0166}
    page = words(*(edited(part, changes) for part in ("sgld", "pacbayes", "held-out")))
    assert "at least 95.02%" in quotes(page)[0]
    assert "--delta" not in page.text


def test_pacbayes_is_quoted_for_a_drawn_classifier_with_its_own_n(three, words):
    paths = three(0.3, 0.1, 0.2)
    result = json.loads((paths[1] / "result.json").read_text())
    assert result["n"] < result["data"]["train_size"]
    (quote,) = quotes(words(*paths))
    assert "drawn at random from the PAC-Bayes posterior" in quote
    assert f"from {result['n']} training examples" in quote


def test_a_winning_baseline_names_its_test_rows_and_the_best_without_them(three, words):
    page = words(*three(0.3, 0.2, 0.1))
    assert "from 120 held-out examples" in quotes(page)[0]
    assert "needs no test rows is that of PAC-Bayes, at most 20.0%" in page.text


def test_one_run_keeps_its_own_confidence_even_if_named_twice(edited, words):
    path = edited("sgld", {RISK: 0.2, "candidates": 7})
    (quote,) = quotes(words(path, path / ".." / "sgld"))
    assert "at least 95%" in quote and "union" not in quote
    assert "search over 7 configurations" in quote


@pytest.mark.parametrize(
    "changes", [{"data.sha256": "0" * 64}, {"data.classes": ["a", "b"]}], ids=str
)
def test_runs_on_other_data_are_ranked_apart_and_paid_for_together(edited, words, changes):
    page = words(edited("sgld", changes), edited("pacbayes"))
    assert "not comparable: they differ in their data." in page.text
    assert "tightest guarantee" not in page.text and "card best" not in page.html
    assert ["at least 90%" in quote and "one of 2" in quote for quote in quotes(page)] == [True] * 2
    stored = json.loads(page.files["bounds.json"])
    assert stored["comparable"] is False
    assert [row["rank"] for row in stored["bounds"] if row["bound"] == "certificate"] == [1, 1]


@pytest.mark.parametrize(
    ("changes", "what", "probability"),
    [
        ({"seed": 1}, "splits", 90),
        ({"data.test_size": 7}, "splits", 90),
        ({"delta": 0.2, "bounds.certificate.delta": 0.2}, "δ", 75),
    ],
)
def test_other_splits_are_ranked_but_not_as_methods(edited, words, changes, what, probability):
    page = words(edited("pacbayes", {RISK: 0.3}), edited("sgld", changes | {RISK: 0.2}))
    assert f"SGLD gives the tightest guarantee: with probability {probability}%" in page.text
    assert f"not comparable: they differ in their {what}." in page.text
    assert json.loads(page.files["bounds.json"])["comparable"] is False


def test_no_winner_once_the_deltas_reach_one(edited, words):
    changes = {"delta": 0.5, "bounds.certificate.delta": 0.5}
    page = words(edited("sgld", changes), edited("pacbayes", changes))
    assert "No winner can be named" in page.text
    assert "the tightest" not in page.text.lower() and "hold together" not in page.text


def test_a_vacuous_certificate_is_not_for_quoting(edited, words):
    page = words(edited("sgld", {RISK: 1.0, "bounds.certificate.vacuous": True}))
    assert "every certificate here is vacuous" in page.text
    assert not quotes(page)


def test_a_certificate_that_a_constant_would_match_says_so(edited, words):
    constant = {"commonest_class_error": 0.2}
    page = words(edited("sgld", constant | {RISK: 0.2}))
    assert "No better than always predicting the commonest class, which errs on 20" in page.text
    assert "commonest" in page.cards["verdict"]
    assert "No better than" not in words(edited("held-out", constant | {RISK: 0.19})).text


def test_an_older_result_is_compared_with_guessing(edited, words):
    older = {"commonest_class_error": ...}
    assert "No better than guessing" in words(edited("sgld", older | {RISK: 0.5})).text
    assert "guessing" not in words(edited("held-out", older | {RISK: 0.49})).text


def test_a_run_without_a_certificate_still_counts_in_the_pick(edited, words):
    lost = edited("sgld", {"bounds.certificate": ..., "unavailable.certificate": "needs folds"})
    page = words(lost, edited("pacbayes"))
    assert "no certificate needs folds." in page.text
    assert "at least 90%" in quotes(page)[0]
    assert "no run here has a certificate" in words(lost).text


def test_a_warning_comes_before_the_sentence_to_quote_and_reaches_the_tables(edited, words):
    page = words(edited("sgld", {"data.warnings": ["Half of the rows are copies."]}))
    assert page.text.index("Half of the rows") < page.text.index("A sentence to quote")
    assert b"Half of the rows" in page.files["bounds.tex"]


def test_a_result_older_than_its_config_is_flagged(edited, words):
    assert "being extended to 8 steps" in words(edited("sgld", {"steps": 4})).text
