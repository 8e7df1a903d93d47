"""The one place where sampling, clipping, noise and accounting meet."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from itgen.core import guards
from itgen.core.checksums import digest
from itgen.core.claims import Claim, check_claims, measured, signatures
from itgen.core.evaluated_loss import ZERO_ONE, EvaluatedLoss, NotClassificationError
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.core.ranks import Ranks
from itgen.core.samplers import check_batch_size
from itgen.core.torch_streams import seeded_torch
from itgen.core.training_loss import ExampleLoss
from itgen.errors import InputError, check_delta, check_integer, check_number
from itgen.sgld.audit import statistics
from itgen.sgld.audit.behaviour import Behaviour
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.audit.recorder import Reader
from itgen.sgld.bounds import estimates
from itgen.sgld.bounds.report import build_report
from itgen.sgld.certifier.twin import sgld_predictor
from itgen.sgld.draws import Draw, Draws
from itgen.sgld.folds import choose_folds
from itgen.sgld.gradients.differentiated import Differentiated
from itgen.sgld.gradients.engine import GradientEngine
from itgen.sgld.gradients.engines import Engines
from itgen.sgld.gradients.tracing import Tracing
from itgen.sgld.gradients.units import Units
from itgen.sgld.optimizer import SGLD
from itgen.sgld.outside.rows import copy_warnings, outside_units
from itgen.sgld.outside.steering import Steering, check_precondition
from itgen.sgld.rates import StepRates
from itgen.sgld.scoring import Scoring
from itgen.theory import Bound, Report

_STEPS_FOR_EACH_GLANCE = 16


@dataclass(frozen=True, eq=False)
class Batch:
    """The examples of one step, as `Accountant.batches` gives them. A batch may be empty.

    Attributes:
        step: the step that it is for, counted from 1.
        indices: the positions of its examples in the training set.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = nn.Linear(2, 2)
        >>> optimizer = itgen.SGLD(model.parameters(), lr=1.0, noise_std=0.05, seed=0)
        >>> accountant = itgen.Accountant(
        ...     model, optimizer, TensorDataset(x, y), loss_fn=F.cross_entropy, clip_norm=1.0
        ... )
        >>> batch = next(accountant.batches(steps=1))
        >>> batch.step, len(batch.indices)
        (1, 200)
    """

    step: int
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)


class Accountant:
    """Draws the batches, clips and sums their gradients, and bounds what the steps reveal.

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
        smoothing: β in [0, 1). Each fold contributes a moving average of its gradients, which makes
            small batches certify well. The bounds that follow single examples are lost.
        planned_steps: the step at which the certificate is tightest; by default the `steps` that
            `batches` is first asked for. Fix it before training. A resumed run keeps its own.
        leave_one_out: whether to measure what the estimate of that name and `memorized` need; by
            default, where it costs little.
        partners: new examples from the same source, for `trajectory_cmi` and `haghifam`. They are
            never trained on, and must have had no say in the settings. A few hundred are enough.
        evaluated_loss: the loss that the bounds speak of; 0-1 by default.
        delta: the chance that the certificate may fail.
        candidates: the number of configurations, fixed in advance, that this one is chosen from.
        example_norms: whether to measure per-example norms without clipping; by default, where one
            backward pass gives them.
        chunk_size: examples in memory at a time; by default from the size of the model.
        collate_fn: makes a batch from a list of rows, as in a `DataLoader`.
        groups: each row's group, where rows belong together as a patient's visits do. The group is
            then the example: n, `batch_size`, `folds` and a batch's indices count groups, and
            `clip_norm` limits the mean gradient of a group's rows.
        claims: what to certify beside the error: `recall` and `precision` for each class, one
            class's as in `recall/1`, or any `Claim`. They divide `delta` equally with the error,
            and cannot change after the first step.
        class_weights: a weight for each class, applied after clipping and relative to the largest.
            Take them from your own knowledge or from other rows, never from `train_set`.
        outside_set: rows that were set aside at random before training, such as those of a learned
            start. Their gradient joins every step, and costs nothing.
        outside_groups: with `groups`, those of `outside_set`. No group may have rows in both sets.
        precondition: `kfac` whitens each weight matrix's gradients by Kronecker factors that are
            measured on `outside_set`, before they are clipped. That suits networks with hidden
            layers, and costs no information.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = nn.Linear(2, 2)
        >>> optimizer = itgen.SGLD(model.parameters(), lr=1.0, noise_std=0.05, seed=0)
        >>> options = dict(loss_fn=F.cross_entropy, clip_norm=1.0, claims=["recall/1"])
        >>> accountant = itgen.Accountant(model, optimizer, TensorDataset(x, y), **options)
        >>> for batch in accountant.batches(steps=3):
        ...     loss = accountant.backward(batch)
        ...     optimizer.step()
        >>> accountant.evaluate() < accountant.report().bounds["certificate"].risk < 0.5
        True
        >>> "pensia" in accountant.bounds(), accountant.gradient_path
        (True, 'one_pass')
        >>> new = torch.randn(50, 2)
        >>> list(accountant.measure_claims(TensorDataset(new, (new[:, 0] > 0).long())))
        ['recall/1']
        >>> accountant.predictor()(new).shape, len(accountant.memorized(5))
        (torch.Size([50, 2]), 5)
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
        groups: Any = None,
        claims: Sequence[Claim | str] = (),
        class_weights: Any = None,
        outside_set: Any = None,
        outside_groups: Any = None,
        precondition: str = "none",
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
        guards.check_modes_keep_weights(model)
        self.model, self.optimizer = model, optimizer
        examples = Examples(train_set, collate_fn=collate_fn)
        self._units = units = Units(examples, Grouping.of(groups, len(examples)), class_weights)
        n = check_integer(f"the number of {units.noun}", len(units), at_least=2)
        repeats = guards.check_repeats(examples, units.grouping)
        self._watch = guards.RowWatch(examples)
        claims = check_claims(claims, len(examples))
        batch_size = check_batch_size(sampling, batch_size, n)
        weights = sum(p.numel() for group in optimizer.release.trainable() for p in group)
        if folds is not None and check_integer("folds", folds, at_least=2) > n:
            raise InputError(f"{folds:,} folds are more than the {n:,} {units.noun}")
        self._given = Setup(
            n=n,
            sampling=sampling,
            batch_size=batch_size,
            clip_norm=None if clip_norm is None else check_number("clip_norm", clip_norm, above=0),
            folds=int(folds or choose_folds(n=n, batch_size=batch_size, parameters=weights)),
            any_folds=folds is None,
            smoothing=check_number("smoothing", smoothing, at_least=0, below=1),
            data=units.fingerprint(),
            class_weights=units.class_weights,
            claims=signatures(claims),
        )
        self._delta = check_delta(delta)
        # A search that was declared for the steps so far stays paid for.
        earlier = optimizer.release.candidates if optimizer.steps else 1
        optimizer.release.candidates = max(earlier, check_integer("candidates", candidates))
        self._planned = (
            None if planned_steps is None else check_integer("planned_steps", planned_steps)
        )
        check_precondition(precondition, outside_set, optimizer.release.declared_bound)
        self._steering: Steering | None = None
        if outside_set is not None:
            outside = outside_units(units, outside_set, outside_groups)
            self._steering = Steering(model, outside, precondition=precondition == "kfac")
            repeats = [*repeats, *copy_warnings(units, outside)]
        traced = leave_one_out or partners is not None
        needs_norms = clip_norm is not None or traced or self._steering is not None
        if leave_one_out is None:
            leave_one_out = Tracing.is_cheap(model, batch_size * weights)
        if partners is not None:
            partners = Units(Examples(partners, collate_fn=collate_fn), None, class_weights)
        self._tracing = Tracing(units, partners, examples=bool(leave_one_out))
        self._engines = Engines(
            model,
            optimizer.release,
            units,
            loss := ExampleLoss(loss_fn),
            example_norms=True if needs_norms else example_norms,
            chunk_size=None if chunk_size is None else check_integer("chunk_size", chunk_size),
        )
        self._scoring = Scoring(model, optimizer, units, loss, evaluated_loss, claims)
        self._behaviour = Behaviour(
            model, optimizer.release, examples, loss, evaluated_loss, claims
        )
        self._draws: Draws | None = None
        self._joined = Ranks()
        self._offered: tuple[Batch, Draw] | None = None
        self._differentiated: Differentiated | None = None
        optimizer.release.recorder.flush().adopt(self._given)
        optimizer.release.contributions, optimizer.release.rows = self._describe_batch, units.seen
        leaks = guards.check_targets_stay_out(examples, examples.collate_fn)
        for warning in (*repeats, *leaks, *units.warnings, *units.augmentation_warnings()):
            optimizer.release.warn(warning)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_draws": None, "_differentiated": None}

    @property
    def gradient_path(self) -> str:
        """How each example's gradient is computed.

        It starts with `one_pass`, the fastest way. Otherwise it is `vmap`, `loop` or `sums` (which
        gives no per-example norms), with the reason.
        """
        engine = self._engine()
        reason = engine.fallback_reason
        return engine.path_name + (f" (not in one pass: {reason})" if reason else "")

    def batches(self, steps: int) -> Iterator[Batch]:
        """Draw the batches of the next steps.

        Args:
            steps: how many steps to take.

        Yields:
            One batch for each step. Each needs `backward` and `optimizer.step()`, even if it is
            empty.
        """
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
        """Set each `.grad` to the sum of the batch's clipped gradients, divided by the batch size.

        Args:
            batch: the batch that `batches` gave last.

        Returns:
            The batch's mean training loss.
        """
        offered, draw = self._offered or (None, None)
        if draw is None or batch is not offered or batch.step != self.optimizer.steps + 1:
            raise InputError(
                "backward takes the batch that accountant.batches() last gave, before its step"
            )
        engine, ranks, self._differentiated = self._engine(), self._joined, None
        device = engine.parameters[0].device
        self._engines.check_start(self._setup)
        self.optimizer.release.differentiating()
        if batch.step % _STEPS_FOR_EACH_GLANCE == 0:
            self._check_rows(whole=False)
        self._scoring.claims()  # Refuses a faulty claim before the training, and not after it.
        self._behaviour.follow(engine, step=batch.step)
        with self._engines.withdrawing():
            engine.spot_check(draw.by_fold, seed=self.optimizer.seed, step=batch.step, ranks=ranks)
        if self._steering is not None:
            self.optimizer.release.steer = self._steering.prepare(
                engine, self.optimizer.state, self._setup, seed=self.optimizer.seed, step=batch.step
            )
        if engine.fold_rows is not None:
            engine.fold_rows.expect(draw.present, self.optimizer.state, self.optimizer.release)
        tracer = self._tracing.tracer(draw.by_fold, engine, self.optimizer.release, ranks)
        with (
            self._engines.withdrawing(),
            seeded_torch(self.optimizer.seed, "dropout", batch.step, ranks.rank, device=device),
        ):
            sums = engine.sums(
                draw.by_fold, draw.fold_ends, ranks, tracer.observe if tracer else None
            )
        if tracer is not None:
            tracer.finish()

        for parameter, view in zip(engine.parameters, engine.gradient.parameters, strict=True):
            parameter.grad = view.detach()
        release = self.optimizer.release
        source, checksum = release.noise_source, engine.gradient.checksum(release.passes)
        self._differentiated = Differentiated(source, batch.indices, sums, checksum, engine, tracer)
        return sums.loss.clone()  # The ledger reads its own later.

    def evaluate(self, dataset: Any = None, *, groups: Any = None) -> float:
        """Measure the predictor's error.

        Args:
            dataset: the rows to measure it on; by default the training set.
            groups: the group of each row of `dataset`. Each group then counts the same, as in the
                bounds.

        Returns:
            The mean evaluated loss.
        """
        return float(self._table(dataset, groups, claims=False)[:, 0].mean())

    def measure_claims(self, dataset: Any, *, groups: Any = None) -> dict[str, float | None]:
        """Measure the figure of each claim on other rows, such as a test set.

        Args:
            dataset: the rows.
            groups: the group of each row.

        Returns:
            Each claim's figure, by name; None if no row is known to meet its condition.
        """
        columns = self._table(dataset, groups, claims=True)[:, 1:].T
        pairs = zip(self._scoring.claims(), columns, strict=True)
        return {claim.name: measured(claim, losses) for claim, losses in pairs}

    def _table(self, dataset: Any, groups: Any, *, claims: bool) -> np.ndarray:
        if dataset is None and groups is not None:
            raise InputError("groups describes the rows of a dataset; pass that dataset too")
        self._join_ranks()
        engine, ranks = self._engine(), self._joined
        self._behaviour.follow(engine)
        with self._engines.withdrawing():
            return self._scoring.table(dataset, groups, engine.chunk_size, ranks, claims=claims)

    def predictor(self) -> nn.Module:
        """The model that the bounds speak of, which is the last iterate or the average.

        Returns:
            A frozen copy, in evaluation mode.
        """
        return sgld_predictor(self.model, self.optimizer, self._units.rows)

    def bounds(self, *, evaluate: bool = True) -> dict[str, Bound]:
        """Compute only the bounds of `report`.

        Args:
            evaluate: as for `report`.

        Returns:
            Each bound that holds, by name.
        """
        return dict(self.report(evaluate=evaluate).bounds)

    def report(self, *, evaluate: bool = True, claims: bool = True) -> Report:
        """Compute every bound at this step.

        Args:
            evaluate: take the pass over all examples that the certificate and the risks need.
            claims: False saves the time for the further claims. They keep their share of δ.

        Returns:
            The bounds that hold, and why the others do not.
        """
        table, unevaluated = None, "needs the training error; pass evaluate=True"
        try:
            loss: EvaluatedLoss | None = self._evaluated_loss()
            table = self._table(None, None, claims=claims) if evaluate else None
            self._scoring.check_range(unless=evaluate)
        except NotClassificationError as error:
            loss, unevaluated = None, str(error)
        release = self.optimizer.release
        self._engines.check_start(self._setup)
        self._check_rows(whole=evaluate)
        release.settle(self.model)
        if evaluate:
            release.agree(self._joined)
        report = build_report(
            release.tally,
            n=self._setup.n,
            loss=loss,
            train_error=None if table is None else float(table[:, 0].mean()),
            losses=None if table is None else table[:, 0],
            seed=release.seed,
            unevaluated=unevaluated,
            delta=self._delta,
            candidates=release.candidates,
            claims=() if table is None else self._scoring.claims(),
            claim_losses=table[:, 1:] if claims and table is not None else None,
        )
        notes = [*report.notes, *self._scoring.notes(), *self._engines.notes]
        if "certificate" in report.bounds:
            chunk_size = self._engine().chunk_size
            notes.append(self._scoring.against_constant(report.bounds["certificate"], chunk_size))
        grouped = self._units.grouping is not None
        return dataclasses.replace(report, notes=tuple(filter(None, notes)), grouped=grouped)

    def memorized(self, count: int | None = None) -> list[tuple[int, float]]:
        """Find the training examples that the run holds most information about.

        Mislabelled and unusual examples tend to lead. A group goes by the index of its first row.

        Args:
            count: how many to keep; by default all.

        Returns:
            Pairs of an index in the training set and an estimate of a bound on that information in
            nats, the largest first.

        Raises:
            InputError: if the run did not measure what `leave_one_out` needs.
        """
        sums = estimates.example_sums(self.optimizer.release.settle(self.model))
        if isinstance(sums, str):
            raise InputError(f"the memorized examples are not known: leave_one_out {sums}")
        order = np.argsort(-sums[:, 0], kind="stable")
        kept = order if count is None else order[: check_integer("count", count)]
        rows = kept if self._units.grouping is None else self._units.grouping.firsts[kept]
        return list(zip(rows.tolist(), (sums[kept, 0] / 2).tolist(), strict=True))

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

    def _check_rows(self, *, whole: bool) -> None:
        if not self._watch.holds(whole=whole):
            self.optimizer.release.void(guards.EDITED)

    def _evaluated_loss(self) -> EvaluatedLoss:
        if not self._scoring.is_fitted:
            self._engine()  # Refuses a faulty model before the loss is fitted to it.
        return self._scoring.loss()

    def _draw(self, step: int) -> Draw:
        # Loading a state may change the seed that the batches and folds follow.
        given = (self._setup, self.optimizer.seed)
        if self._draws is None or (self._draws.setup, self._draws.seed) != given:
            self._draws = Draws(*given)
        return self._draws.at(step)

    def _engine(self) -> GradientEngine:
        return self._engines.current(self._setup)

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
            self._behaviour.compare_ranks(ranks)
            self._joined = ranks

    def _describe_batch(self, rates: Sequence[StepRates], checksums: Tensor | None) -> list[Reader]:
        done, self._differentiated = self._differentiated, None
        release = self.optimizer.release
        fixed = statistics.FixedStateCheck(release.fixed_state(self.model))
        if done is None or not done.belongs_to(release):
            return [fixed]
        release.example_norms = done.sums.norms
        return [fixed, *done.readers(self._setup, rates, checksums)]
