"""A batch's clipped gradient, summed for each fold, in chunks of bounded memory."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core import guards
from itgen.core.calling import count_examples, one_by_one, tensors_in
from itgen.core.examples import Examples
from itgen.core.ranks import Ranks
from itgen.core.training_loss import ExampleLoss
from itgen.errors import InputError
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.audit.statistics import BatchSums, clip_factors
from itgen.sgld.gradients.fold_sums import FoldSums
from itgen.sgld.gradients.general import Looped, Vectorized, plain_gradients
from itgen.sgld.gradients.layers import Gradient, UnsupportedError
from itgen.sgld.gradients.one_pass import OnePass
from itgen.sgld.precision import full_precision

# A chunk holds about this many numbers: near the size of a CPU's cache, far more on an accelerator.
_CPU_CHUNK, _LARGEST_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**23, 2**26, 2**28

Path = OnePass | Vectorized | Looped


class GradientEngine:
    """Chooses the fastest path that agrees with a plain loop on this model, and runs it."""

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[Sequence[Tensor]],
        examples: Examples,
        loss: ExampleLoss,
        *,
        setup: Setup,
        example_norms: bool | None,
        chunk_size: int | None,
    ) -> None:
        self._model, self._examples, self._loss = model, examples, loss
        self._setup, self._chunk_size = setup, chunk_size
        self.parameters = [p for group in groups for p in group]
        self._groups = groups
        self._like = self.parameters[0]
        if len({(p.device, p.dtype) for p in self.parameters}) > 1:
            raise InputError(
                "the accountant needs all trained parameters on one device, in one dtype"
            )
        self.fallback_reason = ""
        self._untried: list[type[Path]] = [] if example_norms is False else [OnePass]
        self._untried += [Vectorized, Looped] if example_norms else []
        with full_precision(self._like.device), guards.trial_weights(model, self.parameters):
            guards.check_examples_stay_apart(model, examples, self._like)
        self._choose_path()
        self._fold_sums = FoldSums(groups)
        self.gradient = self._fold_sums.gradient

    @property
    def path_name(self) -> str:
        return "sums" if self._path is None else self._path.name

    def _choose_path(self) -> None:
        self._path: Path | None = None
        sizes = (3, 5)  # A length that happens to equal one of them cannot equal both.
        with (
            torch.enable_grad(),
            full_precision(self._like.device),
            guards.trial_weights(self._model, self.parameters),
        ):
            trials = [
                self._examples.gather(guards.trial_batch(self._examples, size), self._like)
                for size in sizes
            ]
            numbers = self._activation_numbers(*trials[0]) / sizes[0]
            while self._untried and self._path is None:
                try:
                    path = self._untried.pop(0)(self._model, self.parameters, self._loss)
                    numbers += self._try(path, trials)
                    self._path = path
                except UnsupportedError as error:
                    self.fallback_reason = self.fallback_reason or str(error)
        # Each chunk reads all weights and their sums, so a large model wants larger chunks.
        weights = sum(p.numel() for p in self.parameters)
        on_cpu = min(_LARGEST_CPU_CHUNK, max(_CPU_CHUNK, 24 * weights))
        fitting = int((on_cpu if self._like.is_cpu else _ACCELERATOR_CHUNK) / max(1, numbers))
        self.chunk_size = self._chunk_size or max(4, fitting)

    def _activation_numbers(self, inputs: Any, targets: Any) -> int:
        """How many numbers a forward pass keeps for its backward pass, the weights apart."""
        weights = {p.untyped_storage().data_ptr() for p in self._model.parameters()}
        kept = {x.untyped_storage().data_ptr(): x.numel() for x in tensors_in(inputs)}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided:
                kept[tensor.untyped_storage().data_ptr()] = tensor.numel()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = self._model(inputs)
        self._loss(outputs, targets)
        return sum(count for address, count in kept.items() if address not in weights)

    def _try(self, path: Path, trials: Sequence[tuple[Any, Any]]) -> int:
        """Hold `path` against the loop, and return the numbers that it keeps for an example."""
        oracle = Looped(self._model, self.parameters, self._loss)
        if isinstance(path, Looped):
            return 2 * sum(p.numel() for p in self.parameters)
        if isinstance(path, OnePass):
            path.find_shared_embeddings([inputs for inputs, _ in trials])
        with guards.evaluation_mode(self._model, differentiable=True):
            for trial in trials:
                expected = torch.cat(
                    [
                        self._norms(*oracle(*one))
                        for one in one_by_one(trial, count_examples(trial[1]))
                    ]
                )
                try:
                    losses, gradients = path(*trial)
                except (RuntimeError, ValueError, IndexError) as error:
                    raise UnsupportedError(f"it fails on this model: {error}") from error
                if (self._norms(losses, gradients) - expected).abs().max() > 1e-3 * expected.max():
                    raise UnsupportedError("its norms differ from those of a plain loop")
        return sum(gradient.size() for gradient in gradients.values()) // len(losses)

    def _norms(self, losses: Tensor, gradients: dict[Tensor, Gradient]) -> Tensor:
        """(examples, groups), in float64."""
        groups = [[g.norms() for p in group if (g := gradients.get(p))] for group in self._groups]
        stacks = [torch.stack(norms or [torch.zeros_like(losses)]) for norms in groups]
        return torch.stack(
            [torch.linalg.vector_norm(s, dim=0, dtype=torch.float64) for s in stacks], 1
        )

    def sums(self, indices: np.ndarray, ends: list[int], ranks: Ranks) -> BatchSums:
        """Leave G/b in `gradient`, for a batch whose folds stop at `ends`. Ranks share it out."""
        norms, loss = self._fold_sums.begin(len(ends), len(indices), ranks)
        share = ranks.share(len(indices))
        start = share.start
        with full_precision(self._like.device):
            while start < share.stop:
                left = share.stop - start
                stop = start + math.ceil(left / math.ceil(left / self.chunk_size))
                first, last = bisect.bisect(ends, start), bisect.bisect(ends, stop - 1)
                if self._path is None:
                    last, stop = first, min(stop, ends[first])
                edges = [0, *(end - start for end in ends[first:last]), stop - start]
                runs = [b - a for a, b in itertools.pairwise(edges)]
                batch = self._examples.gather(indices[start:stop], self._like)
                try:
                    loss += self._add_chunk(batch, first, runs, norms[start:stop])
                    start = stop
                except UnsupportedError as error:
                    # Control flow can take a batch where the trial did not go.
                    self.fallback_reason = self.fallback_reason or str(error)
                    self._choose_path()
            scatter = self._fold_sums.finish(self._setup.folds, self._setup.batch_size)
        return BatchSums(scatter, norms.clone(), loss / max(1, len(indices)))

    def _add_chunk(
        self, batch: tuple[Any, Any], first: int, runs: list[int], norms: Tensor
    ) -> Tensor:
        """For examples of the folds from `first` on, `runs` of them in each."""
        if self._path is None:
            with torch.enable_grad():
                loss = self._loss(self._model(batch[0]), batch[1]).sum()
            grads = plain_gradients(loss, self.parameters)
            for total, grad in zip(self._fold_sums.target(first), grads, strict=True):
                total += grad
            norms.fill_(torch.nan)
            return loss.detach()
        with torch.enable_grad():
            losses, gradients = self._path(*batch)
        norms.copy_(measured := self._norms(losses, gradients))
        factors = None
        if self._setup.clip_norm is not None:
            joint = torch.linalg.vector_norm(measured, dim=1)
            factors = clip_factors(joint, self._setup.clip_norm).to(norms)
        adders = {
            number: gradient.adders(factors, runs)
            for number, parameter in enumerate(self.parameters)
            if (gradient := gradients.get(parameter))
        }
        for run in range(len(runs)):
            totals = self._fold_sums.target(first + run)
            for number, add in adders.items():
                add[run](totals[number])
        return losses.sum()
