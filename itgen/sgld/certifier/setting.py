"""What stays the same throughout a certified run: the model, the rows, the release, the levels."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import ConcatDataset, DataLoader

from itgen.core import guards
from itgen.core.checksums import digest
from itgen.core.claims import check_claims, signatures
from itgen.core.examples import Examples
from itgen.core.groups import Grouping
from itgen.core.guards.generators import Generators
from itgen.core.ranks import Ranks
from itgen.core.seen_rows import SeenRows
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.sgld.audit.ledger import Ledger, Setup
from itgen.sgld.audit.replicas import replica_warnings
from itgen.sgld.certifier.evaluation import BatchHooks, EvaluatedView
from itgen.sgld.certifier.guards import attributes, averaging, stepping
from itgen.sgld.certifier.guards.buffers import check_layers
from itgen.sgld.certifier.guards.rows import overlap
from itgen.sgld.certifier.loading import FoldBatches, batching
from itgen.sgld.certifier.plan import Levels, Options, Sizes, describe
from itgen.sgld.certifier.predictor import NormStatistics
from itgen.sgld.release import Release

_TRAINED_BEFORE = (
    "this optimizer has taken steps already, so the weights have seen data without noise; build a "
    "new model and optimizer, or load the certifier's state_dict to resume; or pass "
    "independent_start=True if those steps read none of these rows"
)
_OVERLAP = (
    "{}, so whatever follows the validation results reads the training rows without noise; split "
    "the rows first, for example with random_split, and validate on the other part"
)


def choose_sizes(model: nn.Module, loader: Any, options: Options) -> Sizes:
    size, drop_last = batching(loader)
    rows = len(Grouping.of(options.groups, len(loader.dataset)) or loader.dataset)
    return Sizes.choose(model, rows=rows, batch_size=size, drop_last=drop_last, folds=options.folds)


class Setting:
    """Checks the user's objects, and divides the rows.

    Attributes:
        rows: which rows are reserved, and the batches.
        view: the rows and the loss that the certificate speaks of.
        certified: the rows of `view` that count.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: DataLoader,
        steps: int,
        options: Options,
        hooks: BatchHooks | None = None,
    ) -> None:
        self._wrappers, self._met = [], False
        if isinstance(model, nn.parallel.DistributedDataParallel):
            self._wrappers, model = [model], model.module
        if not isinstance(model, nn.Module):
            raise InputError(f"the model must be a torch module, not {type(model).__name__}")
        self.model, self.optimizer, self.options = model, optimizer, options
        self._loader, self.ranks = loader, Ranks.current()
        self.sizes = choose_sizes(model, loader, options)
        rows = len(loader.dataset)  # type: ignore[arg-type]
        self.grouping, claims = (
            Grouping.of(options.groups, rows),
            check_claims(options.claims, rows),
        )
        self._claims = signatures(claims)
        stepping.check_optimizer(optimizer, model)
        check_layers(model)
        guards.check_modes_keep_weights(model)
        for tensor in (*model.parameters(), *model.buffers()):
            # Spawned ranks may receive one model in shared memory, where their batches would meet.
            if self.ranks.size > 1 and tensor.is_cpu and tensor.is_shared():
                tensor.data = tensor.data.clone()
        self.levels = Levels.choose(self.sizes, steps, options)
        with attributes.preserved(model):
            chunk = max(8, 2 * self.sizes.batch_size)
            self.view = EvaluatedView(
                model, loader, options.eval_set, options.losses, chunk, self.grouping, hooks
            )
            self.claims = self.view.fit_claims(claims)
        # Wrapped, so that the watch reads as the batches do, through a Subset's present indices.
        as_read = Examples(ConcatDataset([loader.dataset]), collate_fn=list)
        self._watches = [guards.RowWatch(self.view.stored), guards.RowWatch(as_read)]
        self.release = Release(
            optimizer, seed=options.seed, independent_start=options.independent_start
        )
        self.release.candidates = options.candidates
        self.release.rows = SeenRows.of(self.view.stored, self.view.fingerprint, as_read)
        self.release.plan(steps)
        self.release.join(self.ranks)
        self.release.recorder.ledger.adopt(self._setup(self.levels))
        self.settings = stepping.Settings(optimizer)
        stepping.certified_optimizers.add(optimizer)
        self._divide_rows()
        self.keep_gradients_local()
        self.warn(self.view.warnings)

    def summary(self) -> str:
        planned = self.release.recorder.ledger.planned or 0
        return describe(self.sizes, self.levels, planned, "groups" if self.grouping else "rows")

    def edited_rows(self, *, whole: bool) -> str | None:
        """The fault, if the rows are no longer as they were. Unless `whole`, it is a glance."""
        return None if all(watch.holds(whole=whole) for watch in self._watches) else guards.EDITED

    def has_rows_of(self, loader: DataLoader) -> bool:
        """Whether another loader holds the same rows, as far as a sample of them shows."""
        if loader.dataset is self._loader.dataset:
            return True
        with seeded_globals(0, "fingerprint"):
            own, other = (self.view.examples(x).fingerprint() for x in (self._loader, loader))
        return own == other and len(loader.dataset) == len(self.view.rows)  # type: ignore[arg-type]

    def warn(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.release.warn(message)

    def keep_gradients_local(self) -> None:
        """Averaging over the ranks would mix their folds."""
        for wrapper in self._wrappers:
            wrapper.require_backward_grad_sync = False

    def meet_ranks(self) -> None:
        """Before the first batch or report in this process, of a new run or a resumed one."""
        if self.ranks.size > 1 and not self._met:
            self._wrappers = averaging.wrappers_of(self.model)
            self.keep_gradients_local()
            averaging.finish_pending_averages(self._wrappers)
            with Generators(self.view.rows.dataset).seeded(0):
                self.warn(replica_warnings(self.model, self.ranks, self.view.probe))
            self._met = True

    def check_start(self) -> None:
        """Just before the first batch of a new run."""
        self.settings.accept()
        if self.ranks.size > 1:
            weights = digest([*self.model.parameters(), *self.model.buffers()])
            own = (self._setup(self.levels), self.levels, self.options.lasting(), weights)
            if any(other != own for other in self.ranks.gather(own)):
                raise InputError(
                    "the ranks differ in their data, settings or initial weights; give each the "
                    "whole training set, and seed the model alike"
                )
            self.meet_ranks()
        if not self.options.independent_start:
            if stepping.has_stepped(self.optimizer):
                raise InputError(_TRAINED_BEFORE)
            with attributes.preserved(self.model):
                self.warn(self.view.check_start())

    def check_outside(self, validation: Examples) -> None:
        """Refuse validation rows that are training rows."""
        certain, evidence = overlap(self.view.rows, self.view.sources, validation)
        if certain:
            raise InputError(_OVERLAP.format(evidence))
        if evidence:
            doubt = "If they are copies, and the learning rate follows them, no bound holds."
            self.warn([f"{evidence}. {doubt}"])

    def state_dict(self) -> dict[str, Any]:
        return {
            "release": self.release.state_dict(),
            "levels": dataclasses.asdict(self.levels),
            "options": self.options.lasting(),
            "candidates": self.release.candidates,
            "settings": self.settings.state_dict(),
            "trained_layers": sorted(self.statistics.trained),
        }

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Refuse the state of a run with other rows or settings, before anything is changed."""
        for name, value in self.options.lasting().items():
            if value != (saved := state["options"][name]):
                raise InputError(
                    f"this state was saved with {name}={saved}; settings may not follow a run's "
                    "results, so pass the same value, or start from fresh weights"
                )
        setup = self._setup(Levels(**state["levels"]))
        Ledger.from_state(state["release"]["ledger"]).adopt(setup)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.levels = Levels(**state["levels"])
        self.release.load_state_dict(state["release"])
        self.release.recorder.ledger.adopt(self._setup(self.levels))
        self.release.candidates = max(self.options.candidates, state["candidates"])
        self.settings.load_state_dict(state["settings"])
        self._divide_rows()  # The seed is now the state's.
        self.statistics.trained = set(state["trained_layers"])

    def _setup(self, levels: Levels) -> Setup:
        return Setup(
            n=self.sizes.n,
            sampling="shuffle",
            batch_size=self.sizes.batch_size,
            clip_norm=None,
            folds=self.sizes.folds,
            data=self.view.fingerprint + (self.grouping.fingerprint() if self.grouping else ""),
            claims=self._claims,
            smoothing=levels.smoothing,
        )

    def _divide_rows(self) -> None:
        self.rows = FoldBatches(
            self._loader, self.sizes, self.release.seed, self.ranks, self.grouping
        )
        self.certified = self.view.part(self.rows.certified)
        self.statistics = NormStatistics(
            self.model, self.view, self.rows.reserved, self.sizes.batch_size
        )
