"""Whether rows keep the groups that a prior was learned with, and whether it saw any of those."""

import numpy as np

from itgen.core.groups import Grouping
from itgen.data import Rows
from itgen.errors import InputError
from itgen.pacbayes.posteriors.base import Posterior


def note_groups(model: Posterior, rest: Rows, *, unseen: bool) -> None:
    """After `learn_prior` has left `rest`. Ids and groups are kept in the order of the ids."""
    if rest.groups is None:
        model.origin.groups_unseen = False
        return
    order = np.argsort(rest.ids)
    model.origin.grouped_ids = rest.ids[order].tolist()
    model.origin.groups, model.origin.groups_unseen = rest.groups[order].tolist(), unseen


def groups_are_unseen(model: Posterior, ids: np.ndarray | None, owners: np.ndarray | None) -> bool:
    """Whether the prior saw no row of these groups. Refuses groups that have been broken up."""
    origin = model.origin
    if ids is None or not origin.grouped_ids:
        return not model.seen.size
    known = np.isin(ids, origin.grouped_ids)
    before = np.array(origin.groups)[np.searchsorted(origin.grouped_ids, ids[known])]
    now = (np.arange(len(ids)) if owners is None else owners)[known]
    pairs = np.unique(np.stack([before, now]), axis=1).shape[1]
    if pairs > len(np.unique(before)):
        raise InputError(
            "learn_prior was told that these rows come in groups, so they are not independent: "
            "pass the rows that it returned as they are, or with groups=rows.groups"
        )
    # A larger group than before may take in rows that the prior saw.
    return origin.groups_unseen and bool(known.all()) and pairs == len(np.unique(now))


def check_groups(
    model: Posterior, ids: np.ndarray | None, grouping: Grouping | None, *, vouched: bool
) -> None:
    unseen = groups_are_unseen(model, ids, None if grouping is None else grouping.owners)
    if not (grouping is None or unseen or vouched):
        raise InputError(
            "the prior was learned, perhaps on other rows of these groups: start from a new "
            "model, and give groups to learn_prior instead; or, if it saw none of them, pass "
            "independent_prior=True"
        )
