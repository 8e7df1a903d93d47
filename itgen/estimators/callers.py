"""What scikit-learn's wrappers around an estimator do to its certificate.

They tell `fit` nothing of themselves, so they are looked for among its callers.
"""

import inspect
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from itgen.config.schema import Config
from itgen.estimators.mixing import mixing_step
from itgen.estimators.steps import LIBRARIES, learns, selects_by_function, single_steps

_LOST_GROUPS = (
    "scikit-learn was given groups, but passes them only to its splitter, so this fit takes the "
    "rows as independent and THE CERTIFICATE DOES NOT HOLD. Put the groups in a column of X and "
    "name it, as in config={'data.group': 'patient'}; or call fit(X, y, groups=groups) yourself."
)
_FITTED_STEPS = (
    "Before this estimator, {} had been fitted on the same rows, so THE CERTIFICATE DOES NOT HOLD. "
    "That is so for any step that learns from the rows, and one that reads y can make it far too "
    "low. Leave out scaling, encoding and imputation, which the estimator does itself. Fit any "
    "other step on other rows, and wrap it in sklearn.frozen.FrozenEstimator."
)
_SELECTOR = (
    "Before this estimator, a ColumnTransformer picks its columns by a function of the rows. If "
    "that reads their values, and not only names and types, THE CERTIFICATE DOES NOT HOLD. Pass a "
    "list of columns, or make_column_selector."
)
_MIXING = (
    "Before this estimator, {} gives a row other values in other company, as a mean, a rank or a "
    "count over the rows does, so THE CERTIFICATE DOES NOT HOLD. Let it treat each row alone. The "
    "estimator does its own scaling, encoding and imputation."
)
_SEARCH = (
    "A search chose these settings among {count} by the same rows, but candidates is {paid}, so "
    "THE CERTIFICATE DOES NOT HOLD. Give the estimator candidates={count}, which costs little."
)
_OWN_ROWS = (
    "{} picks or labels the rows by the estimator's own predictions, so they are no longer "
    "independent examples, and THE CERTIFICATE DOES NOT HOLD. Use certify_held_out on other rows."
)
_OWN_RULE = (
    "{} predicts by a rule of its own, and THE CERTIFICATE IS NOT ABOUT IT, only about the "
    "estimator inside. To certify the wrapper, use certify_held_out on other rows."
)
_MEDDLING = {
    "SelfTrainingClassifier": _OWN_ROWS,
    "RANSACRegressor": _OWN_ROWS,
    "AdaBoostRegressor": _OWN_ROWS,
    "CalibratedClassifierCV": _OWN_RULE,
    "ClassifierChain": _OWN_RULE,
    "RegressorChain": _OWN_RULE,
    "TransformedTargetRegressor": _OWN_RULE,
    "FixedThresholdClassifier": _OWN_RULE,
    "TunedThresholdClassifierCV": _OWN_RULE,
}


def caller_warnings(estimator: Any, config: Config, *, grouped: bool) -> list[str]:
    """Call it from the estimator's `fit`, which was given groups if `grouped`."""
    before: list[Any] = []
    inner = [estimator]
    pipelines: dict[int, tuple[Any, Any]] = {}
    wrappers: set[str] = set()
    count, has_groups, is_trial = 1, False, False
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(LIBRARIES):
            continue
        own = frame.f_locals
        wrappers.add(type(own.get("self")).__name__)
        if (wrapper := own.get("self")) is not None:
            before += _steps_before(wrapper, inner)
            inner.append(wrapper)
            if "steps" in getattr(wrapper, "__dict__", {}) and "X" in own:
                pipelines[id(wrapper)] = wrapper, own["X"]
        if module.startswith("sklearn.model_selection"):
            params = own.get("params")
            given = dict(own) | (params if isinstance(params, dict) else {})
            has_groups |= given.get("groups") is not None
            # A search's trials are fitted through this function, and its winner is not.
            is_trial |= frame.f_code.co_name == "_fit_and_score"
            if frame.f_code.co_name == "fit" and hasattr(own.get("self"), "refit"):
                count, is_trial = count * (1 if is_trial else _settings_tried(own)), False
    fitted = (step for whole in before for step in single_steps(whole) if learns(step))
    names = ", ".join(dict.fromkeys(type(step).__name__ for step in fitted))
    found = [_FITTED_STEPS.format(names)] * bool(names)
    if not names:
        mixing = (mixing_step(pipeline, rows) for pipeline, rows in pipelines.values())
        found += [_MIXING.format(type(step).__name__) for step in mixing if step is not None]
    found += [_SELECTOR] * any(map(selects_by_function, before))
    found += [text.format(name) for name, text in _MEDDLING.items() if name in wrappers]
    found += [_SEARCH.format(count=count, paid=config.candidates)] * (count > config.candidates)
    return found + [_LOST_GROUPS] * (has_groups and not grouped and config.data.group is None)


def _settings_tried(search: Mapping[str, Any]) -> int:
    """Successive halving lists a setting once for each of its rounds, as the same object."""
    return len(set(map(id, search.get("all_candidate_params", ())))) or 1


def _steps_before(wrapper: Any, inner: list[Any]) -> Iterator[Any]:
    """`inner` holds the estimator, and the wrappers between it and this one."""
    parts = getattr(wrapper, "__dict__", {})
    if any(parts.get("final_estimator_") is x for x in inner):  # a stack of models
        yield from parts.get("estimators_", ())
    yield from (step for _, step in parts.get("steps", ())[:-1])
    yield parts.get("transformer_")  # It transforms a regression's target.
