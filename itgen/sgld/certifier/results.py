"""What a certified run gives: its predictor, that predictor's losses, and the report."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from torch import Tensor, nn

from itgen.core import guards, provenance
from itgen.core.calling import own_way_notes
from itgen.core.claims import Claim, with_masks
from itgen.core.examples import Examples
from itgen.core.groups import Grouping, by_example
from itgen.core.torch_streams import seeded_torch
from itgen.errors import InputError
from itgen.models.copying import independent_copy
from itgen.sgld.bounds.records import FOLDS
from itgen.sgld.bounds.report import PICKED_STEP, build_report
from itgen.sgld.certifier.guards.autocast import TRIED_ROWS
from itgen.sgld.certifier.guards.hidden import HiddenState
from itgen.sgld.certifier.run import CertifiedRun
from itgen.sgld.certifier.twin import twin_fault
from itgen.sgld.precision import full_precision
from itgen.theory import Bound, Report
from itgen.theory.bound import format_bound

_CONDITIONS = (
    "The certificate is about predictor(), without autocast. It assumes i.i.d. rows; initial "
    "weights, settings and preprocessing chosen without them; and training code that carries "
    "nothing from one batch to another. The bound on the average also assumes that the number of "
    "steps was fixed in advance."
)
_NO_TWIN = (
    "a copy of the model is not the function that was certified, since {}; reach layers and "
    "weights only through self, in methods, and let losses= use the model that it is given"
)
_LEARNS_LITTLE = (
    "The training error is high. If the model does better without itgen, try ten times the "
    "learning rate, since the optimizer takes fewer steps; then more epochs, or less noise. Try "
    "settings on other rows, or list them beforehand and give their number as candidates."
)
_RESCORED = (
    "The model, losses= or a claim gives other results than in the last report of this step, so it "
    "reads something that has changed, such as a global threshold. If you chose that by the "
    "results, THE CERTIFICATE DOES NOT HOLD: list the values beforehand, and count them as "
    "candidates."
)
_HIGH_ERROR, _SAMPLED_ROWS = 0.3, 256


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)


def _verdict(certificate: Bound, delta: float, train_error: float) -> tuple[str, ...]:
    verdict = (
        f"Certified: with probability {100 * (1 - delta):.10g}%, the risk of predictor() on new "
        f"examples from the same source is at most {format_bound(certificate.risk)}."
    )
    return (verdict, _LEARNS_LITTLE) if train_error > _HIGH_ERROR else (verdict,)


class Results:
    """Under `torch.distributed`, every rank must ask for the same results.

    Args:
        alone: a block in which the model lacks what its copy would lack, such as a trainer.

    Attributes:
        notes: further ones for the report.
    """

    def __init__(
        self, run: CertifiedRun, alone: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> None:
        self._alone = alone
        self._run, self._setting = run, run.setting
        self._losses: tuple[int, np.ndarray] | None = None
        self._sampled = np.empty(0)
        self._report: tuple[Any, Report] | None = None
        model, trained = run.setting.model, run.contributions.parameters
        self.notes = own_way_notes(model)
        self._hidden = HiddenState(model, trained, run.setting.view.probe, self._as_at_first)

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        with self._alone(), self._run.isolation.pristine():
            yield

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Inside this block the model is the predictor."""
        run, setting = self._run, self._setting
        with (
            self._as_at_first(),
            setting.release.substituted(run.average.values),
            guards.evaluation_mode(setting.model),
            full_precision(next(setting.model.parameters()).device),
        ):
            setting.statistics.measure(run.steps)
            yield

    @contextmanager
    def trying(self) -> Iterator[None]:
        """As `predicting`, with shaken weights: a layer that starts at zero hides all below it."""
        model, trained = self._setting.model, self._run.contributions.parameters
        with (
            self._as_at_first(),
            guards.trial_weights(model, trained),
            guards.evaluation_mode(model),
        ):
            yield

    def predictor(self, *, without: Any = None) -> nn.Module:
        """A frozen copy. A reference to the object `without` becomes None in it."""
        self._run.audit()
        with self.predicting():
            frozen = independent_copy(self._setting.model, without=without)
            probe = self._setting.view.fixed_probe()
            certified = probe(None)
        setting, trained = self._setting, self._run.contributions.parameters
        with self._run.isolation.pristine():
            if fault := twin_fault(frozen, setting.model, trained, probe, certified):
                raise InputError(_NO_TWIN.format(fault))
        frozen.zero_grad()
        if self._run.steps:
            provenance.mark_trained(frozen.parameters())
        return frozen.requires_grad_(False)

    def predictor_tensors(self) -> dict[Tensor, Tensor]:
        """For the model's trained parameters and its buffers, the predictor's values."""
        tensors = [*self._run.contributions.parameters, *self._setting.model.buffers()]
        with self.predicting():
            return {tensor: tensor.detach().clone() for tensor in tensors}

    def losses(self, examples: Examples) -> np.ndarray:
        """The predictor's loss on each row."""
        return self._table(examples, ())[:, 0]

    def _by_example(self, table: np.ndarray) -> np.ndarray:
        """With a row for each of the n examples, and a column for the error and for each claim."""
        setting, rows = self._setting, self._setting.rows.certified
        table = with_masks(table, setting.claims, rows)
        groups = None if setting.grouping is None else setting.grouping.owners[rows]
        return by_example(table, Grouping.of(groups, len(rows)))

    def _table(self, examples: Examples, claims: Sequence[Claim]) -> np.ndarray:
        setting = self._setting
        labels = ("evaluation", self._run.steps, setting.ranks.rank)
        device = next(setting.model.parameters()).device
        try:
            with self.predicting(), seeded_torch(setting.release.seed, *labels, device=device):
                table = setting.view.losses(examples, setting.ranks, claims)
                if examples is setting.certified and self._run.steps:
                    setting.warn(setting.view.check_reading())
                return table
        except guards.MixingError as error:
            self._run.refuse(str(error))

    def report(self) -> Report:
        run, setting = self._run, self._setting
        setting.meet_ranks()
        run.audit()
        table = self._current_table()
        setting.release.agree(setting.ranks)
        ledger = setting.release.settle()
        key = (ledger.steps, dict(ledger.voided), list(ledger.warnings), ledger.step_is_picked)
        if self._report is None or self._report[0] != key:
            at_plan = ledger.steps == ledger.planned
            self._report = (key, self._build(table, at_plan))
        return self._report[1]

    def _current_table(self) -> np.ndarray:
        """That of the last report, unless a step was taken or something outside has changed."""
        setting, steps = self._setting, self._run.steps
        kept = self._losses[1] if self._losses is not None and self._losses[0] == steps else None
        moved, sample = self._hidden.has_moved(), None if kept is None else self._other_sample()
        if not any(setting.ranks.gather(moved or sample is not None)) and kept is not None:
            return kept
        rows = self._table(setting.certified, setting.claims)
        table = self._by_example(rows)
        # A random model's sample differs from its table by its draws alone.
        drawn = rows[setting.certified.drawn_rows(_SAMPLED_ROWS)]
        self._losses, self._report = (steps, table), None
        self._sampled = drawn if sample is None else sample
        setting.warn([_RESCORED] * (kept is not None and not moved and not _same(kept, table)))
        setting.warn(self._hidden.warnings())
        self._try_autocast()
        return table

    def _other_sample(self) -> np.ndarray | None:
        """The predictor's losses and claims on some rows, if they are not those that were kept."""
        setting = self._setting
        take = functools.partial(
            setting.view.trial_losses, setting.certified, _SAMPLED_ROWS, setting.claims
        )
        with self.predicting():
            # Rows that a generator of the dataset's own augments differ at every reading.
            changed = not _same(sample := take(), self._sampled) and _same(sample, take())
        return sample if changed else None

    def _try_autocast(self) -> None:
        setting, autocast = self._setting, self._run.autocast
        if autocast.dtype is not None:
            with self.predicting():
                losses = functools.partial(setting.view.trial_losses, setting.certified, TRIED_ROWS)
                setting.warn(autocast.warnings(losses))

    def _build(self, table: np.ndarray, at_plan: bool) -> Report:
        setting, losses = self._setting, table[:, 0]
        report = build_report(
            setting.release.tally,
            n=setting.sizes.n,
            loss=setting.view.loss,
            train_error=float(losses.mean()),
            unevaluated="",
            delta=setting.options.delta,
            candidates=setting.release.candidates,
            losses=losses,
            seed=setting.release.seed,
            claims=setting.claims,
            claim_losses=table[:, 1:],
        )
        # The other bounds on the average rest on SGLD's update, or on each example's gradient.
        shown = ("certificate", FOLDS.name)
        bounds = {name: report.bounds[name] for name in shown if name in report.bounds}
        unavailable = {name: report.unavailable[name] for name in shown if name not in bounds}
        if not at_plan and FOLDS.name in bounds:
            del bounds[FOLDS.name]
            unavailable[FOLDS.name] = PICKED_STEP
        notes = (setting.summary(), *setting.view.notes, *self.notes)
        notes += (*self._run.autocast.notes(), _CONDITIONS)
        if (certificate := bounds.get("certificate")) is not None:
            notes += _verdict(certificate, setting.options.delta, float(losses.mean()))
        return dataclasses.replace(
            report,
            bounds=bounds,
            unavailable=unavailable,
            notes=notes,
            estimates={},
            grouped=setting.grouping is not None,
        )
