"""The one place where sampling, clipping, noise and accounting meet."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from itgen.core import guards, provenance
from itgen.core.checksums import Unchanged, all_modules, digest
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss, NotClassificationError
from itgen.core.evaluation import commonest_class_error, example_losses, fit_zero_one
from itgen.core.examples import Examples
from itgen.core.ranks import Ranks
from itgen.core.samplers import check_batch_size
from itgen.core.torch_streams import seeded_torch
from itgen.core.training_loss import ExampleLoss
from itgen.errors import InputError, check_integer, check_number
from itgen.sgld.audit import statistics
from itgen.sgld.audit.ledger import FOLD_SUMS, Setup
from itgen.sgld.audit.recorder import Reader
from itgen.sgld.audit.statistics import BatchSums
from itgen.sgld.bounds import estimates
from itgen.sgld.bounds.report import build_report
from itgen.sgld.draws import Draw, Draws
from itgen.sgld.folds import FoldProducts, can_hold, choose_folds
from itgen.sgld.gradients.engine import GradientEngine, WrongGradientsError
from itgen.sgld.gradients.tracing import Tracer, Tracing
from itgen.sgld.optimizer import SGLD
from itgen.sgld.precision import full_precision
from itgen.sgld.rates import StepRates
from itgen.theory import Bound, Report
from itgen.theory.bound import no_better_than_constant

_AUGMENTED = (
    "The dataset returns random variants of each example; all risks are about such variants."
)


@dataclass(frozen=True, eq=False)
class Batch:
    """The examples of one step, by their indices in the training set. It may be empty."""

    step: int
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(frozen=True)
class _Differentiated:
    """What `backward` measured, waiting for the step that says what it costs."""

    batch: Batch
    sums: BatchSums
    checksum: Tensor
    engine: GradientEngine
    tracer: Tracer | None

    def is_in(self, groups: Sequence[Sequence[Tensor]]) -> bool:
        """Whether each `.grad` is still the tensor that `backward` put there."""
        grads, views = [p.grad for group in groups for p in group], self.engine.gradient.parameters
        return len(grads) == len(views) and all(
            grad is not None
            and (grad.data_ptr(), grad.stride()) == (view.data_ptr(), view.stride())
            for grad, view in zip(grads, views, strict=True)
        )

    def readers(
        self, setup: Setup, rates: Sequence[StepRates], noise: Sequence[Sequence[Tensor]]
    ) -> list[Reader]:
        precisions = [r.precision if own else 0.0 for r, own in zip(rates, noise, strict=True)]
        unedited = Unchanged(self.checksum, self.engine.gradient.checksum())
        readers: list[Reader] = [
            statistics.BatchStatistics(setup, self.batch.indices, self.sums, unedited, precisions)
        ]
        gains, stds = [r.gain / setup.batch_size for r in rates], [r.noise_std for r in rates]
        if (rows := self.engine.fold_rows) is not None:
            readers.append(FoldProducts.measure(rows.groups, noise, gains=gains, stds=stds))
            rows.keep()
        return readers if self.tracer is None else [*readers, self.tracer.reader(gains)]


class Accountant:
    """Draws the batches, clips and sums their gradients, and bounds what the steps reveal.

        for batch in accountant.batches(steps=500):
            accountant.backward(batch)
            optimizer.step()
        print(accountant.report())

    Its state lives in the optimizer's `state_dict`. Under `torch.distributed` every rank makes the
    same calls, on the same model and the whole training set, and the work is shared out.

    Args:
        model: any module that treats each example on its own.
        optimizer: the `SGLD` that trains it.
        train_set: a map-style dataset of (input, target), or of dicts with `labels`, drawn i.i.d.
        loss_fn: the training loss, of (outputs, targets).
        sampling: `full`, `shuffle`, `uniform` or `poisson`.
        batch_size: b, the divisor of every batch's gradient; left out for full batches.
        clip_norm: clip each example's gradient to this norm.
        folds: K of the certificate. More are tighter and slower; by default 4 to 256, by the sizes.
        smoothing: β in [0, 1). Each fold contributes a moving average of its gradients, which
            makes small batches certify well. The bounds that follow single examples are lost.
        planned_steps: the step at which the certificate is tightest; by default the `steps` that
            `batches` is first asked for. Fix it before training. A resumed run keeps its own.
        leave_one_out: whether to measure what the estimate of that name and `memorized` need; by
            default, where it costs little.
        partners: new examples from the same source, for `trajectory_cmi` and `haghifam`. They are
            never trained on, and must have had no say in the settings. A few hundred are enough.
        evaluated_loss: the loss that the bounds speak of; 0-1 by default.
        delta: the chance that the certificate may fail.
        candidates: the number of configurations, fixed in advance, that this one is picked from.
        example_norms: whether to measure per-example norms without clipping; by default, where
            one backward pass gives them.
        chunk_size: examples in memory at a time; by default from the size of the model.
        collate_fn: makes a batch from a list of rows, as in a `DataLoader`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: SGLD,
        train_set: Any,
        *,
        loss_fn: Callable[..., Tensor],
        sampling: str = "full",
        batch_size: int | None = None,
        clip_norm: float | None = None,
        folds: int | None = None,
        smoothing: float = 0.0,
        planned_steps: int | None = None,
        leave_one_out: bool | None = None,
        partners: Any = None,
        evaluated_loss: EvaluatedLoss = ZERO_ONE,
        delta: float = 0.05,
        candidates: int = 1,
        example_norms: bool | None = None,
        chunk_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        if not isinstance(optimizer, SGLD):
            raise InputError(f"the optimizer must be itgen.SGLD, not {type(optimizer).__name__}")
        if not isinstance(evaluated_loss, EvaluatedLoss):
            raise InputError("wrap evaluated_loss in itgen.EvaluatedLoss, with its range")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        if not set(optimizer.release.parameters()) <= set(model.parameters()):
            raise InputError("the optimizer holds parameters that are not the model's")
        guards.check_layers(model)
        self.model, self.optimizer = model, optimizer
        self._examples = Examples(train_set, collate_fn=collate_fn)
        n = check_integer("the number of training examples", len(self._examples), at_least=2)
        repeats = guards.check_repeats(self._examples)
        batch_size = check_batch_size(sampling, batch_size, n)
        weights = sum(p.numel() for group in optimizer.release.trainable() for p in group)
        if folds is not None and check_integer("folds", folds, at_least=2) > n:
            raise InputError(f"{folds:,} folds are more than the {n:,} training examples")
        self._given = Setup(
            n=n,
            sampling=sampling,
            batch_size=batch_size,
            clip_norm=None if clip_norm is None else check_number("clip_norm", clip_norm, above=0),
            folds=int(folds or choose_folds(n=n, batch_size=batch_size, parameters=weights)),
            any_folds=folds is None,
            smoothing=check_number("smoothing", smoothing, at_least=0, below=1),
            data=self._examples.fingerprint(),
        )
        self._loss = ExampleLoss(loss_fn)
        self._scoring_for = None if evaluated_loss is ZERO_ONE else (evaluated_loss, "")
        self._classifies = evaluated_loss is ZERO_ONE
        self._delta = check_number("delta", delta, above=0, below=1)
        optimizer.release.candidates = check_integer("candidates", candidates)
        self._planned = (
            None if planned_steps is None else check_integer("planned_steps", planned_steps)
        )
        needs_norms = clip_norm is not None or leave_one_out or partners is not None
        self._example_norms = True if needs_norms else example_norms
        if leave_one_out is None:
            leave_one_out = Tracing.is_cheap(model, batch_size * weights)
        if partners is not None:
            partners = Examples(partners, collate_fn=collate_fn)
        self._tracing = Tracing(self._examples, partners, examples=bool(leave_one_out))
        self._chunk_size = None if chunk_size is None else check_integer("chunk_size", chunk_size)
        self._engines: list[tuple[Any, GradientEngine]] = []
        self._objective_notes: list[str] = []
        self._checked_start: str | None = None
        self._draws: Draws | None = None
        self._joined = Ranks()
        self._offered: tuple[Batch, Draw] | None = None
        self._differentiated: _Differentiated | None = None
        self._last_norms: Tensor | None = None
        optimizer.release.recorder.flush().adopt(self._given)
        optimizer.release.contributions = self._describe_batch
        self._warn(repeats)

    def __getstate__(self) -> dict[str, Any]:
        # The engine's buffers are views of one another, which a pickle would take apart.
        return vars(self) | {"_engines": [], "_draws": None, "_differentiated": None}

    @property
    def gradient_path(self) -> str:
        """`one_pass`; or `vmap`, `loop` or `sums` (no per-example norms), with the reason."""
        engine = self._engine()
        reason = engine.fallback_reason
        return engine.path_name + (f" (not in one pass: {reason})" if reason else "")

    def batches(self, steps: int) -> Iterator[Batch]:
        """The batches of the next `steps` steps. Each needs its `backward` and its step."""
        if check_integer("steps", steps, at_least=0):
            self.optimizer.release.plan(self._planned or int(steps))
        for _ in range(steps):
            step = self.optimizer.steps + 1
            self._join_ranks()
            draw = self._draw(step)
            self._offered = (Batch(step, draw.indices), draw)
            yield self._offered[0]
            if self.optimizer.steps < step:
                raise InputError(
                    f"batch {step} was drawn, but optimizer.step() was not called; every batch "
                    "needs its noisy step, an empty one too"
                )

    def backward(self, batch: Batch) -> Tensor:
        """Set each `.grad` to the batch's clipped sum over b; return the mean training loss."""
        offered, draw = self._offered or (None, None)
        if draw is None or batch is not offered or batch.step != self.optimizer.steps + 1:
            raise InputError(
                "backward takes the batch that accountant.batches() last gave, before its step"
            )
        engine, ranks = self._engine(), self._joined
        device = engine.parameters[0].device
        self._check_start()
        with self._withdrawing():
            engine.spot_check(draw.by_fold, seed=self.optimizer.seed, step=batch.step, ranks=ranks)
        if engine.fold_rows is not None:
            engine.fold_rows.expect(draw.present, self.optimizer.state)
        tracer = self._tracing.tracer(draw.by_fold, engine, self.optimizer.release, ranks)
        with (
            self._withdrawing(),
            seeded_torch(self.optimizer.seed, "dropout", batch.step, ranks.rank, device=device),
        ):
            sums = engine.sums(
                draw.by_fold, draw.fold_ends, ranks, tracer.observe if tracer else None
            )
        if tracer is not None:
            tracer.finish()

        for parameter, view in zip(engine.parameters, engine.gradient.parameters, strict=True):
            parameter.grad = view.detach()
        self._differentiated = _Differentiated(
            batch, sums, engine.gradient.checksum(), engine, tracer
        )
        return sums.loss.clone()  # The ledger reads its own later.

    def evaluate(self, dataset: Any = None) -> float:
        """The predictor's mean evaluated loss on `dataset`, by default the training set."""
        return float(self._losses(dataset).mean())

    def _losses(self, dataset: Any = None) -> np.ndarray:
        examples = self._examples
        if dataset is not None:
            examples = Examples(dataset, collate_fn=examples.collate_fn)
        self._join_ranks()
        chunk_size, optimizer = self._engine().chunk_size, self.optimizer
        like = optimizer.release.parameters()[0]
        labels = ("evaluation", optimizer.steps, self._joined.rank)
        with (
            self._withdrawing(),
            optimizer.predictor_weights(),
            full_precision(like.device),
            seeded_torch(optimizer.seed, *labels, device=like.device),
        ):
            return example_losses(
                self.model, examples, self._scoring()[0], chunk_size, self._joined
            )

    def predictor(self) -> nn.Module:
        """A frozen copy of the model that the bounds speak of: the last iterate or the average."""
        with self.optimizer.predictor_weights():
            frozen = copy.deepcopy(self.model).eval().requires_grad_(False)
        if self.optimizer.steps:
            provenance.mark_trained(frozen.parameters())
        return frozen

    def bounds(self, *, evaluate: bool = True) -> dict[str, Bound]:
        """The bounds of `report`, by name."""
        return dict(self.report(evaluate=evaluate).bounds)

    def report(self, *, evaluate: bool = True) -> Report:
        """Every bound at this step. `evaluate` takes the pass over all examples that risks need."""
        loss: EvaluatedLoss | None
        losses, unevaluated = None, "needs the training error; pass evaluate=True"
        try:
            loss, note = self._scoring()
            losses = self._losses() if evaluate else None
        except NotClassificationError as error:
            loss, note, unevaluated = None, "", str(error)
        release = self.optimizer.release
        self._check_start()
        release.settle(self.model)
        if evaluate:
            release.agree(self._joined)
        report = build_report(
            release.tally,
            n=self._setup.n,
            loss=loss,
            train_error=None if losses is None else float(losses.mean()),
            losses=losses,
            seed=release.seed,
            unevaluated=unevaluated,
            delta=self._delta,
            candidates=release.candidates,
        )
        notes = [*report.notes, note, _AUGMENTED * self._examples.augmented]
        notes += self._objective_notes
        if self._classifies and "certificate" in report.bounds:
            notes.append(
                no_better_than_constant(report.bounds["certificate"], self._constant_error)
            )
        return dataclasses.replace(report, notes=tuple(filter(None, notes)))

    def memorized(self, count: int | None = None) -> list[tuple[int, float]]:
        """The training examples that the run holds most information about, the most first.

        Each is (its index in the training set, an estimate of a bound on that information in nats).
        Mislabelled and unusual examples tend to lead. `count` keeps only so many.
        """
        sums = estimates.example_sums(self.optimizer.release.settle(self.model))
        if isinstance(sums, str):
            raise InputError(f"the memorized examples are not known: leave_one_out {sums}")
        order = np.argsort(-sums[:, 0], kind="stable")
        kept = order if count is None else order[: check_integer("count", count)]
        return list(zip(kept.tolist(), (sums[kept, 0] / 2).tolist(), strict=True))

    @functools.cached_property
    def _constant_error(self) -> float:
        return commonest_class_error(self._examples, self._engine().chunk_size)

    @property
    def _setup(self) -> Setup:
        """The given settings, with the folds of a state that was loaded since."""
        setup = self.optimizer.release.recorder.ledger.setup
        assert setup is not None
        if setup is not self._given:
            if dataclasses.replace(self._given, folds=setup.folds) != setup:
                raise InputError("another accountant has taken over this optimizer; use that one")
            self._given = setup
        return setup

    def _holds_folds(self, groups: Sequence[Sequence[Tensor]]) -> bool:
        """Whether the run keeps Γ and r. Its first step settles that, from the sizes."""
        release, setup = self.optimizer.release, self._setup
        if (ledger := release.recorder.ledger).steps:
            return bool(setup.smoothing) or ledger.total(FOLD_SUMS) is not None
        if release.steps and self._engines:  # The first steps still wait for their entries.
            return self._engines[-1][1].fold_rows is not None
        fits = can_hold(setup.folds, sum(p.numel() for group in groups for p in group))
        if setup.smoothing and not fits:
            raise InputError(
                f"smoothing keeps a gradient for each of the {setup.folds:,} folds, which are too "
                "many for that; use fewer folds"
            )
        return fits

    def _scoring(self) -> tuple[EvaluatedLoss, str]:
        """The evaluated loss, and a note on it. The default one is fitted to the model's output."""
        if self._scoring_for is None:
            self._engine()
            self._scoring_for = fit_zero_one(self.model, self._examples, self._loss)
        return self._scoring_for

    def _draw(self, step: int) -> Draw:
        # Loading a state may change the seed that the batches and folds follow.
        given = (self._setup, self.optimizer.seed)
        if self._draws is None or (self._draws.setup, self._draws.seed) != given:
            self._draws = Draws(*given)
        return self._draws.at(step)

    def _engine(self) -> GradientEngine:
        """Built anew, with its checks, when the model is moved, frozen in part or switched."""
        groups = self.optimizer.release.trainable()
        key = (
            [(id(module), module.training) for module in all_modules(self.model)],
            [[(id(p), p.device, p.dtype) for p in group] for group in groups],
            self._setup,
            hold_folds := self._holds_folds(groups),
        )
        for known, engine in self._engines:
            if known == key:
                return engine
        guards.check_layers(self.model)
        if not any(groups):
            raise InputError("none of the optimizer's parameters requires a gradient")
        # The one for the same weights in the other mode stays, for loops that switch to and fro.
        self._engines = [pair for pair in self._engines[-1:] if pair[0][1:] == key[1:]]
        with self._withdrawing():
            engine = GradientEngine(
                self.model,
                groups,
                self._examples,
                self._loss,
                setup=self._setup,
                example_norms=self._example_norms,
                chunk_size=self._chunk_size,
                hold_folds=hold_folds,
            )
        with full_precision(engine.parameters[0].device):
            warnings, self._objective_notes = guards.check_objective(
                self.model,
                self._examples,
                self._loss,
                chunk_size=engine.chunk_size,
                clipped_at=engine.clipped_at,
            )
        self._engines.append((key, engine))
        self._warn(warnings)
        return engine

    def _check_start(self) -> None:
        """Before the first step, and again if other weights were loaded since."""
        if self.optimizer.steps or self.optimizer.release.independent_start:
            return
        if (weights := digest(self.model.parameters())) != self._checked_start:
            engine = self._engine()
            with full_precision(engine.parameters[0].device):
                self._warn(
                    guards.check_start(self.model, self._examples, self._loss, engine.chunk_size)
                )
            self._checked_start = weights

    def _warn(self, messages: list[str]) -> None:
        for message in messages:
            self.optimizer.release.warn(message)

    @contextmanager
    def _withdrawing(self) -> Iterator[None]:
        """A fault that a check finds late may have been there from the first step."""
        try:
            yield
        except (guards.MixingError, WrongGradientsError) as error:
            if self.optimizer.steps:
                mixes = isinstance(error, guards.MixingError)
                self.optimizer.release.void(str(error), scope="all" if mixes else "batches")
            raise

    def _join_ranks(self) -> None:
        ranks = Ranks.current()
        if ranks != self._joined:
            self.optimizer.release.join(ranks)
            weights = digest([*self.model.parameters(), *self.model.buffers()])
            if len(set(ranks.gather((self._setup, self.optimizer.steps, weights)))) > 1:
                raise InputError(
                    "the ranks differ in their data, settings or initial weights; give each the "
                    "whole training set, and seed the model alike"
                )
            self._joined = ranks

    def _describe_batch(
        self, rates: Sequence[StepRates], noise: Sequence[Sequence[Tensor]]
    ) -> list[Reader]:
        done, self._differentiated = self._differentiated, None
        release = self.optimizer.release
        fixed = statistics.FixedStateCheck(release.fixed_state(self.model))
        if (
            done is None
            or done.batch.step != release.steps + 1
            or not done.is_in(release.trainable())
        ):
            return [fixed]
        self._last_norms = done.sums.norms
        return [fixed, *done.readers(self._setup, rates, noise)]
