"""The plain record of what each step did. Every bound is a pure function of it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from itgen.errors import InputError

FORMAT = 1

# With a = η²/σ² for each parameter group, "weighted" means Σ_groups a·‖·‖². NaN: not measured.
COLUMNS = (
    "lr",  # η and σ of the group with the largest a
    "noise_std",
    "precision",  # that largest a
    "parameters",  # d
    "enforced_bound",  # ρ of batch clipping
    "declared_bound",  # ρ that the user vouches for
    "gradient_norm",  # ‖G/b‖
    "weighted_gradient",  # of G/b
    "batch_size",  # the examples that were really drawn
    "weighted_examples",  # of g_i/b, summed over the batch
    "subsampled_sum",  # Σ_i k(q, μ_i)
    "weighted_scatter",  # of (G_k − G/K)/b, summed over the folds
    "exposure_roots",  # Σ_i √exposure_i, over all n examples
    "clipped_share",
    "loss",
    "trajectory_cmi",  # the change of each estimate, as its mean over the pairs
    "haghifam",
)

# The names of the running sums.
FOLD_SUMS = "folds"  # Γ, and r as a last row
EXAMPLE_SUMS = "examples"  # for each example, Σ ‖h‖² and Σ ⟨h, ξ⟩
PAIR_SUMS = "pairs"  # for each example that has a partner, the log-odds Λ

# What a broken condition takes away: every bound, or those that rest on the accountant's batches.
Scope = Literal["all", "batches"]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How an accountant draws and treats its batches; the same for the whole of a run."""

    n: int
    sampling: str
    batch_size: int
    clip_norm: float | None
    folds: int
    data: str = ""
    smoothing: float = 0.0
    class_weights: tuple[float, ...] | None = None
    # Listed before the first step, so that no result can have a say in them.
    claims: tuple[str, ...] = ()
    # Whether `folds` was left to itgen, and so gives way to that of a run that is resumed.
    any_folds: bool = dataclasses.field(default=False, compare=False)


class Ledger:
    """One row of float64 for each step, and the conditions that failed along the way."""

    def __init__(self) -> None:
        self.steps = 0
        self.setup: Setup | None = None
        # For each scope, the first step that is not covered, and why.
        self.voided: dict[Scope, tuple[int, str]] = {}
        self.warnings: list[str] = []
        # The step that was declared before the first, and gets half of the certificate's δ.
        self.planned: int | None = None
        # Whether the run may be stopped, or one of its steps be kept, by its results.
        self.step_is_picked = False
        # Running sums by name, each with the last step that is in it.
        self._sums: dict[str, tuple[int, np.ndarray]] = {}
        # For each example, the sum of a over the steps that read it.
        self._exposure = np.zeros(0)
        self._exposure_roots = 0.0
        self._rows = np.empty((64, len(COLUMNS)))

    def append(self, row: Mapping[str, float]) -> None:
        if self.steps == len(self._rows):
            self._rows = np.concatenate([self._rows, np.empty((self.steps + 64, len(COLUMNS)))])
        self._rows[self.steps] = [row.get(name, np.nan) for name in COLUMNS]
        step = self.steps + 1
        if np.isinf(row["precision"]):
            reason = f"step {step} had a learning rate but no noise, which leaves no bound"
            self.void("all", step, reason)
        self.steps = step

    def scale_noise(self, factor: float) -> "Ledger":
        """Make a planned ledger what it would be with every σ_t multiplied by `factor`."""
        for name, power in (("noise_std", 1), ("precision", -2), ("exposure_roots", -1)):
            self._rows[: self.steps, COLUMNS.index(name)] *= factor**power
        return self

    def columns(self, after: int = 0) -> dict[str, np.ndarray]:
        """The rows of the steps that follow step `after`, with their numbers under `step`."""
        columns = dict(zip(COLUMNS, self._rows[after : self.steps].T.copy(), strict=True))
        return {"step": np.arange(after + 1, self.steps + 1), **columns}

    def expose(self, indices: np.ndarray, precision: float) -> float:
        """Charge a step to the examples that it read, and return `exposure_roots`."""
        assert self.setup is not None
        if not len(self._exposure):
            self._exposure = np.zeros(self.setup.n)
        if np.isfinite(precision):
            # In this order, a step that is interrupted and charged again can only cost more.
            before = self._exposure[indices]
            self._exposure_roots += float((np.sqrt(before + precision) - np.sqrt(before)).sum())
            self._exposure[indices] = before + precision
        return self._exposure_roots

    def add(self, name: str, step: int, values: np.ndarray, at: np.ndarray | None) -> None:
        """Add a step's part to a sum, once. With `at`, `values` has a row for those examples."""
        last, total = self._sums.get(name, (0, None))
        if last != step - 1:
            return
        if at is None:
            # One assignment, so that Ctrl-C cannot leave the sum ahead of its step.
            self._sums[name] = (step, values if total is None else total + values)
            return
        assert self.setup is not None
        total = np.zeros((self.setup.n, *values.shape[1:])) if total is None else total
        self._sums[name] = (-1, total)  # An interrupted addition leaves the sum incomplete.
        total[at] += values
        self._sums[name] = (step, total)

    def total(self, name: str) -> np.ndarray | None:
        """A running sum, if every step so far is in it."""
        last, total = self._sums.get(name, (0, None))
        return total if last == self.steps else None

    def void(self, scope: Scope, step: int, reason: str) -> None:
        """Withdraw the bounds of `scope` from `step` on."""
        if scope not in self.voided or step < self.voided[scope][0]:
            self.voided[scope] = (step, reason)

    def why_void(self, scope: Scope) -> str | None:
        step, reason = self.voided.get(scope, (np.inf, None))
        return reason if step <= self.steps else None

    def covers(self, scope: Scope, steps: np.ndarray) -> np.ndarray:
        """1 for each of `steps` at which the bounds of `scope` hold, and NaN for the others."""
        return np.where(steps < self.voided.get(scope, (np.inf,))[0], 1.0, np.nan)

    def adopt(self, setup: Setup) -> None:
        """Record `setup`, unless steps were already counted under another."""
        if self.steps and self.setup is not None and setup.any_folds:
            setup = dataclasses.replace(setup, folds=self.setup.folds)
        if self.steps and self.setup is not None and self.setup != setup:
            old, new = dataclasses.asdict(self.setup), dataclasses.asdict(setup)
            key = next(key for key in old if old[key] != new[key])
            change = "other data" if key == "data" else f"{key}={old[key]!r}, not {new[key]!r}"
            raise InputError(
                f"the {self.steps:,} steps so far were counted with {change}; "
                "continue with the same data and settings, or start from fresh weights"
            )
        self.setup = setup

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "columns": {k: torch.from_numpy(v) for k, v in self.columns().items()},
            "setup": None if self.setup is None else dataclasses.asdict(self.setup),
            "voided": dict(self.voided),
            "warnings": list(self.warnings),
            "planned": self.planned,
            "step_is_picked": self.step_is_picked,
            "sums": {k: (last, torch.tensor(total)) for k, (last, total) in self._sums.items()},
            "exposure": torch.tensor(self._exposure),
            "exposure_roots": self._exposure_roots,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Ledger":
        if state["format"] > FORMAT:
            raise InputError(f"this ledger has format {state['format']}; upgrade itgen to read it")
        ledger = cls()
        stored = {name: column.cpu().numpy() for name, column in state["columns"].items()}
        unmeasured = np.full(len(stored["step"]), np.nan)  # a column that an earlier release lacked
        ledger._rows = np.stack([stored.get(name, unmeasured) for name in COLUMNS], axis=1)
        ledger.steps = len(ledger._rows)
        ledger.setup = None if state["setup"] is None else Setup(**state["setup"])
        ledger.voided = {scope: (step, why) for scope, (step, why) in state["voided"].items()}
        ledger.warnings = list(state.get("warnings", ()))
        ledger.planned = state.get("planned")
        ledger.step_is_picked = state.get("step_is_picked", False)
        for name, (last, total) in state.get("sums", {}).items():
            ledger._sums[name] = (last, total.cpu().numpy().copy())
        ledger._exposure = state["exposure"].cpu().numpy().copy()
        ledger._exposure_roots = state["exposure_roots"]
        return ledger
