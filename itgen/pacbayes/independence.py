"""Whether a prior and its feature map are independent of the rows that are to be certified."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from itgen.core import guards, provenance
from itgen.core.checksums import digest
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.core.guards.probes import PROBE_ROWS, Reading
from itgen.core.guards.randomness import steadied
from itgen.core.guards.start import weights_in_use
from itgen.core.torch_streams import seeded_globals
from itgen.data import Rows
from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError, warn
from itgen.pacbayes.feature_map import check_rows_stay_apart, knows_labels
from itgen.pacbayes.posteriors.base import Posterior, prior_sums, set_by_hand
from itgen.pacbayes.records import is_dataset

_SPLIT = (
    "Split the rows at random (whole groups, if they come in groups), train it on one part, and "
    "certify on the others. If it never saw these rows or their groups, set independent_prior=True"
)
_ENCODED = (
    "The dataset computes its rows with a network, which itgen cannot check. If it was trained or "
    f"picked on any of these rows, THE BOUNDS DO NOT HOLD. {_SPLIT}."
)
_CHANGED = (
    "the {} gives other outputs than at first for the same weights and rows, so something that is "
    "not registered with it has changed, such as a layer in a plain list, or a tensor or number in "
    "an attribute or a closure. The certificate does not pay for what that learned from these "
    "rows; keep it fixed"
)
_AUGMENTED = (
    "The dataset changes its rows at random, as augmentation does. Each row was read once, so the "
    "certificate is for rows that are changed in the same way. Turn that off for plain rows."
)


class Independence:
    """The checks of a learner's rows against its model, and the warnings that they gave.

    Attributes:
        vouched: the user's word that neither the prior nor the feature map saw these rows.
        ids_follow_content: so that an edited row has another id. A user's own ids are their word.
    """

    def __init__(
        self, inputs: Tensor, targets: np.ndarray, ids: np.ndarray | None, *, vouched: bool
    ) -> None:
        if not isinstance(vouched, bool):
            raise InputError(f"independent_prior must be True or False; got {vouched!r}")
        self._inputs, self._targets, self._ids = inputs, targets, ids
        self.vouched, self.ids_follow_content = vouched, False
        self.warnings: list[str] = []
        self._examples = _examples(inputs, targets)
        self._checked: object = None
        self._first: tuple[object, Reading] | None = None

    def check_repeats(self, model: Posterior, rows: Any, grouping: Grouping | None) -> None:
        found = dataset_repeats(model, rows, grouping)
        self.warnings += map(warn, found or guards.check_repeats(self._examples, grouping))
        if not self.vouched and not isinstance(rows, Rows) and is_dataset(rows):
            with seeded_globals(0, "trial"), weights_in_use() as used:
                Examples(rows).row(0)
            if used:
                self._warn(_ENCODED)

    def check(self, model: Posterior) -> None:
        """Refuse or warn. The costly checks run again only if the model's past has changed."""
        check_unseen(model, self._ids)
        if model.origin.augmented:
            self._warn(_AUGMENTED)
        weights = [t for t in model.feature_map.state_dict().values() if isinstance(t, Tensor)]
        state = (id(model.feature_map), digest(weights), prior_sums(model), list(model.sketches))
        if not isinstance(model.feature_map, nn.Identity):
            if state != self._checked:
                self._check_map(model)
            rows = self._inputs[self._examples.varied_rows(PROBE_ROWS)]
            with steadied(0, model.device):
                self._check_same("feature map", state[:2], lambda: model.embed(rows))
        if state == self._checked:
            return
        self._check_copies(model)
        self._check_positions(model)
        marks = np.array(model.origin.marks, np.int64)
        shared = guards.check_shared_rows(marks, self._examples, learner="the prior")
        for message in (*model.origin.repeats, *shared):
            self._warn(message)
        if set_by_hand(model) and not self.vouched:
            self._warn(
                "The prior's weights were set by hand. If they were trained or picked on any of "
                f"these rows, by any optimizer, THE BOUNDS DO NOT HOLD. {_SPLIT}."
            )
        self._checked = state

    def grounds(self, model: Posterior) -> str:
        """Why the prior counts as independent of the rows, for a bound's conditions."""
        parts = ["prior"] * set_by_hand(model)
        if not (isinstance(model.feature_map, nn.Identity) or model.origin.told):
            parts.append("feature map")
        known = [f"the prior saw {len(model.seen):,} other rows"] * bool(model.seen.size)
        if self.vouched:
            known.append("by the user's word, no prior or feature map saw these rows")
            return ", and ".join(known)
        if not known and "prior" not in parts:
            known.append("the prior was drawn without any data")
        unknown = [f"it is assumed that the {part} never saw these rows" for part in parts]
        return ", and ".join(known + unknown)

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(warn(message))

    @torch.no_grad()
    def _check_same(self, name: str, weights: object, run: Callable[[], Any]) -> None:
        """Refuse if `run` gives other results than it did at first with these `weights`."""
        reading = Reading.of(run())
        if self._first is None or self._first[0] != weights:
            self._first = weights, reading
        elif self._first[1].differs(reading):
            raise InputError(_CHANGED.format(name))

    def _check_copies(self, model: Posterior) -> None:
        ids = self._ids
        if ids is None or all(np.isin(ids, sketch.cleared).all() for sketch in model.sketches):
            return
        values = Values([self._inputs.cpu().float().numpy()])
        _, ruled_out = compare_rows(model.sketches, values, ids, prior="the prior")
        if self.ids_follow_content and not (ruled_out or self.vouched):
            raise InputError(
                "itgen cannot rule out that the prior saw some of these rows in another form (with "
                "other columns, units, rounding or labels), which would make the certificate "
                "false. If it saw none of them, pass independent_prior=True"
            )

    def _check_positions(self, model: Posterior) -> None:
        """Ids that are only positions fit any rows, such as those from another model's split."""
        ids, left = self._ids, model.origin.left_marks
        if ids is None or not left or (own := np.isin(input_marks(self._inputs), left)).all():
            return
        sketches = [
            dataclasses.replace(sketch, cleared=ids[own | ~np.isin(ids, sketch.cleared)])
            for sketch in model.sketches
        ]
        values = Values([self._inputs.cpu().float().numpy()])
        if not (compare_rows(sketches, values, ids, prior="the prior")[1] or self.vouched):
            self._warn(
                "These rows have the ids of those that learn_prior left for this model, but other "
                "inputs. If they come from another split, the prior may have seen them, and THE "
                "BOUNDS DO NOT HOLD. Pass the rows that learn_prior returned for this model; or, "
                "if the prior saw none of these, set independent_prior=True."
            )

    def _check_map(self, model: Posterior) -> None:
        check_rows_stay_apart(model, self._examples)
        if self.vouched or model.origin.told:
            return
        if model.origin.trained_map or provenance.was_trained([*model.feature_map.parameters()]):
            raise InputError(
                "itgen trained the weights of this feature map, perhaps on these very rows, which "
                f"would make the certificate false. {_SPLIT}, or give model.exclude the ids of the "
                "rows that it saw"
            )
        if knows_labels(model, self._inputs, self._targets):
            self._warn(
                "The feature map tells these rows' labels better than random weights do. If it was "
                "trained or picked on any of these rows, by any optimizer, THE BOUNDS DO NOT HOLD. "
                f"{_SPLIT}."
            )


def _examples(inputs: Tensor, targets: np.ndarray) -> Examples:
    return Examples(TensorDataset(inputs, torch.from_numpy(targets)))


def input_marks(table: Tensor) -> np.ndarray:
    return guards.row_marks(_examples(table, np.zeros(len(table), np.int64)))


def dataset_repeats(model: Posterior, rows: Any, grouping: Grouping | None) -> list[str]:
    """The checks of a dataset. Once it is read, nothing shows its fields or augmentation."""
    if isinstance(rows, Rows) or not is_dataset(rows):
        return []
    examples = Examples(rows, collate_fn=getattr(model, "collate_fn", None))
    leaks = guards.check_targets_stay_out(examples, examples.collate_fn)
    return guards.check_repeats(examples, grouping) + leaks


def table_repeats(table: Tensor, targets: np.ndarray, grouping: Grouping | None) -> list[str]:
    return guards.check_repeats(_examples(table, targets), grouping)


def note_prior_rows(
    model: Posterior, table: Tensor, targets: np.ndarray, repeats: list[str]
) -> None:
    """Keep what a learner needs to tell of copies of the rows that trained the prior."""
    origin = model.origin
    origin.marks = [*origin.marks, *guards.row_marks(_examples(table, targets)).tolist()]
    origin.repeats = [*origin.repeats, *repeats]


def compare_rows(
    sketches: Sequence[Sketch], values: Values, ids: np.ndarray, *, prior: str
) -> tuple[list[Sketch], bool]:
    """Refuse edited copies of the rows in `sketches`, among the first rows of `values`.

    Returns the sketches with these `ids` cleared, and whether such copies are ruled out.
    """
    compared, ruled_out = [], True
    for sketch in sketches:
        if len(rows := np.flatnonzero(~np.isin(ids, sketch.cleared))):
            if count := sketch.copies(values, rows):
                raise InputError(
                    f"{prior} saw about {count:,} of these {len(ids):,} rows, before their columns "
                    "or labels were changed, so they can't be certified: use rows that it never "
                    "saw, or learn a new prior on a part of these"
                )
            ruled_out = ruled_out and sketch.rules_out(values, rows)
        compared.append(dataclasses.replace(sketch, cleared=np.union1d(sketch.cleared, ids)))
    return compared, ruled_out


def check_unseen(model: Posterior, ids: np.ndarray | None) -> None:
    """Refuse rows that the prior or the feature map saw, or may have seen."""
    if not model.seen.size:
        return
    if ids is None:
        raise InputError(
            "the prior was learned, so the certified rows need ids to show that it never saw "
            "them: pass the rows that learn_prior returned, or (inputs, labels, ids)"
        )
    if count := int(np.isin(ids, model.seen).sum()):
        raise InputError(
            f"the prior or the feature map saw {count:,} of these {len(ids):,} rows, so they "
            "can't be certified: pass only rows that neither saw"
        )
