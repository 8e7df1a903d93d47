"""A PAC-Bayes model in a run folder, and such a model as the prior of another run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from itgen.data import Encoder, Split
from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError
from itgen.methods.pacbayes_gaussian import rebuild
from itgen.methods.problem import Prepared
from itgen.models import Features
from itgen.pacbayes.extractor import Extractor
from itgen.pacbayes.independence import compare_rows
from itgen.pacbayes.posteriors.base import Posterior
from itgen.pacbayes.posteriors.sign.network import SignNetwork

_FORMAT = 1


def _all_ids(split: Split) -> np.ndarray:
    return np.concatenate([split.train.ids, split.test.ids, split.reserved.ids])


def _dealt_ids(split: Split) -> np.ndarray:
    """The rows that had an equal chance of being trained on. Those of a test file had none."""
    return _all_ids(split) if split.test_dealt else np.append(split.train.ids, split.reserved.ids)


def plain_values(model: Posterior) -> dict[str, Any]:
    extractor = None
    if isinstance(model.feature_map, Extractor):
        extractor = [model.feature_map.input_shape, model.feature_map.channels]
    state = {
        name: value.cpu() if isinstance(value, torch.Tensor) else value
        for name, value in model.state_dict().items()
    }
    return {"format": _FORMAT, "settings": model.settings(), "extractor": extractor, "state": state}


def rows_behind(split: Split) -> dict[str, Any]:
    """What a later run needs in order to use this run's model as its prior."""
    seen = slice(len(split.train) + len(split.reserved))
    return {
        "reserved": torch.from_numpy(split.reserved.ids),
        "pool": torch.from_numpy(_dealt_ids(split)),
        "data": split.fingerprint,
        "sketch": Sketch.of(Values.of_split(split), seen=seen, cleared=_all_ids(split)).to_state(),
    }


def load_network(stored: Mapping[str, Any], factory: str | None = None) -> Posterior:
    """The model that `plain_values` described. No code comes from the run."""
    if stored["format"] > _FORMAT:
        raise InputError(f"this PAC-Bayes model has format {stored['format']}; upgrade itgen")
    if "network" in stored:
        return rebuild(stored, factory)
    extractor = None if stored["extractor"] is None else Extractor(*stored["extractor"])
    model = SignNetwork(**stored["settings"], feature_map=extractor)
    model.to(stored["state"]["stack.0.mean"].dtype).load_state_dict(stored["state"])
    return model


def _own_sketch(stored: dict[str, Any], seen: np.ndarray, split: Split) -> Sketch:
    """An older run kept only ids, and those of its own prior's rows cannot be told from them."""
    pool = stored["pool"].numpy()
    if "sketch" in stored:
        sketch = Sketch.from_state(stored["sketch"])
    elif np.isin(seen, pool).all():
        sketch = Sketch(cleared=pool)
    else:
        return Sketch(cleared=pool[:0])
    same = stored["data"] == split.fingerprint
    return replace(sketch, cleared=np.union1d(sketch.cleared, _all_ids(split))) if same else sketch


def read_transfer(
    run: str,
    stored: Mapping[str, Any],
    prepared: Prepared,
    *,
    independent: bool,
    resumed: bool,
    factory: str | None = None,
) -> Prepared:
    """`prepared` with the predictor that is `stored` in the folder `run` as its prior.

    Args:
        independent: the user's word that it saw none of these rows in another form.
        resumed: a run that began without that word goes on, with a warning.
    """
    split = prepared.split
    source = load_network(stored["model"], factory)
    told = source.origin.told or isinstance(source, SignNetwork)
    source.exclude(stored["model"]["reserved"])
    source.origin.told = told  # These are not the rows that a user's initial weights saw.
    seen, ids = np.union1d(source.seen, source.fitted), _all_ids(split)
    # Dropping rows leaves the rest i.i.d. only if the choice was blind to their content. A run
    # on the digits 1 and 7 saw no 4, so dropping its rows from all ten would change the task.
    blind = stored["model"]["data"] == split.fingerprint
    blind = blind or np.isin(ids, stored["model"]["pool"].numpy()).all()
    if (shared := int(np.isin(ids, seen).sum())) and not blind:
        raise InputError(
            f"the run in {run} saw {shared:,} of these {len(ids):,} rows, and did not pick them at "
            "random from this data, so leaving them out would bias the rest: use a run on "
            "separate rows, or one that drew its training rows from all of these"
        )
    if split.train.groups is not None and (shared or not independent):
        raise InputError(
            f"the run in {run} may have seen rows of these groups, which would make the "
            "certificate false: leave pacbayes.prior_run out, or use a run on other groups and "
            "set pacbayes.independent_prior=true"
        )
    train, test = (rows.take(~np.isin(rows.ids, seen)) for rows in (split.train, split.test))
    if not len(train):
        raise InputError(
            f"the run in {run} saw every one of these training rows, which leaves none to "
            "certify: use a run on other rows, or another seed"
        )

    sketches = [*source.sketches, _own_sketch(stored["model"], seen, split)]
    source.sketches, ruled_out = compare_rows(
        sketches, Values.of_split(split), split.train.ids, prior=f"the run in {run}"
    )
    features = Features.from_state(stored["features"])
    if features.config != prepared.features.config:
        raise InputError(f"the features section must be the same as in {run}")
    names = Encoder.from_dict(stored["encoder"]).feature_names
    if (names, features.input_shape) == (split.feature_names, prepared.features.input_shape):
        prepared = replace(prepared, features=features)
    elif not isinstance(source, SignNetwork):
        raise InputError(
            f"the run in {run} reads other inputs than this data has: its network needs images of "
            "the same shape, or the same columns and categories"
        )
    elif set(names) & set(split.feature_names) and not (
        features.config.whiten or features.backbone
    ):
        source = _reading_columns(source, names, split.feature_names)
    else:
        raise InputError(
            f"the run in {run} reads other inputs than this data has: images need the same shape, "
            "and tables the same column names (all of them, with features.whiten or "
            "features.backbone)"
        )
    if not (ruled_out or independent):
        doubt = (
            f"itgen cannot rule out that the run in {run} saw some of these rows in another form"
        )
        if not resumed:
            raise InputError(
                f"{doubt} (with other columns, units, rounding or labels), which would make the "
                "certificate false. If it saw none of them, set pacbayes.independent_prior=true; "
                "otherwise leave pacbayes.prior_run out"
            )
        warnings = (*split.warnings, f"{doubt}. If it did, the certificate is false.")
        prepared = replace(prepared, split=replace(split, warnings=warnings))
    return replace(prepared, start=source, unseen=(train, test))


def _reading_columns(
    source: SignNetwork, old: tuple[str, ...], new: tuple[str, ...]
) -> SignNetwork:
    """`source` for the features `new`, with weights of 0 for those that it does not know."""
    state = source.state_dict()
    place = {name: k for k, name in enumerate(old)}
    columns = [place.get(name, -1) for name in new] + [len(old)] * source.bias
    for key in ("stack.0.mean", "stack.0.prior"):
        state[key] = torch.nn.functional.pad(state[key], (0, 1))[:, columns]
    settings = source.settings()
    settings["features"] = len(new)
    model = SignNetwork(**settings)
    model.load_state_dict(state)
    return model
