"""The two kinds of information in a table, and the figures there that look like contradictions."""

from collections.abc import Sequence

from itgen.report.parts import Column
from itgen.report.rows import BoundRow
from itgen.report.text import table_bound

_INFORMATION = {
    "mutual_information": Column("Mutual information (nats)", short="MI (nats)"),
    "cmi": Column("CMI (nats)"),
}


def _kinds(rows: Sequence[BoundRow]) -> list[str]:
    return [kind for kind in _INFORMATION if any(row.information_kind == kind for row in rows)]


def information_columns(rows: Sequence[BoundRow]) -> list[Column]:
    """Each kind has a column of its own, since their nats cannot be compared."""
    return [_INFORMATION[kind] for kind in _kinds(rows)]


def information_cells(row: BoundRow, rows: Sequence[BoundRow]) -> list[str]:
    nats = {row.information_kind: row.information_nats}
    return [table_bound(nats.get(kind)) for kind in _kinds(rows)]


def on_estimated_risk(rows: Sequence[BoundRow]) -> list[str]:
    text = (
        "An estimated risk can be smaller than the bound on the gap beside it, and that is no "
        "contradiction. Mutual information also limits the risk directly, through the binary KL "
        "divergence from the training error. That second limit is much tighter when the training "
        "error is small, and the estimated risk uses whichever is tighter. It is no guarantee, "
        "since it rests on a measured training error where the proof has the average one."
    )
    return [text] * any(row.information_kind == "mutual_information" for row in rows)


def on_measured_gap(rows: Sequence[BoundRow]) -> list[str]:
    text = (
        "The measured gap is above some of these bounds. They limit an average over training sets, "
        "while this is one run, and its test error has a sampling error of its own."
    )
    return [text] * any((row.measured_gap or 0) > (row.expected_gap or 0) for row in rows)


def on_cmi(rows: Sequence[BoundRow]) -> list[str]:
    conditional = [row for row in rows if row.information_kind == "cmi"]
    if not conditional:
        return []
    text = (
        "Conditional mutual information (CMI) counts only what the model reveals about which of "
        "two given examples it was trained on. That is never more than the mutual information "
        "(MI) with the training set, and a bound needs only a quarter as many nats of CMI to reach "
        "the same gap. So compare the two kinds by their gaps, and not by their nats."
    )
    if conditional[0].information_floor is not None:
        text += (
            " The information floor is a lower limit on the mutual information alone, so CMI nats "
            "below the floor are no contradiction."
        )
    return [text]
