"""What the learner and the certificate ask of a posterior, and what all posteriors share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core import provenance
from itgen.core.checksums import checksums
from itgen.core.groups import Grouping
from itgen.data.overlap import Sketch
from itgen.errors import InputError, check_integer
from itgen.models.copying import independent_copy
from itgen.pacbayes.posteriors import rebuilding

_CHUNK_VALUES = 1 << 18


@dataclass(frozen=True, eq=False)
class Embedded:
    """Rows as features, and as positions in the model's classes (−1 is always an error).

    With a `grouping`, an example is a group, and its loss is the mean over its rows.
    """

    features: Any  # a tensor; or `Records`, for a posterior that reads those
    targets: Tensor
    grouping: Grouping | None = None

    @property
    def n(self) -> int:
        return len(self.targets if self.grouping is None else self.grouping)

    def take(self, rows: np.ndarray) -> "Embedded":
        index = torch.from_numpy(rows).to(self.targets.device)
        groups = None if self.grouping is None else self.grouping.owners[rows]
        return Embedded(self.features[index], self.targets[index], Grouping.of(groups, len(rows)))


@dataclass(frozen=True, kw_only=True)
class Errors:
    """A posterior's errors on `n` examples: rows, or groups if they have a grouping.

    Attributes:
        n: the number of examples.
        gibbs: the error of a network drawn afresh for each row.
        vote: the error of the class that such networks predict most often.
        draws: the networks drawn for each row, or None if nothing was sampled.
        tolerance: a bound on the numerical error of each row's chance of being wrong.
        networks: their number in all, if too few were drawn for every row to get one. Each then met
            one row, which was chosen at random.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> errors = itgen.pacbayes.evaluate(itgen.pacbayes.SignNetwork(2), (x, y))
        >>> errors.n, errors.draws
        (200, None)
    """

    n: int
    gibbs: float
    vote: float
    draws: int | None
    tolerance: float
    networks: int | None = None


@dataclass(frozen=True)
class Draws:
    """Random numbers for a whole batch of `rows`, of which one rank keeps its `share`.

    `progress` is the part of the planned steps that lies behind.
    """

    generator: np.random.Generator
    rows: int
    share: slice
    progress: float = 1.0

    def uniform(self, samples: int, width: int, like: Tensor) -> Tensor:
        return self._keep(self.generator.random((samples, self.rows, width), np.float32), like)

    def normal(self, samples: int, like: Tensor) -> Tensor:
        return self._keep(self.generator.standard_normal((samples, self.rows, 1)), like)

    def for_each_row(self, width: int, like: Tensor) -> Tensor:
        values = self.generator.standard_normal((1, self.rows, width), np.float32)
        return self._keep(values, like)[0]

    def _keep(self, values: np.ndarray, like: Tensor) -> Tensor:
        return torch.from_numpy(values[:, self.share]).to(like, non_blocking=True)


# (rows, draws, step, counts) to each row's loss. It may keep numbers between steps in `counts`.
TrainingLoss = Callable[[Embedded, Draws, int, list[int]], Tensor]


@dataclass(kw_only=True)
class Origin:
    """Where a prior and its feature map come from, as far as itgen knows.

    Attributes:
        trained_map: itgen trained the map's weights.
        told: `exclude` has named the rows that the map saw.
        prior_sums: the checksums of the prior as itgen last drew or learned it; None if unknown.
        fitted: sketches of the rows that trained the posterior, for when it becomes a prior.
        users_start: the prior's mean began as the weights of a user's network.
        trained_start, knowing_start: itgen trained those weights; they beat chance on the rows.
        augmented: the rows came from a dataset that changes them at random.
        marks: a hash of each row that `learn_prior` trained on, by which its copies are known.
        left_marks: a hash of the inputs of each row that it left, if their ids are only positions.
        repeats: warnings about the rows that `learn_prior` divided.
        grouped_ids, groups: the rows that `learn_prior` left in groups, and the group of each.
        groups_unseen: the prior is known to have seen no row of those groups.
        columns: the place of each name in the first data frame that the model was given.
    """

    trained_map: bool = False
    told: bool = False
    prior_sums: list[int] | None = None
    fitted: list[Sketch] = field(default_factory=list)
    users_start: bool = False
    trained_start: bool = False
    knowing_start: bool = False
    augmented: bool = False
    marks: list[int] = field(default_factory=list)
    left_marks: list[int] = field(default_factory=list)
    repeats: list[str] = field(default_factory=list)
    grouped_ids: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    groups_unseen: bool = False
    columns: dict[int | str, int] | None = None


def prior_sums(model: "Posterior") -> list[int]:
    """In single precision, so that moving the model to another dtype changes nothing."""
    others = {*model.feature_map.buffers(), *model.feature_map.parameters(), *model.weights}
    own = (x.float() for x in (*model.buffers(), *model.parameters()) if x not in others)
    return checksums(own, torch.device("cpu")).tolist()


def set_by_hand(model: "Posterior") -> bool:
    return model.origin.prior_sums not in (None, prior_sums(model))


class Posterior(nn.Module, ABC):
    """A distribution over classifiers of φ(x), with its prior.

    Attributes:
        seen: the ids of the rows that shaped the prior or φ, which can't be certified.
        fitted: the ids of the rows that trained the posterior.
        sketches: of the seen rows, by which they are known after an edit has changed their ids.
        origin: what else is known of where the prior and φ come from.
        collate_fn: makes a batch from the rows of a dataset.
    """

    collate_fn: Callable[[list[Any]], Any] | None = None
    _unsaved: tuple[tuple[str, str], ...] = ()

    def __init__(self, classes: int | Sequence[Any], feature_map: nn.Module | None) -> None:
        super().__init__()
        self.classes = _class_labels(classes)
        if not isinstance(feature_map, nn.Module | None):
            raise InputError("feature_map must be a torch.nn.Module; or map the rows beforehand")
        trained = feature_map is not None and provenance.was_trained([*feature_map.parameters()])
        self.origin = Origin(trained_map=trained)
        feature_map = nn.Identity() if feature_map is None else independent_copy(feature_map)
        self.feature_map = feature_map.requires_grad_(False)
        self._freeze_map()
        self._unsaved = rebuilding.unsaved_tensors(feature_map)
        self.seen = self.fitted = np.empty(0, np.int64)
        self.fitted_without_ids = self.sharpened = False
        self.sketches: list[Sketch] = []

    @property
    @abstractmethod
    def weights(self) -> list[Tensor]:
        """The posterior's parameters: all that a learner trains."""

    @property
    def device(self) -> torch.device:
        return self.weights[0].device

    @property
    def moved(self) -> bool:
        """Whether the posterior differs from its prior."""
        return bool(self.kl() > 0)

    @property
    @abstractmethod
    def sampled(self) -> bool:
        """Whether the Gibbs error has to be sampled."""

    @abstractmethod
    def describe(self) -> str:
        """The posterior in words."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """The arguments that, with the state and the feature map, rebuild this model."""

    @abstractmethod
    def kl(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """KL(Q‖P), differentiable."""

    @abstractmethod
    def training_loss(self, *, aggregation: str, samples: int) -> TrainingLoss:
        """A differentiable stand-in for the Gibbs error."""

    @abstractmethod
    def measure(
        self, rows: Embedded, *, draws: int | None, key: tuple[Any, ...], quick: bool = False
    ) -> Errors:
        """The errors of frozen weights, with the draws of the stream `key`; fewer if `quick`."""

    @abstractmethod
    def classify(self, features: Tensor, *, vote: bool, generator: np.random.Generator) -> Tensor:
        """Positions in `classes`: by a classifier drawn afresh for each row, or by their vote."""

    @abstractmethod
    def fit_prior(
        self, rows: Embedded, *, steps: int | None, seed: int, class_weights: Any = None
    ) -> None:
        """Train the prior, and start the posterior anew at it. `learn_prior` notes the rows."""

    def undecided(self, features: Any) -> np.ndarray:
        """The rows that `measure` counts as errors for every class."""
        return np.zeros(len(features), bool)

    def read(self, inputs: Any) -> Any:
        """The caller's inputs in the form in which they are kept."""
        return as_inputs(inputs)

    def exclude(self, ids: Any) -> None:
        """Record that the prior or the feature map saw some rows, so that a `Learner` refuses them.

        Args:
            ids: the ids of those rows, as whole numbers.

        Examples:
            >>> model = itgen.pacbayes.SignNetwork(2)
            >>> model.exclude([3, 5])
            >>> model.seen
            array([3, 5])
        """
        self.seen, self.origin.told = np.union1d(self.seen, as_ids(ids)), True
        self.origin.groups_unseen = False

    @torch.no_grad()
    def embed(self, inputs: Any) -> Tensor:
        """φ(x), on the model's device."""
        inputs, dtype = as_inputs(inputs), self.weights[0].dtype
        if dtype not in (torch.float32, torch.float64):
            raise InputError(f"a posterior needs float32 or float64 weights; got {dtype}")
        if isinstance(self.feature_map, nn.Identity):
            return inputs.to(self.device, dtype)
        self._freeze_map()
        with torch.autocast(self.device.type, enabled=False):
            # Copies, since the map may work in place.
            chunks = (x.to(self.device, dtype, copy=True) for x in inputs.split(chunk_rows(inputs)))
            return torch.cat([self.feature_map(chunk) for chunk in chunks])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._freeze_map()
        return self

    def _freeze_map(self) -> None:
        # Lightning warns of any module in evaluation mode, so the identity stays out of it.
        self.feature_map.train(isinstance(self.feature_map, nn.Identity))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        names = [name.removeprefix(prefix) for name in state_dict if name.startswith(prefix)]
        if names and "_extra_state" not in names:
            trained = set(self.weights)
            if not set(names) <= {name for name, p in self.named_parameters() if p in trained}:
                raise InputError(
                    "this state holds a prior or a feature map, but not the record of the rows "
                    "that they saw: load the whole state_dict"
                )
            self.fitted_without_ids = True
        super()._load_from_state_dict(state_dict, prefix, *args)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "seen": torch.from_numpy(self.seen),
            "fitted": torch.from_numpy(self.fitted),
            "fitted_without_ids": self.fitted_without_ids,
            "sharpened": self.sharpened,
            "built": rebuilding.describe(self.settings(), self._unsaved),
            "sketches": [sketch.to_state() for sketch in self.sketches],
            "origin": vars(self.origin) | {"fitted": [s.to_state() for s in self.origin.fitted]},
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        own = rebuilding.describe(self.settings(), self._unsaved)
        rebuilding.warn_of_differences(state.get("built", {}), own)
        # A union: a feature map without weights of its own is not replaced by loading.
        self.seen = np.union1d(self.seen, as_ids(state["seen"]))
        self.fitted = as_ids(state["fitted"])
        self.fitted_without_ids = bool(state["fitted_without_ids"])
        self.sharpened = bool(state["sharpened"])
        self.sketches = list(map(Sketch.from_state, state.get("sketches", ()))) or self.sketches
        # An older state names rows only where they were learned from, or given to `exclude`.
        origin = Origin(**state.get("origin", {"told": bool(len(state["seen"]))}))
        origin.fitted = [Sketch.from_state(s) for s in state.get("origin", {}).get("fitted", ())]
        origin.columns = origin.columns or self.origin.columns
        origin.told |= self.origin.told
        origin.trained_map |= self.origin.trained_map
        self.origin = origin


def chunk_rows(inputs: Tensor) -> int:
    """How many of these rows go through a feature map at once."""
    return max(1, _CHUNK_VALUES // max(1, math.prod(inputs.shape[1:])))


def as_ids(ids: Any) -> np.ndarray:
    array = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InputError("ids must be a list of whole numbers, one for each row")
    return array.astype(np.int64)


def as_inputs(inputs: Any, *, whole_numbers: bool = False) -> Tensor:
    if not isinstance(inputs, Tensor):
        try:
            array = np.asarray(inputs)
            dtype: Any = np.float32 if array.dtype == np.float32 else np.float64
            if whole_numbers and array.dtype.kind in "iu":
                dtype = np.uint8 if array.dtype == np.uint8 else np.int64
            inputs = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
        except (TypeError, ValueError):
            raise InputError("inputs must be an array of numbers, one row an example") from None
    if inputs.ndim < 2:
        raise InputError(f"inputs must be shaped (rows, features); got {tuple(inputs.shape)}")
    return inputs.detach()


def _class_labels(classes: Any) -> tuple[Any, ...]:
    if np.ndim(classes) == 0:
        return tuple(range(check_integer("classes", classes, at_least=2)))
    labels = tuple(label.item() if hasattr(label, "item") else label for label in classes)
    if len(set(labels)) != len(labels) or len(labels) < 2:
        raise InputError(f"classes must list two or more different labels; got {labels!r}")
    return labels
