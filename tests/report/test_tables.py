import csv
import html
import io
import json
import re
from decimal import Decimal

import pytest

from itgen.report.text import as_latex, confidence, percent_bound, visible

pytestmark = pytest.mark.slow

NASTY = "=1+1 <i>$a_b$ 5% #&{}~^\\end{table} | [x](y) *z* é 温\x1b\u202e\n"


def csv_rows(content):
    return list(csv.DictReader(io.StringIO(content.decode())))


def test_csv_and_json_hold_every_bound_exactly_and_keep_the_kinds_apart(report):
    rows = json.loads((report.out / "bounds.json").read_text())["bounds"]
    flat = csv_rows((report.out / "bounds.csv").read_bytes())
    stored = {}
    for part in ("sgld", "pacbayes", "held-out"):
        result = json.loads((report.out / part / "result.json").read_text())
        for name in (*result["bounds"], *result["estimates"], *result["unavailable"]):
            stored[result["method"], name] = (result["bounds"] | result["estimates"]).get(name, {})
    assert [(row["method"], row["bound"]) for row in rows] == list(stored)
    for row, line, bound in zip(rows, flat, stored.values(), strict=True):
        certified = bound.get("kind") == "certificate"
        expected = {
            "certified_risk": bound.get("risk") if certified else None,
            "estimated_risk": None if certified else bound.get("risk"),
            "expected_gap": bound.get("gap") if "kind" in bound else None,
            "estimated_gap": None if "kind" in bound else bound.get("gap"),
            "information_nats": bound.get("information"),
            "delta": bound.get("delta"),
        }
        assert {key: row[key] for key in expected} == expected
        assert {key: float(line[key]) if line[key] else None for key in expected} == expected


def test_the_vote_and_the_baseline_have_their_own_errors_and_n(edited, words):
    page = words(edited("pacbayes", {"vote_test_error": 0.4321}), edited("held-out"))
    rows = {(r["method"], r["bound"]): r for r in csv_rows(page.files["bounds.csv"])}
    assert rows["pacbayes", "vote"]["test_error"] == "0.4321"
    assert rows["pacbayes", "certificate"]["test_error"] != "0.4321"
    assert rows["held_out", "certificate"]["n"] == "120"


def test_a_vacuous_bound_is_marked_rounded_up_and_not_capped(edited, words):
    page = words(edited("sgld", {"bounds.pensia.gap": 7.08001, "bounds.pensia.vacuous": True}))
    assert "vacuous 7.081" in page.text
    assert rb"7.081\rlap{$^\dagger$}" in page.files["bounds.tex"]
    assert csv_rows(page.files["bounds.csv"])[0]["expected_gap"] == "7.08001"


def test_an_unavailable_bound_has_its_reason_everywhere(edited, words):
    page = words(edited("sgld", {"bounds.pensia": ..., "unavailable.pensia": "needs clipping"}))
    assert "Pensia et al. needs clipping" in page.text
    assert all(b"needs clipping" in content for content in page.files.values())
    assert "needs clipping" in page.cards["bounds"]


@pytest.fixture
def hostile(edited, words):
    changes = {"bounds.certificate.conditions": NASTY, "data.warnings": [NASTY], "data.name": NASTY}
    return words(edited("sgld", changes, name="[$_&%#{"), edited("sgld", name="b"))


def test_users_text_stays_text(hostile):
    shown = NASTY[:-3] + "<U+001B><U+202E><U+000A>"
    assert hostile.text.count(shown) >= 3 and "i" not in hostile.tags
    assert "SGLD ([$_&%#{)" in hostile.text and "SGLD (b)" in hostile.text
    assert "'" + shown in [row["conditions"] for row in csv_rows(hostile.files["bounds.csv"])]
    assert NASTY in [r["conditions"] for r in json.loads(hostile.files["bounds.json"])["bounds"]]
    card = re.sub("</?(pre|strong)>", "", hostile.cards["bounds"])
    assert shown in html.unescape(card) and not set("<*[]$\\_") & set(card)
    tex = hostile.files["bounds.tex"].decode("ascii")
    assert tex.count("\\end{table}") == tex.count("\\begin{table}")


def test_each_table_has_the_measured_gap(edited, words):
    page = words(edited("sgld", {"train_error": 0.125, "test_error": 0.1}))
    for table in ("certificates", "estimates", "gaps"):
        assert "−0.0250" in page.html.partition(f'id="table-{table}"')[2].partition("</table>")[0]
    rows = [row for row in csv_rows(page.files["bounds.csv"]) if row["kind"]]
    assert {float(row["measured_gap"]) for row in rows} == {0.1 - 0.125}


def test_mutual_information_and_cmi_never_share_a_column(edited, words):
    page = words(
        edited("sgld", {"bounds.pensia.information": 77, "bounds.haghifam.information": 3})
    )
    assert re.search(r'"Mutual information \(nats\)"[^>]*>77<', page.html)
    assert re.search(r'"CMI \(nats\)"[^>]*>3<', page.html)
    assert "An estimated risk can be smaller than the bound on the gap" in page.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a_b & 5%", r"a\_b \& 5\%"),
        ("a--b", "a-{}-b"),
        ("Zürich", r"Z\"{u}rich"),
        ("[1]", "{[}1{]}"),
    ],
)
def test_latex_escapes(text, expected):
    assert as_latex(text) == expected


def test_undecodable_file_names_are_spelled_out():
    assert visible("a\udcffb") == "a<U+DCFF>b"


@pytest.mark.parametrize(
    ("risk", "text"),
    [(0.25, "25.0%"), (0.25001, "25.1%"), (0.07, "7%"), (0.9991, "100%"), (1.234e-5, "0.00124%")],
)
def test_percentages_are_bounds_too(risk, text):
    assert percent_bound(risk) == text


def test_confidence_is_exact():
    assert confidence([0.05] * 3) == 85
    assert confidence([1e-12]) == Decimal("99.9999999999")
    assert confidence([0.6, 0.6]) == 0
    assert confidence([0.05 / 3]) == Decimal("98.333")
    assert confidence([1e-300]) < 100
