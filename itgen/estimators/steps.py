"""Whether a step of a scikit-learn pipeline may have learned from the rows of its fit."""

import dis
import inspect
from collections.abc import Iterator
from typing import Any

from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion, Pipeline

LIBRARIES = ("sklearn.", "imblearn.")
# Their `fit` reads the number of columns at most.
_BLIND = {
    "AdditiveChi2Sampler",
    "Binarizer",
    "FeatureHasher",
    "FrozenEstimator",
    "FunctionTransformer",
    "GaussianRandomProjection",
    "HashingVectorizer",
    "Normalizer",
    "PolynomialCountSketch",
    "PolynomialFeatures",
    "SkewedChi2Sampler",
    "SparseRandomProjection",
}
_SETTERS = ("__init__", "__setstate__", "set_params")
_GROWING = "any list"
_BOOKKEEPING = {"n_features_in_", "feature_names_in_"}


def _parts(step: Any) -> list[Any] | None:
    """The steps inside a pipeline, a union or a column transformer."""
    if isinstance(step, Pipeline | FeatureUnion | ColumnTransformer):
        for key in ("steps", "transformers_", "transformer_list"):
            if key in vars(step):
                return [part for _, part, *_ in vars(step)[key]]
    return None


def single_steps(step: Any) -> Iterator[Any]:
    if (parts := _parts(step)) is None:
        yield step
    for part in parts or ():
        yield from single_steps(part)


def selects_by_function(step: Any) -> bool:
    """Whether a column transformer in it asks the user's function, which gets all the rows."""
    if (parts := _parts(step)) is None:
        return False
    selectors = (entry[-1] for entry in vars(step).get("transformers", ()))
    own = any(callable(x) and not type(x).__module__.startswith(LIBRARIES) for x in selectors)
    return own or any(map(selects_by_function, parts))


def learns(step: Any) -> bool:
    """Whether fitting has left anything in it that may depend on the rows."""
    is_own = not type(step).__module__.startswith(LIBRARIES)
    name = None if is_own else type(step).__name__
    if step is None or isinstance(step, str) or name in _BLIND:
        return False
    if name == "RBFSampler":
        return isinstance(step.gamma, str)
    if name in ("OneHotEncoder", "OrdinalEncoder"):
        pools = step.min_frequency is not None or step.max_categories is not None
        return pools or isinstance(step.categories, str)
    try:
        fresh = vars(clone(step))
    except (TypeError, RuntimeError, AttributeError):
        return bool(getattr(step, "__dict__", True))
    may_fill = is_own and _fit_reads_rows(step)
    assigned = _assigned(type(step)) if may_fill else set()
    return any(
        key not in fresh
        or key in assigned
        or (isinstance(value, list) and _GROWING in assigned)
        or repr(value) != repr(fresh[key])
        or _holds_fitted(value, may_fill)
        for key, value in vars(step).items()
        if key not in _BOOKKEEPING
    )


def _assigned(kind: type) -> set[str]:
    """The attributes that the user's methods set. A clone would copy an argument that they set."""
    own = (base for base in kind.__mro__ if not base.__module__.startswith(LIBRARIES))
    methods = (x for base in own for name, x in vars(base).items() if name not in _SETTERS)
    found = set()
    for method in filter(inspect.isfunction, map(inspect.unwrap, filter(callable, methods))):
        for instruction in dis.get_instructions(method):
            if instruction.opname == "STORE_ATTR":
                found.add(instruction.argval)
            elif instruction.argval in ("append", "extend", "insert", "remove", "pop", "sort"):
                found.add(_GROWING)
    return found


def _holds_fitted(value: Any, may_fill: bool) -> bool:
    """An estimator or a network prints alike after its fit, and a clone copies a filled dict."""
    if hasattr(value, "get_params"):
        return any(map(learns, single_steps(value)))
    if isinstance(value, list | tuple):
        return any(_holds_fitted(part, may_fill) for part in value)
    plain = isinstance(value, str | int | float | type | None) or inspect.isroutine(value)
    return may_fill and not plain


def _fit_reads_rows(step: Any) -> bool:
    """False if the user's code for fitting never mentions its arguments, as in `return self`."""
    for name in ("fit", "fit_transform", "fit_resample"):
        method = inspect.unwrap(getattr(type(step), name, len))
        if not inspect.isfunction(method) or method.__module__.startswith(LIBRARIES):
            continue
        rows = set(list(inspect.signature(method).parameters)[1:])
        for instruction in dis.get_instructions(method):
            # From Python 3.13 on, one instruction may load two names.
            loaded = instruction.argval
            names = loaded if isinstance(loaded, tuple) else (loaded,)
            if any(isinstance(x, str) and x in rows for x in names):
                return True
    return False
