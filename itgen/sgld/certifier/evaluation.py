"""The evaluated view of a row: in evaluation mode, on its own, and without augmentation.

Every loss that a certifier reports comes from `EvaluatedView.losses`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, default_collate

from itgen.core import guards
from itgen.core.calling import (
    Keywords,
    call_model,
    eagerly,
    label_key,
    map_tensors,
    scores,
    split_batch,
    tensors_in,
)
from itgen.core.claims import Claim
from itgen.core.evaluated_loss import EvaluatedLoss, NotClassificationError
from itgen.core.evaluation import (
    check_targets_keep,
    fit_claims,
    fit_zero_one,
    loss_table,
    trial_table,
    try_claims,
)
from itgen.core.examples import Examples, Sample, like_of
from itgen.core.groups import Grouping
from itgen.core.guards.mixing import Layout, check_apart, outputs_of
from itgen.core.guards.randomness import find_randomness
from itgen.core.guards.repeats import check_distinct_sources
from itgen.core.guards.threshold import Reading
from itgen.core.ranks import Ranks
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.sgld.certifier import unsaved
from itgen.sgld.certifier.guards import attributes
from itgen.sgld.certifier.guards.rows import check_same_rows
from itgen.sgld.certifier.pooling import quick_pooling
from itgen.sgld.certifier.scorers import (
    ROWS_ALONE,
    Inputs,
    Losses,
    Scorer,
    as_pair,
    log_loss,
    probe_on,
)

_LOSSES = "pass losses=, a function of (model, batch) that gives each row's loss in [0, 1]"
_AS_LOADED = "The certificate speaks of the rows as the training loader's dataset returns them."
_FROM_EVAL_SET = "The certificate speaks of the rows as eval_set gives them."
_HOOKED = (
    "The rows also pass through the batch hooks, as in validation. predictor() does not call "
    "those, so apply them to its inputs."
)
_UNCHECKED_START = (
    "itgen finds no target in these batches, so it cannot tell whether the initial weights already "
    "know the rows. If they were trained or chosen on any of them, THE CERTIFICATE DOES NOT HOLD. "
    "If they are random, or come from other data, say so with independent_start=True."
)
_REORDERED = (
    "A collate_fn that sorts or mixes the rows has the same effect; then pass as eval_set a "
    "DataLoader of the same rows whose collate_fn keeps them apart and in order"
)
_AUGMENTED = (
    "The rows are augmented at random, so the certificate speaks of augmented rows, and not of "
    "the plain ones. Pass eval_set= with the same rows without augmentation."
)
_AUGMENTED_BY_HOOKS = (
    "A batch hook changes the rows at random, also in validation, so the certificate speaks of "
    "augmented rows, and not of the plain ones. Let it augment only `if self.trainer.training`."
)


class BatchHooks(NamedTuple):
    """What a framework does to each batch on its way to the model.

    Attributes:
        whole: whether saved runs know the rows by their whole batches, as they do with `losses`.
    """

    apply: Callable[[Any], Any]
    whole: bool


class EvaluatedView:
    """The loader's rows, or those of `eval_set`, with the loss that is certified on them.

    Attributes:
        rows: all of them, reserved ones too, in the order of the loader's dataset.
        stored: the same rows before any batch hooks.
        notes, warnings: for the report.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader,
        eval_set: Any,
        losses: Losses | None,
        chunk: int,
        grouping: Grouping | None,
        hooks: BatchHooks | None = None,
    ) -> None:
        self._grouping, self._hooks, self._reading = grouping, hooks, Reading()
        self._model, self._losses, self._chunk = model, losses, chunk
        self._scorer = model if losses is None else Scorer(model, losses)
        self._collate_fn = (eval_set if isinstance(eval_set, DataLoader) else loader).collate_fn
        self._casts = losses is None
        with self._explaining():
            self.rows = self.examples(loader.dataset if eval_set is None else eval_set)
        self._casts = self.rows.casts = self._casts or not self._runs_uncast()
        self.stored = self.rows if hooks is None else self._unhooked(hooks)
        self.sources = [loader.dataset, self.rows.dataset]
        self.notes = [_AS_LOADED]
        if eval_set is not None:
            check_distinct_sources(loader.dataset, grouping)
            self.notes = [_FROM_EVAL_SET, *check_same_rows(*self.sources)]
        self.notes += [_HOOKED] * (hooks is not None)
        with self._explaining(), seeded_globals(0, "fingerprint"):
            self.fingerprint = self.stored.fingerprint()
            self.loss = self._fit_loss()
        self.warnings = guards.check_repeats(self.stored, grouping) + self._augmentation_warnings()
        if hooks is not None or self._collate_fn is not default_collate:
            collate_fn = self._with_hooks(self._collate_fn)
            self.warnings += guards.check_targets_stay_out(self.rows, collate_fn)
        weights = [p for p in model.parameters() if p.is_floating_point()]
        with guards.trial_weights(model, weights), guards.evaluation_mode(self._scorer):
            try:
                guards.check_examples_stay_apart(
                    self._scorer, self.rows, weights[0], batch_size=chunk
                )
                self._compare_alone(self.rows)
            except guards.MixingError as error:
                if self._collate_fn is default_collate:
                    raise
                raise guards.MixingError(f"{error}. {_REORDERED}") from None
            if isinstance(self._scorer, Scorer):
                self.warnings += self._scorer.check_targets(self.rows)

    def _augmentation_warnings(self) -> list[str]:
        if self.stored.augmented or self._hooks is None:
            return [_AUGMENTED] * self.stored.augmented
        with attributes.preserved(self._model), seeded_globals(0, "hooked rows"):
            self.rows.fingerprint()
        return [_AUGMENTED_BY_HOOKS] * self.rows.augmented

    def examples(self, rows: Any) -> Examples:
        """A dataset, or that of a loader with its own `collate_fn`, ready for `losses`."""
        collate_fn = self._collate_fn
        if isinstance(rows, DataLoader):
            picked = getattr(rows.sampler, "indices", None)
            collate_fn = rows.collate_fn
            rows = rows.dataset if picked is None else Subset(rows.dataset, picked)
        collate_fn = self._with_hooks(collate_fn)
        if self._losses is not None:
            collate_fn = functools.partial(as_pair, collate_fn)
        examples = Examples(rows, collate_fn=collate_fn)
        examples.casts = self._casts
        return examples

    @torch.no_grad()
    def _runs_uncast(self) -> bool:
        """Whether `losses` takes the batches in their own dtypes, which no cast then rounds."""
        like = like_of(self._model)
        try:
            with (
                eagerly(),
                attributes.preserved(self._model),
                guards.evaluation_mode(self._model),
                seeded_globals(0, "uncast", device=like.device),
            ):
                batch = self.rows.gather(self.rows.drawn_rows(2), like)[0]
                self._losses(self._model, batch)  # type: ignore[misc]
        except Exception:  # If the cast does not help either, a later check names the fault.
            return False
        return True

    def _check_cast_targets(self, examples: Examples) -> None:
        """Under `losses`, the targets lie within what the evaluation takes for inputs."""
        paired: Any = examples.collate_fn
        try:
            pairs = Examples(examples.dataset, collate_fn=lambda rows: paired(rows)[0])
            with seeded_globals(0, "targets"):
                pairs.gather(pairs.drawn_rows(2))
        except InputError:  # The batches have no form in which itgen knows a target.
            return
        check_targets_keep(pairs, like_of(self._model).dtype)

    def _with_hooks(self, collate_fn: Callable[[Any], Any]) -> Callable[[Any], Any]:
        hooks = self._hooks
        return collate_fn if hooks is None else lambda rows: hooks.apply(collate_fn(rows))

    def _unhooked(self, hooks: BatchHooks) -> Examples:
        if self._losses is None and not hooks.whole:
            with suppress(InputError), seeded_globals(0, "unhooked"):
                pairs = Examples(self.rows.dataset, collate_fn=self._collate_fn)
                pairs.gather(pairs.drawn_rows(2))
                return pairs
        return Examples(self.rows.dataset, collate_fn=functools.partial(as_pair, self._collate_fn))

    def part(self, indices: np.ndarray) -> Examples:
        part = Examples(Subset(self.rows.dataset, indices), collate_fn=self.rows.collate_fn)  # type: ignore[arg-type]
        part.casts = self._casts
        return part

    def fit_claims(self, listed: Sequence[Claim | str]) -> tuple[Claim, ...]:
        if not listed:
            return ()
        if self._losses is not None and not all(
            isinstance(x, Claim) and x.loss is None and not callable(x.given) for x in listed
        ):
            raise InputError(
                "with losses=, itgen sees no outputs or targets, so a claim can only pick rows: "
                "use itgen.Claim(name, given=booleans), or leave losses out"
            )
        claims = fit_claims(self._model, self.rows, None, listed)
        try_claims(self._scorer, self.rows, self.loss, claims)
        return claims

    def losses(self, examples: Examples, ranks: Ranks, claims: Sequence[Claim]) -> np.ndarray:
        """The `loss_table` under the model's present weights. Every rank calls it."""
        if self._losses is not None and examples.casts:
            self._check_cast_targets(examples)
        with guards.evaluation_mode(self._scorer):
            self._compare_alone(examples)
        with quick_pooling(self._model), self._explaining():
            return loss_table(self._scorer, examples, self.loss, claims, self._chunk, ranks)

    def trial_losses(
        self, examples: Examples, count: int, claims: Sequence[Claim] = ()
    ) -> np.ndarray:
        """The `trial_table` of some rows, with the same rows and random draws in every call."""
        like, rows = like_of(self._model), examples.drawn_rows(count)
        with (
            eagerly(),
            quick_pooling(self._model),
            seeded_globals(0, "trial losses", device=like.device),
        ):
            chunks = np.array_split(rows, -(-len(rows) // self._chunk))
            batches = (examples.gather(chunk, like) for chunk in chunks)
            parts = [trial_table(self._scorer, batch, (self.loss, claims)) for batch in batches]
        return torch.cat(parts).cpu().numpy()

    def check_reading(self) -> list[str]:
        """A warning if the predictor's single output may be meant for another threshold."""
        return self._reading.warnings(self._model, self.rows, self._chunk)

    def outputs(self, indices: np.ndarray) -> list[Tensor]:
        """Run the model on these rows as one batch, in the modes that it is in."""
        return self._outputs(self.rows.read(indices, like_of(self._model)), self._scorer)

    def _outputs(self, sample: Sample, scorer: nn.Module) -> list[Tensor]:
        with quick_pooling(self._model):
            return tensors_in(outputs_of(scorer, sample))

    def probe(self) -> list[Tensor]:
        """The `outputs` on one batch, with the same rows and global random draws in every call."""
        return self.fixed_probe()(None)

    def fixed_probe(self) -> Callable[[nn.Module | None], list[Tensor]]:
        """A `probe` of the model or a twin. It reads its batch once, as the dataset may vary it."""
        like = like_of(self._model)
        with torch.no_grad(), eagerly(), seeded_globals(0, "probed rows", device=like.device):
            sample = self.rows.read(self.rows.drawn_rows(self._chunk), like)
            batch = sample.collate(sample.items)
        sample = dataclasses.replace(sample, collate=lambda _: map_tensors(torch.clone, batch))

        @torch.no_grad()
        def probe(twin: nn.Module | None) -> list[Tensor]:
            scorer = self._scorer
            if twin is not None:
                scorer = scorer.of(twin) if isinstance(scorer, Scorer) else twin
            with eagerly(), seeded_globals(0, "probe", device=like.device):
                return [t.clone() for t in self._outputs(sample, scorer)]

        return probe

    def kept_probe(self, claims: Sequence[Claim]) -> Callable[[nn.Module], list[Tensor]]:
        """A probe for any twin, which holds one batch and neither the model nor the dataset."""
        with seeded_globals(0, "probe"):
            like = like_of(self._model)
            batch = self.rows.gather(self.rows.drawn_rows(self._chunk), like)
        wanted = (self.loss, claims)
        return functools.partial(probe_on, map_tensors(Tensor.cpu, batch), self._losses, wanted)

    def unsaved_tensors(self) -> dict[str, unsaved.Array]:
        """Tensors outside the `state_dict` that seem drawn at random, and reach the predictions."""
        like = like_of(self._model)

        @functools.cache  # Read once, since the model may hold the dataset's own tensors.
        def inputs() -> Any:
            return self.rows.gather(self.rows.drawn_rows(self._chunk), like)[0]

        @torch.no_grad()
        def probe() -> list[Tensor]:
            given = map_tensors(torch.clone, inputs())
            with eagerly(), seeded_globals(0, "probe", device=like.device):
                return [t.clone() for t in tensors_in(scores(call_model(self._scorer, given)))]

        return unsaved.drawn_and_read(self._model, probe)

    def check_start(self) -> list[str]:
        """A warning if the weights already fit the rows."""
        rows = self.rows if self._grouping is None else self.part(self._grouping.one_row_each())
        if self._losses is None:
            return guards.check_start(self._model, rows, log_loss, self._chunk)  # type: ignore[arg-type]
        try:
            collate_fn = self._with_hooks(self._collate_fn)
            pairs = Examples(rows.dataset, collate_fn=collate_fn)
            pairs.casts = self._casts
            batch = collate_fn([pairs.row(0)])
            inputs, _ = split_batch(batch)
        except InputError:
            return [_UNCHECKED_START]  # With no target to swap, there is no measure of chance.
        key = label_key(batch) if isinstance(inputs, Keywords) else None

        def loss(inputs: Any, targets: Any) -> Tensor:
            joined = [inputs, targets] if key is None else type(batch)({**inputs, key: targets})
            return self._scorer(joined)[0].double()

        return guards.check_start(Inputs(self._model), pairs, loss, self._chunk)  # type: ignore[arg-type]

    def _fit_loss(self) -> EvaluatedLoss:
        if isinstance(self._scorer, Scorer):
            with torch.no_grad(), guards.evaluation_mode(self._model):
                self._scorer.find_outputs(self.rows)
            return EvaluatedLoss(lambda outputs, _: outputs[0], low=0, high=1)
        try:
            loss, self._reading = fit_zero_one(self._model, self.rows, None)
        except (TypeError, RuntimeError) as error:
            raise InputError(
                f"itgen could not call the model on a batch's inputs ({error}); give it a forward "
                "method that takes them as the loader gives them and returns the scores, "
                f"or {_LOSSES}"
            ) from error
        self.notes += filter(None, [self._reading.note])
        return loss

    @torch.no_grad()
    def _compare_alone(self, examples: Examples) -> None:
        """A user's function may mix rows after the model, which only a few of its losses show."""
        if self._losses is not None and len(examples) > 1:
            like = like_of(self._model)
            sample = examples.read(examples.drawn_rows(ROWS_ALONE), like)
            run = functools.partial(outputs_of, self._scorer)
            order = stream(0, "rows alone").permutation(len(sample))
            layout = Layout([order], list(order[:, None]))
            check_apart(
                self._scorer, run, sample, layout, find_randomness(run, sample, like.device)
            )

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if isinstance(error, NotClassificationError):
                cause = str(error).partition(";")[0]  # Its remedy is an accountant's.
                raise InputError(
                    f"{cause}; for another task {_LOSSES}. If the collate_fn mixes labels, pass "
                    "as eval_set a DataLoader that does not"
                ) from None
            if "must be a pair" in str(error):
                raise InputError(f"{error}; for batches of another form, {_LOSSES}") from None
            raise
