"""Training a posterior, and certifying it on the same rows."""

import copy
import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from itgen.core.calling import call_model
from itgen.core.ranks import Ranks
from itgen.core.samplers import Sampler
from itgen.core.streams import stream
from itgen.data import Rows
from itgen.data.overlap import Sketch, Values
from itgen.errors import InputError, check_delta, check_integer, check_number, delta_warnings, warn
from itgen.pacbayes import defaults
from itgen.pacbayes.certificate import certify
from itgen.pacbayes.claims import ClassErrors, class_claims
from itgen.pacbayes.groups import check_groups
from itgen.pacbayes.independence import Independence, check_unseen
from itgen.pacbayes.objective import Objective
from itgen.pacbayes.posteriors.base import Draws, Embedded, Errors, Posterior
from itgen.pacbayes.posteriors.gaussian.network import GaussianNetwork
from itgen.pacbayes.posteriors.gaussian.trials import NetworkIndependence
from itgen.pacbayes.records import batch_of, table_of
from itgen.pacbayes.rows import (
    Data,
    grouping_of,
    index_warnings,
    note_augmentation,
    training_weights,
    unpack,
)
from itgen.sgld.audit.replicas import replica_warnings
from itgen.theory import Bound, Report

_PROBED_ROWS = 8
_FORMAT = 1
_COLUMNS = ("batch_gibbs_error", "c", "batch_bound", "kl")
_LOG_C_RATE = 0.05
_ALL_GRADIENTS: dict[str, Any] = {"materialize_grads": True}


class Learner:
    """Trains a posterior, a `SignNetwork` or a `GaussianNetwork`, and certifies it.

    The bound holds for all posteriors at once, so no argument but `delta`, `candidates`, `groups`
    and `claims` affects its validity. Under `torch.distributed` every rank makes the same calls on
    the same rows, and the work is shared out.

    Args:
        model: the posterior to train.
        rows: i.i.d. examples that the prior never saw, as (inputs, labels), (inputs, labels, ids),
            a map-style dataset or `itgen.data.Rows`. With a learned prior they need ids.
        objective: `catoni` minimizes Catoni's bound, and learns its C; `linear` minimizes L̂ +
            KL/`lam`.
        lam: λ of the linear objective; by default n.
        batch_size: the examples in a step; by default from n.
        lr: Adam's rate at the first step; by default from the kind of network and prior.
        decay_steps: over these steps the rate falls along a cosine to a fiftieth of `lr`, where it
            stays; by default from n.
        warmup_steps: the KL's weight rises from 0 over these steps. That keeps a network with a
            random prior from settling on a linear classifier.
        aggregation: how training sums over signs; see `expected_sign`.
        samples: sign vectors or networks for each row, where training samples them.
        delta: the chance that the certificate may fail.
        candidates: the number of priors and architectures, fixed in advance, that this one is
            chosen from. If the model is `sampled`, every run that you compare counts.
        draws: networks for each row, where the certificate samples them.
        independent_prior: declare that the prior and the feature map saw none of these rows, where
            itgen cannot rule that out. Rows that it knows they saw are refused regardless.
        seed: the seed of the batches and of all draws.
        groups: each row's group, unless the rows came from `learn_prior` and know theirs. The group
            is then the example, which n and `batch_size` count.
        claims: `recall` and `precision` for each class, or one class's as in `recall/yes`. They
            divide `delta` equally with the error. With groups there is no precision.
        class_weights: a weight for each class, in training.

    Attributes:
        optimizer: the Adam that trains the posterior.
        steps: the number of steps taken so far.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> learner = itgen.pacbayes.Learner(itgen.pacbayes.SignNetwork(2), (x, y)).fit(2)
        >>> error = learner.backward()  # One more step, by hand.
        >>> learner.optimizer.step()
        >>> report, errors = learner.certify()
        >>> errors.gibbs < learner.bounds()["certificate"].risk < 1
        True
        >>> learner.load_state_dict(learner.state_dict())
        >>> learner.report().steps, learner.record(after=1)["step"]
        (3, array([2, 3]))
    """

    # A split has looked for repeated rows in all of a file's columns, and a run sketches them.
    _from_split = False

    def __init__(
        self,
        model: Posterior,
        rows: Data,
        *,
        objective: str = "catoni",
        lam: float | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        decay_steps: int | None = None,
        warmup_steps: int = 0,
        aggregation: str = "auto",
        samples: int | None = None,
        delta: float = 0.05,
        candidates: int = 1,
        draws: int | None = None,
        independent_prior: bool = False,
        seed: int = 0,
        groups: Any = None,
        claims: Sequence[str] = (),
        class_weights: Any = None,
    ) -> None:
        if not isinstance(model, Posterior):
            raise InputError(
                f"the model must be a SignNetwork or a GaussianNetwork, not {type(model).__name__}"
                "; wrap a torch network as GaussianNetwork(network, classes=...)"
            )
        self.model, self.steps = model, 0
        self._inputs, self._targets, self._ids = unpack(model, rows)
        check_unseen(model, self._ids)
        note_augmentation(model, rows)
        self._embedded: tuple[object, Embedded] | None = None
        self._grouping = grouping = grouping_of(rows, len(self._targets), groups)
        self._weights = training_weights(model, self._targets, grouping, class_weights)
        self.claims = class_claims(claims, model, grouped=grouping is not None)
        self.n = n = len(self._targets if grouping is None else grouping)
        if batch_size is None:
            batch_size = defaults.default_batch_size(n)
        if samples is None:
            samples = 2 if model.sampled else 32
        self._batch_size = min(n, check_integer("batch_size", batch_size))
        self._given_lr = None if lr is None else check_number("lr", lr, above=0)
        self._given_decay = (
            None if decay_steps is None else check_integer("decay_steps", decay_steps)
        )
        self._warmup_steps = check_integer("warmup_steps", warmup_steps, at_least=0)
        samples = check_integer("samples", samples)
        self._loss = model.training_loss(aggregation=aggregation, samples=samples)
        self._delta = check_delta(delta)
        self.candidates = check_integer("candidates", candidates)
        self._draws = None if draws is None else check_integer("draws", draws)
        self.seed = check_integer("seed", seed, at_least=0)
        self._sampler = Sampler("shuffle", n=n, batch_size=self._batch_size, seed=seed)
        self._objective = Objective(objective, n=n, delta=delta / candidates, lam=lam)
        # Computed features may differ by rounding between machines, so ids come first.
        known_by = table_of(self._inputs) if self._ids is None else self._ids
        self._data = _digest([self._targets, known_by])
        self._data += "" if grouping is None else grouping.fingerprint()
        trained = [model.weights, [self._objective.log_c]]
        self.optimizer = torch.optim.Adam([{"params": part} for part in trained])
        self.optimizer.register_step_post_hook(self._count_step)
        self._terms: list[int] = []
        self._joined = Ranks()
        self._monitored: Tensor | None = None
        self._pending: list[Tensor] = []
        self._record = [torch.empty(0, len(_COLUMNS), dtype=torch.float64)]
        self._follow_model()
        columns: tuple[Any, ...] = (self._inputs, self._targets, self._ids)
        self._independence = (
            NetworkIndependence(*columns, grouping=grouping, vouched=independent_prior)
            if isinstance(model, GaussianNetwork)
            else Independence(*columns, vouched=independent_prior)
        )
        self._independence.ids_follow_content = isinstance(rows, Rows)
        if not self._from_split:
            self._independence.check_repeats(model, rows, grouping)
            self._independence.warnings += map(warn, index_warnings(rows, groups))
        self._check_independence()
        self._note_rows()

    def _check_independence(self) -> list[str]:
        """The warnings so far. Also before each report, as another prior may have been loaded."""
        if not self._from_split:
            check_groups(self.model, self._ids, self._grouping, vouched=self._independence.vouched)
        self._independence.check(self.model)
        return self._independence.warnings

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy of a torch optimizer has no hooks.
        vars(self).update(state)
        self.optimizer.register_step_post_hook(self._count_step)

    # Not fixed when the learner is built, since a state that it loads may bring a learned prior.
    @property
    def _kind(self) -> dict[str, bool]:
        signs = not isinstance(self.model, GaussianNetwork)
        return {"learned": bool(self.model.seen.size), "signs": signs}

    @property
    def _lr(self) -> float:
        return self._given_lr or defaults.default_lr(**self._kind)

    @property
    def _decay_steps(self) -> int:
        return self._given_decay or defaults.default_steps(self.n, **self._kind)

    def backward(self) -> Tensor:
        """Draw the next batch, and leave its gradients in `.grad` for `optimizer.step()`.

        Returns:
            The batch's Gibbs error, as training measures it.
        """
        ranks, model = self._join_ranks(), self.model
        weights = model.weights
        if self._placement != (weights[0].device, weights[0].dtype):
            self._follow_model()
        examples = self._sampler.indices(self.steps + 1)
        indices = examples if self._grouping is None else self._grouping.rows_of(examples)
        share = ranks.share(len(indices))
        sums = weights[0].new_zeros(1 + sum(w.numel() for w in weights))
        with torch.enable_grad(), torch.autocast(model.device.type, enabled=False):
            if share.stop > share.start:
                mine = torch.from_numpy(indices[share]).to(model.device, non_blocking=True)
                batch = Embedded(self._rows.features[mine], self._rows.targets[mine])
                generator = stream(self.seed, "signs", self.steps)
                draws = Draws(generator, len(indices), share, self.steps / self._decay_steps)
                losses = self._loss(batch, draws, self.steps, self._terms)
                if self._weights is not None:
                    losses = losses * losses.new_tensor(self._weights[indices[share]])
                loss = losses.sum()
                parts = [loss.detach(), *torch.autograd.grad(loss, weights, **_ALL_GRADIENTS)]
                sums = torch.cat([part.flatten() for part in parts])
        return self._set_gradients(ranks.sum_(sums) / len(examples))

    def fit(self, steps: int | None = None) -> "Learner":
        """Train the posterior.

        Args:
            steps: how many more steps to take; by default what is left of `decay_steps`.

        Returns:
            The learner itself.
        """
        left = max(0, self._decay_steps - self.steps) if steps is None else steps
        for _ in range(check_integer("steps", left, at_least=0)):
            self.backward()
            self.optimizer.step()
        return self

    def report(self) -> Report:
        """Certify the posterior, in one pass over the rows with frozen weights.

        Returns:
            The certificates and the estimate of the information. The figure to quote is
            `bounds["certificate"].risk`.
        """
        return self.certify()[0]

    def bounds(self) -> dict[str, Bound]:
        """Compute only the bounds of `report`.

        Returns:
            Each bound that holds, by name.
        """
        return dict(self.report().bounds)

    def certify(self, *, quick: bool = False) -> tuple[Report, Errors]:
        """Certify the posterior, and keep the errors that were measured on the way.

        Args:
            quick: leave the claims unstated, and take a twentieth of the draws where the error is
                sampled. The certificate is then looser, and still valid.

        Returns:
            The report, and the errors of its pass over the rows.
        """
        self._join_ranks()
        self._check_independence()
        key = (self.seed, "quick certificate" if quick else "certificate", self.steps)
        rows, model = self._embed(), self.model
        errors = model.measure(rows, draws=self._draws, key=key, quick=quick)
        if errors.n != self.n:
            raise InputError(f"a {model.describe()} takes rows as independent, and no groups")
        unit = "rows" if self._grouping is None else "groups"
        setting = f"{model.describe()}; i.i.d. {unit}; {self._independence.grounds(model)}"
        passes = None if quick else ClassErrors(model, rows, self._draws, key)
        settings = (self.steps, self._delta, self.candidates, self.claims)
        report = certify(model, errors, setting, *settings, passes)
        warnings = (*self._independence.warnings, *delta_warnings(self._delta))
        return replace(report, warnings=warnings, grouped=self._grouping is not None), errors

    def record(self, after: int = 0) -> dict[str, np.ndarray]:
        """The figures of each step, for monitoring. `batch_bound` is no guarantee.

        Args:
            after: leave out the steps up to and including this one.

        Returns:
            The columns `step`, `batch_gibbs_error`, `c`, `batch_bound`, and `kl`, which is taken
            after the step.
        """
        self._flush()
        tail, missing = [], self.steps - after
        for part in reversed(self._record):
            tail.append(part[max(0, len(part) - missing) :])
            if (missing := missing - len(part)) <= 0:
                break
        columns = dict(zip(_COLUMNS, torch.cat(tail[::-1]).numpy().T, strict=True))
        return {"step": np.arange(after + 1, self.steps + 1), **columns}

    def state_dict(self) -> dict[str, Any]:
        """Save the run.

        Returns:
            All that a resume needs, the model included. `torch.load(weights_only=True)` accepts it.
        """
        self._flush()
        self._record = [torch.cat(self._record)]
        return {
            "format": _FORMAT,
            "setup": self._setup(),
            "steps": self.steps,
            "candidates": self.candidates,
            "model": self.model.state_dict(),
            "objective": self._objective.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "terms": list(self._terms),
            "record": self._record[0],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue a saved run. The learner must have the same rows and settings.

        Args:
            state: what `state_dict` returned.
        """
        if state.get("format") != _FORMAT:
            raise InputError(
                f"this state has format {state.get('format')!r}, and a Learner reads format "
                f"{_FORMAT}; pass what Learner.state_dict returned, or upgrade itgen"
            )
        for key, value in self._setup().items():
            if (old := ({"claims": []} | state["setup"])[key]) != value:
                change = "other data" if key == "data" else f"{key}={old!r}, not {value!r}"
                raise InputError(
                    f"the {state['steps']:,} steps so far were taken with {change}; continue with "
                    "the same data and settings, or start afresh"
                )
        self.model.load_state_dict(state["model"])
        check_unseen(self.model, self._ids)
        self.candidates = max(self.candidates, state.get("candidates", 1))
        self._objective.load_state_dict(state["objective"])
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.steps, self._terms = state["steps"], list(state["terms"])
        self._record, self._pending, self._monitored = [state["record"].cpu()], [], None
        self._rows = self._embed()

    @torch.no_grad()
    def _set_gradients(self, means: Tensor) -> Tensor:
        """Add the KL's gradient to the batch's, which follows its error in `means`."""
        model, error = self.model, means[0]
        with torch.enable_grad():
            kl = model.kl(error.dtype)
        c, bound = self._objective(error, kl)
        weight = min(1.0, (self.steps + 1) / (self._warmup_steps + 1)) / (self.n * c)
        weights = model.weights
        pulls = torch.autograd.grad(kl, weights, weight, **_ALL_GRADIENTS)
        gradients = means[1:].split([w.numel() for w in weights])
        for tensor, pull, gradient in zip(weights, pulls, gradients, strict=True):
            tensor.grad = pull.add_(gradient.view_as(pull))
        factor = defaults.rate_factor(self.steps, self._decay_steps)
        for group, rate in zip(self.optimizer.param_groups, (self._lr, _LOG_C_RATE), strict=True):
            group["lr"] = rate * factor
        self._monitored = torch.stack([error, c.to(error), bound.to(error)])
        return error

    def _count_step(self, *_: Any) -> None:
        if self._monitored is None:
            raise InputError("call learner.backward() before each optimizer.step()")
        self._pending.append(torch.cat([self._monitored, self.model.kl().detach()[None]]))
        self._monitored = None
        self.steps += 1
        if self.model.fitted is not self._noted:
            self._note_rows()

    def _flush(self) -> None:
        if self._pending:
            self._record.append(torch.stack(self._pending).cpu().double())
            self._pending = []

    def _note_rows(self) -> None:
        """A posterior that becomes a prior must know the rows that trained it."""
        if self._ids is None:
            self.model.fitted_without_ids = True
        else:
            self.model.fitted = np.union1d(self.model.fitted, self._ids)
            known = any(np.isin(self._ids, s.cleared).all() for s in self.model.origin.fitted)
            if not (known or self._from_split):
                values = Values([table_of(self._inputs).cpu().float().numpy()])
                sketch = Sketch.of(values, seen=slice(None), cleared=self._ids)
                self.model.origin.fitted.append(sketch)
        self._noted = self.model.fitted

    def _setup(self) -> dict[str, Any]:
        return {
            "data": self._data,
            **self.model.settings(),
            "objective": "catoni" if self._objective.log_c.requires_grad else "linear",
            "lam": self._objective.lam,
            "batch_size": self._batch_size,
            "seed": self.seed,
            "draws": self._draws,
            "claims": sorted(claim.name for claim in self.claims),
        }

    def _embed(self) -> Embedded:
        """The rows' features, computed anew only if the model has moved or its map has changed."""
        model = self.model
        like, weights = model.weights[0], model.feature_map.state_dict().values()
        key = (like.device, like.dtype, id(model.feature_map), _digest(weights))
        if self._embedded is None or self._embedded[0] != key:
            targets = torch.from_numpy(self._targets).to(model.device)
            self._embedded = (key, Embedded(model.embed(self._inputs), targets, self._grouping))
        return self._embedded[1]

    def _follow_model(self) -> None:
        like = self.model.weights[0]
        self._placement = (like.device, like.dtype)
        self._rows = self._embed()
        self._objective.to(like)
        # Loading moves the optimizer's state to its parameters' devices.
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def _join_ranks(self) -> Ranks:
        """Check that the ranks agree, and give all of them the first one's weights.

        A prior that each rank learned for itself may differ by rounding.
        """
        ranks = Ranks.current()
        if ranks != self._joined:
            mine = (self._setup(), self.steps, _digest([self.model.seen]))
            if any(other != mine for other in ranks.gather(mine)):
                raise InputError(
                    "the ranks differ in their data or settings; give each all the rows, and the "
                    "same arguments"
                )
            if ranks.size > 1:
                for tensor in (*self.model.parameters(), *self.model.buffers()):
                    torch.distributed.broadcast(tensor.data, 0)
                probe = functools.partial(_outputs_on, self.model, self._inputs[:_PROBED_ROWS])
                self._independence.warnings += map(warn, replica_warnings(self.model, ranks, probe))
            self._rows, self._joined = self._embed(), ranks
        return ranks


def _outputs_on(model: Posterior, inputs: Any) -> Any:
    """Of the part that is the user's: the network, or the feature map."""
    features = model.embed(inputs)
    if not isinstance(model, GaussianNetwork):
        return features
    return call_model(model.network_with({}).eval(), batch_of(features, model.shift))


def _digest(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if isinstance(array, Tensor | np.ndarray) and 0 not in array.shape:
            values = array if isinstance(array, Tensor) else torch.tensor(array.copy())
            values = values.detach().cpu().contiguous().flatten()
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()
