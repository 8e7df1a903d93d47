"""A certificate for a training loop of your own."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from itgen.core.claims import Claim
from itgen.core.examples import Examples
from itgen.errors import check_integer
from itgen.sgld.certifier.guards import stepping
from itgen.sgld.certifier.plan import Options
from itgen.sgld.certifier.results import Results
from itgen.sgld.certifier.run import CertifiedRun
from itgen.sgld.certifier.setting import Setting
from itgen.sgld.certifier.state import check_state, load_run, save_run
from itgen.sgld.certifier.unsaved import ADVICE
from itgen.theory import Report

_UNSAVED = (
    "The predictions read tensors that the state_dict lacks, such as {}. A model that is rebuilt "
    f"from a state_dict is certified only if it has the same ones. {ADVICE}"
)


class Certifier:
    """Certifies the error of a model that you train with your own loss, optimizer and loader.

    The rows are divided at random into folds, and each batch comes from one of them. The optimizer
    steps once for each round of the folds, on the noisy mean of their normalized gradients. Under
    `torch.distributed` every rank makes the same calls on the whole dataset, and they share the
    folds.

    Args:
        model: any module. Its rows may interact in training mode, as with batch norm.
        optimizer: any torch optimizer that reads only the gradients, such as AdamW.
        loader: an ordinary `DataLoader` of i.i.d. rows. Only its sampler is replaced.
        steps: the planned steps of the optimizer. The noise is chosen for them, and the certificate
            is tightest at the last; it holds at every step.
        seed: the seed of the folds, the batches, the noise and all random draws within a batch;
            None draws one.
        noise: a factor on the noise. More noise costs accuracy, and brings the certificate closer
            to the error.
        losses: a function of (model, batch) that gives each row's loss in [0, 1]. By default it is
            the 0-1 loss, of (input, target) pairs or of dicts with `labels`.
        eval_set: the loader's rows in the same order, without augmentation; a dataset, or a
            `DataLoader` if they need another `collate_fn`.
        independent_start: declare that the initial weights never saw these rows, as is usual for a
            pretrained model.
        folds: the batches for each step; by default 16, or fewer for a small dataset.
        smoothing: the share of its earlier gradients that each fold keeps; by default from the
            sizes.
        average_power: predict with the average of the iterates that weights step t by t^power; None
            predicts with the last iterate.
        delta: the chance that the certificate may fail.
        candidates: the number of configurations, fixed in advance, that this one is chosen from.
        groups: the group of each row of the loader's dataset, where rows belong together as a
            patient's visits do. The group is then the example: folds hold whole groups, a pass
            reads one random row of each, and the certificate is about a row of a new group.
            Validation rows must be of other groups.
        claims: what to certify beside the error, as for `Accountant`.

    Examples:
        >>> x = torch.randn(500, 2)
        >>> rows = TensorDataset(x, (x[:, 0] > 0).long())
        >>> train_set, validation_set = torch.utils.data.random_split(rows, [400, 100])
        >>> model = nn.Linear(2, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        >>> loader = DataLoader(train_set, batch_size=50)
        >>> certifier = itgen.Certifier(model, optimizer, loader, steps=3, seed=0)
        >>> for inputs, labels in certifier.batches():
        ...     F.cross_entropy(model(inputs), labels).backward()
        ...     stepped = certifier.step()
        itgen takes one optimizer step for every 4 batches, one from each fold ...
        >>> certifier.evaluate(validation_set) < certifier.report().bounds["certificate"].risk
        True
        >>> certifier.load_state_dict(certifier.state_dict())
        >>> certifier.steps, certifier.predictor()(x).shape
        (3, torch.Size([500, 2]))
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        loader: DataLoader,
        *,
        steps: int,
        seed: int | None = None,
        noise: float = 1.0,
        losses: Callable[[Any, Any], Any] | None = None,
        eval_set: Any = None,
        independent_start: bool = False,
        folds: int | None = None,
        smoothing: float | None = None,
        average_power: float | None = 3,
        delta: float = 0.05,
        candidates: int = 1,
        groups: Any = None,
        claims: Sequence[Claim | str] = (),
    ) -> None:
        options = Options(
            seed=seed,
            noise=noise,
            losses=losses,
            eval_set=eval_set,
            independent_start=independent_start,
            folds=folds,
            smoothing=smoothing,
            average_power=average_power,
            delta=delta,
            candidates=candidates,
            groups=groups,
            claims=claims,
        )
        self._last_step = check_integer("steps", steps)
        self._setting = Setting(model, optimizer, loader, self._last_step, options)
        self._begun: tuple[CertifiedRun, Results] | None = None
        self._announced = False
        self._outside_values: list[float] = []
        self._setting.settings.trust(self._outside_values)
        self._outside: tuple[Any, Examples] | None = None

    @property
    def steps(self) -> int:
        """The number of optimizer steps taken so far."""
        return self._setting.release.steps

    def batches(self, steps: int | None = None) -> Iterator[Any]:
        """Draw the training batches, in the place of the loader. The first call prints the plan.

        Args:
            steps: how many steps of the optimizer to take; by default the planned ones that remain.

        Yields:
            Batches in the loader's form, each from one fold. Each needs a call of `step`.
        """
        last_step = self._last_step
        if steps is not None:
            last_step = self.steps + check_integer("steps", steps, at_least=0)
        if self._begun is None:
            self._setting.check_start()
            self._begun = self._begin(CertifiedRun(self._setting))
        run = self._begun[0]
        if not self._announced and self._setting.ranks.rank == 0:
            print(self._setting.summary())
        self._announced = True
        with closing(run.batches(last_step)) as batches:
            yield from batches

    def step(self) -> bool:
        """Take the batch's gradient, in the place of `optimizer.step()` and `zero_grad()`.

        Returns:
            Whether the optimizer has stepped, so that `if certifier.step(): scheduler.step()`.
        """
        run = self._current()[0]
        is_first = run.open is not None and not run.turn
        if is_first and run.is_checking and stepping.caller_scales_gradients():
            run.refuse(stepping.SCALER)
        return run.step()

    def report(self) -> Report:
        """Certify `predictor()` at this step. It takes one pass over the rows.

        Returns:
            The report. The figure to quote is its `bounds["certificate"].risk`.
        """
        return self._current()[1].report()

    def predictor(self) -> nn.Module:
        """The model that the certificate speaks of.

        Returns:
            A frozen copy, in evaluation mode.
        """
        return self._current()[1].predictor()

    def evaluate(self, validation_set: Any) -> float:
        """Measure the predictor's error on rows that it does not train on.

        Args:
            validation_set: a dataset or a loader.

        Returns:
            The mean loss. `ReduceLROnPlateau` may follow this value.
        """
        results = self._current()[1]
        if self._outside is None or self._outside[0] is not validation_set:
            self._setting.check_outside(examples := self._setting.view.examples(validation_set))
            self._outside = (validation_set, examples)
        value = float(results.losses(self._outside[1]).mean())
        self._outside_values.append(value)
        return value

    def state_dict(self) -> dict[str, Any]:
        """Save the run.

        Returns:
            All that an exact resume needs, with the optimizer's state. Save the model and any
            scheduler yourself.
        """
        optimizer = copy.deepcopy(self._setting.optimizer.state_dict())
        return save_run(self._current()[0]) | {"optimizer": optimizer}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue a saved run. The noise and the planned step stay those that it began with.

        Args:
            state_dict: what `state_dict` returned.
        """
        check_state(self._setting, state_dict)
        if self._begun is not None:
            self._begun[0].stop()
        self._setting.optimizer.load_state_dict(copy.deepcopy(state_dict["optimizer"]))
        run = load_run(self._setting, state_dict)
        self._begun = self._begin(run) if run.steps or run.turn else None

    def _begin(self, run: CertifiedRun) -> tuple[CertifiedRun, Results]:
        with (results := Results(run)).trying():
            names = ", ".join(list(self._setting.view.unsaved_tensors())[:3])
        results.notes += [_UNSAVED.format(names)] * bool(names)
        return run, results

    def _current(self) -> tuple[CertifiedRun, Results]:
        """Until the first batch the user may still move, load or freeze the model."""
        if self._begun is not None:
            return self._begun
        run = CertifiedRun(self._setting)
        return run, Results(run)
