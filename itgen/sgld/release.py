"""The one way by which the examples reach a predictor, with its record and its guards.

    y_t = Σ_k H_{t,k} + ξ_t        ξ_t ~ N(0, I), and H_{t,k} reads fold k alone

A trainer calls `open`, takes its `noise`, has the step counted, moves the weights, and calls
`close`. Every bound is then a function of the ledger.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from itgen.core import provenance
from itgen.core.checksums import Checksummer, FixedState, Unchanged, digest
from itgen.core.ranks import Ranks
from itgen.core.seen_rows import SeenRows
from itgen.errors import InputError, check_integer, warn
from itgen.sgld.audit.ledger import Ledger, Scope
from itgen.sgld.audit.recorder import Reader, Recorder, reads_are_free
from itgen.sgld.audit.settings import OVERWRITTEN, REACTIVE, WatchedGroup
from itgen.sgld.audit.statistics import FIXED_STATE_CHANGED, WEIGHTS_MOVED
from itgen.sgld.bounds.information import Tally
from itgen.sgld.fused import choice
from itgen.sgld.noise import NoiseBuffers, NoiseSource
from itgen.sgld.update import Steer

if TYPE_CHECKING:
    from itgen.sgld.fused.passes import Passes

# How many steps may wait for their rows, and so how far an accelerator runs ahead of the host.
SYNC_INTERVAL = 50

_NO_LEDGER = (
    "these weights were trained before and came without their ledger; load the optimizer's "
    "state_dict too, or build a new model; or pass independent_start=True if the weights were "
    "reset, or never saw these examples"
)
_SAME_ROWS = (
    "independent_start is set, but an earlier run trained these very weights on these very rows; "
    "build or load the model anew for each run, or continue that run with its state_dict"
)
_UNKNOWN_ROWS = (
    "independent_start is set, but itgen has just trained these very weights, and does not "
    "see the rows of both runs. If they share any, as when a notebook's cell is run again, THE "
    "BOUNDS DO NOT HOLD: build or load the model anew for each run."
)
_SHARED_ROWS = (
    "independent_start is set, but an earlier run trained these very weights on rows that equal "
    "some of these. Unless they are equal by chance, THE BOUNDS DO NOT HOLD: build or load the "
    "model anew for each run, or certify only rows that the earlier run never saw."
)
_REPLICAS_DIFFER = (
    "the replicas' weights differ, so their optimizers differ or their gradients were not "
    "averaged; under Lightning's manual optimization call self.manual_backward, not loss.backward"
)


def check_distinct(parameters: Sequence[Tensor]) -> None:
    """A weight that is listed twice would move twice, while the bounds count it once."""
    ends: dict[Any, int] = {}
    for p in sorted((p for p in parameters if p.numel()), key=Tensor.data_ptr):
        if p.data_ptr() < ends.get(p.device, 0):
            raise InputError(
                f"a parameter of shape {tuple(p.shape)} is listed twice, or shares its memory with "
                "another, so it would take two steps for one; list each weight once, as "
                "model.parameters() does, and tie weights by assigning the Parameter itself"
            )
        # Columns of one matrix interleave without overlapping, so only their first entry counts.
        ends[p.device] = p.data_ptr() + (p.nbytes if p.is_contiguous() else 1)


class Release:
    """The noise, the ledger and the guards of one run, over the parameters of `optimizer`.

    Attributes:
        contributions: whoever draws the batches; its readers, from a step's rates and the
            gradients' checksums if those are at hand.
        declared_bound: a bound on the gradient's norm that somebody else enforces.
        watch: warns if state has changed that no checksum sees.
        loss_verdicts: by which the evaluated loss of the first step is known again.
        shown_steps: what the optimizer gives as its steps, while `watch` tries the model.
        rows: those that are trained on, unless the optimizer is used alone.
        candidates: the number of configurations that this run is picked from.
        steer: what outside rows do to the coming step, after its release.
        passes: the compiled ones, if the step uses them.
        example_norms: of the last step's gradients before clipping, by example and group.
    """

    rows: SeenRows | None = None

    def __init__(self, optimizer: Optimizer, *, seed: int | None, independent_start: bool) -> None:
        self._optimizer, self.independent_start = optimizer, independent_start
        self._seed_is_private = seed is None
        self.seed = (
            secrets.randbits(63) if seed is None else check_integer("seed", seed, at_least=0)
        )
        self.contributions: Callable[..., list[Reader]] | None = None
        self.declared_bound: float | None = None
        self.watch: Callable[[], None] | None = None
        self.loss_verdicts: list[float] | None = None
        self.shown_steps: int | None = None
        self.candidates = 1
        self.steer: Steer | None = None
        self.example_norms: Tensor | None = None
        self.recorder = Recorder(Ledger())
        self.tally = Tally(self.recorder.ledger)
        self.passes: Passes | None = None
        self._noise_label = ""
        self._noise: dict[int, NoiseBuffers] = {}
        self._all_may_fuse = True
        self._checksummer, self._fixed = Checksummer(), FixedState()
        self._checksums: Tensor | None = None
        self._initial_checksums = Tensor()
        self._substituted = False
        self._substitutes: Tensor | None = None
        self._differentiated_at: Tensor | None = None
        self._expected: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        self.recorder.flush()
        return vars(self) | {"passes": None, "_noise": {}, "_checksummer": Checksummer()}

    @property
    def steps(self) -> int:
        return self.recorder.steps

    def parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def trainable(self) -> list[list[Tensor]]:
        """For each parameter group, those that the next step moves."""
        return [[p for p in g["params"] if p.requires_grad] for g in self._optimizer.param_groups]

    def plan(self, steps: int) -> None:
        """Declare the step at which the certificate is tightest. After the first step, too late."""
        if not self.steps:
            self.recorder.ledger.planned = steps

    def open(self, *, compare: bool = True) -> Unchanged:
        """Begin a step. Returns the weights now, against those that the last step left.

        An update that takes their checksums on its way leaves that to `close`.
        """
        if not any(self.trainable()):
            raise InputError("none of the optimizer's parameters requires a gradient")
        if self._substituted:
            raise InputError("leave the predictor_weights() block before the next step")
        if self._seed_is_private and Ranks.current().size > 1:
            raise InputError("with several processes, give SGLD the same seed on each of them")
        self._check_settings()
        parameters = self.parameters()
        if len(self._initial_checksums) < len(parameters):
            check_distinct(parameters)
            self._initial_checksums = self._checksummer(parameters)
        if not self.steps:
            self._check_start(parameters)
        at, self._differentiated_at = self._differentiated_at, None
        if not compare:
            self._expected = [sums for sums in (self._checksums, at) if sums is not None]
            return Unchanged(None, self._initial_checksums)
        weights = self._weights()
        if at is None or len(at) != len(weights.now):
            return weights
        before = at if weights.before is None else weights.before.to(at.device)
        return Unchanged(torch.cat([before, at]), weights.now.repeat(2))

    def differentiating(self) -> None:
        """Note the weights at which contributions are taken. They must be those of the step.

        Weights that were shifted by a batch's gradient, and put back, would mix the folds.
        """
        parameters, passes = self.parameters(), self.choose_passes()
        surveyed = passes and passes.survey(parameters)
        self._differentiated_at = surveyed[0] if surveyed else self._checksummer(parameters)

    def noise(self, stds: Sequence[float] | None = None) -> list[list[Tensor]]:
        """σ·ξ of the coming step, shaped like `trainable`, and valid until the next such call.

        Without `stds` it is ξ itself, for measuring only: no contribution may depend on it.
        """
        if not self.steps and self.independent_start:
            # The earlier run may have used this seed, and its noise is in the weights.
            self._noise_label = digest(self.parameters())
        source, passes, drawn = self.noise_source, self.passes, []
        for number, group in enumerate(self.trainable()):
            if number not in self._noise:
                self._noise[number] = NoiseBuffers(number)
            std = None if stds is None else stds[number]
            drawn.append(self._noise[number].draw(group, std, source, passes))
        return drawn

    def flat_noise(self) -> list[Tensor]:
        """ξ of `noise`, as one vector for each group. The trained weights must be of one kind."""
        return [self._noise[number].flat for number in range(len(self.noise()))]

    @property
    def noise_source(self) -> NoiseSource:
        return NoiseSource(self.seed, self._noise_label, self.steps + 1)

    def choose_passes(self) -> "Passes | None":
        """Set `passes` for the coming step, by the weights as they are now."""
        length = max(self.steps + 1, self.recorder.ledger.planned or 0)
        trained = [p for group in self.trainable() for p in group]
        self.passes = choice.choose(trained, length) if self._all_may_fuse else None
        return self.passes

    def count(self, readers: Sequence[Reader]) -> None:
        """Enter the open step in the ledger. Only then may the weights move."""
        trainable = [p for group in self.trainable() for p in group]
        self.recorder.count(readers, check_now=reads_are_free(trainable[0].device))
        provenance.mark_trained(trainable)

    def close(self, measured: Tensor | None = None) -> None:
        """End a step. From here to the next, nothing may change the weights.

        `measured` has their checksums before and after the update, if `open` did not compare them.
        A step that is interrupted before this leaves the old checksums, which then fail.
        """
        if measured is not None:
            found = measured[0].tolist()
            if any(sums.tolist() != found[: len(sums)] for sums in self._expected):
                self.void(f"at step {self.steps}, {WEIGHTS_MOVED}", step=self.steps)
        self._checksums = self._checksummer(self.parameters()) if measured is None else measured[1]
        provenance.remember(self._checksums, self._initial_checksums, self.rows)
        if self.steps % SYNC_INTERVAL == 0 or self.recorder.is_full:
            self.recorder.flush()

    def void(self, reason: str, *, step: int = 0, scope: Scope = "all") -> None:
        """Withdraw the bounds of `scope` from `step` on; by default, for the whole run."""
        self.recorder.ledger.void(scope, step, reason)

    def warn(self, message: str) -> None:
        """Warn now, once, and in every later report of this run."""
        if message not in self.recorder.ledger.warnings:
            self.recorder.ledger.warnings.append(message)
            warn(message)

    def settle(self, model: nn.Module | None = None) -> Ledger:
        """The ledger with every step in it, checked against the weights as they are now."""
        ledger = self.recorder.flush()
        self._check_settings()
        if not self._weights():
            self.void(f"after step {ledger.steps}, {WEIGHTS_MOVED}", step=ledger.steps)
        if not ledger.steps:
            self._check_start(self.parameters())
        if model is not None and not self.fixed_state(model):
            self.void(FIXED_STATE_CHANGED, step=ledger.steps)
        if self.watch is not None:
            self.watch()
        return ledger

    @contextmanager
    def showing(self, steps: int) -> Iterator[None]:
        """Hold still any schedule that a model or a loss computes from `optimizer.steps`."""
        # Twice, since Ctrl-C may also come just as the first `finally` begins.
        try:
            try:
                self.shown_steps = steps
                yield
            finally:
                self.shown_steps = None
        finally:
            self.shown_steps = None

    def fixed_state(self, model: nn.Module) -> Unchanged:
        """The model's buffers and other parameters now, against those of the first step."""
        if not self.steps:
            self._check_start(list(model.parameters()))
        return self._fixed.compare(model, self.parameters(), first=not self.steps)

    @contextmanager
    def substituted(self, values: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Inside this block the parameters hold `values`, which the releases must determine."""
        kept = {parameter: parameter.detach().clone() for parameter in values}
        if kept and not self._weights():
            self.void(f"after step {self.steps}, {WEIGHTS_MOVED}", step=self.steps)
        outside = self._substituted, self._substitutes
        try:
            self._substituted = True
            for parameter, value in values.items():
                parameter.data.copy_(value)
            if kept:
                self._substitutes = self._checksummer(self.parameters())
                provenance.remember(self._substitutes, self._initial_checksums, self.rows)
            yield
        finally:
            self._substituted, self._substitutes = outside
            for parameter, value in kept.items():
                parameter.data.copy_(value)

    def join(self, ranks: Ranks) -> None:
        """Make sure that all ranks draw the same noise."""
        seeds = ranks.gather((self.seed, self._seed_is_private))
        if len({seed for seed, private in seeds if not private}) > 1:
            raise InputError("the ranks gave SGLD different seeds; replicas need the same noise")
        self.seed, self._seed_is_private = seeds[0][0], self._seed_is_private and ranks.size == 1
        # The compiled passes round differently, and replicas must agree to the last bit.
        self._all_may_fuse = ranks.size == 1 or all(ranks.gather(choice.is_allowed()))

    def agree(self, ranks: Ranks) -> None:
        """Give all ranks the same verdict. Each must call it."""
        if ranks.size == 1:
            return
        voided = self.settle().voided
        states = ranks.gather((self._checksummer(self.parameters()).tolist(), voided))
        for scope, (step, reason) in (item for _, voided in states for item in voided.items()):
            self.void(reason, step=step, scope=scope)
        if any(sums != states[0][0] for sums, _ in states):
            self.void(_REPLICAS_DIFFER)

    def state_dict(self) -> dict[str, Any]:
        return {
            "ledger": self.settle().state_dict(),
            "seed": self.seed,
            "candidates": self.candidates,
            "loss_verdicts": self.loss_verdicts,
            "noise_label": self._noise_label,
            "checksums": self._checksums,
            "initial_checksums": self._initial_checksums,
            "fixed_state": [self._fixed.places, self._fixed.sums],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        ledger = Ledger.from_state(state["ledger"])
        if self.contributions is not None and self.recorder.ledger.setup is not None:
            ledger.adopt(self.recorder.ledger.setup)
        ledger.warnings = list(dict.fromkeys(ledger.warnings + self.recorder.ledger.warnings))
        self.recorder, self.tally = Recorder(ledger), Tally(ledger)
        self.seed, self._seed_is_private = state["seed"], False
        self._noise_label, self.loss_verdicts = state["noise_label"], state.get("loss_verdicts")
        self.candidates = max(self.candidates, state.get("candidates", 1))
        self._checksums, self._initial_checksums = state["checksums"], state["initial_checksums"]
        self._fixed, self._differentiated_at = FixedState(*state["fixed_state"]), None
        if self.steps:
            provenance.mark_trained(self.parameters())

    def _weights(self) -> Unchanged:
        before = self._checksums if self._substitutes is None else self._substitutes
        known = self.parameters()[: None if before is None else len(before)]
        return Unchanged(before, self._checksummer(known))

    def _check_start(self, parameters: list[Tensor]) -> None:
        if not self.independent_start and provenance.was_trained(parameters):
            self.void(_NO_LEDGER)
        elif self.independent_start and (earlier := provenance.rows_behind(parameters)):
            own, known = self.rows, [seen for seen in earlier if seen is not None]
            if own is not None and any(map(own.are, known)):
                self.void(_SAME_ROWS)
                self.warn(f"There will be no bound: {_SAME_ROWS}.")
            elif own is None or None in earlier:
                self.warn(_UNKNOWN_ROWS)
            elif any(map(own.overlap, known)):
                self.warn(_SHARED_ROWS)

    def _check_settings(self) -> None:
        groups = self._optimizer.param_groups
        if self.steps and not all(isinstance(g, WatchedGroup) and g.is_explained() for g in groups):
            self.void(f"after step {self.steps}, {REACTIVE}", step=self.steps + 1)
        elif self.steps and any(group.was_overwritten() for group in groups):  # type: ignore[attr-defined]
            self.warn(OVERWRITTEN)
