"""A batch's clipped gradient, summed for each fold, in chunks of bounded memory."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core import guards
from itgen.core.calling import call_model, eagerly, tensors_in
from itgen.core.examples import Sample
from itgen.core.guards.mixing import TRIAL_ROWS, Layout, check_apart
from itgen.core.guards.objective import check_differentiable
from itgen.core.guards.randomness import always_draws, find_randomness, steadied
from itgen.core.ranks import Ranks
from itgen.core.streams import stream, stream_seed
from itgen.core.torch_streams import seeded_globals
from itgen.core.training_loss import ExampleLoss
from itgen.errors import InputError
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.audit.statistics import BatchSums, clip_factors
from itgen.sgld.gradients.agreement import Agreement, DisagreementError, Path, group_norms
from itgen.sgld.gradients.fold_rows import FoldRows
from itgen.sgld.gradients.fold_sums import FoldSums
from itgen.sgld.gradients.general import Looped, Vectorized, plain_gradients
from itgen.sgld.gradients.layers import Clipped, Gradient, UnsupportedError
from itgen.sgld.gradients.one_pass import OnePass
from itgen.sgld.gradients.units import Units
from itgen.sgld.precision import full_precision

# A chunk holds about this many numbers: near the size of a CPU's cache, far more on an accelerator.
_CPU_CHUNK, _LARGEST_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**23, 2**26, 2**28
# A spot check costs about as much as three chunks, and more where chunks are tiny.
_CHUNKS_FOR_EACH_CHECK = 128
# Sees each chunk's gradients, with the chunk's position in the batch.
Observer = Callable[[int, Clipped], None]


class WrongGradientsError(InputError):
    """Steps were taken on gradients that were not each example's own."""


class GradientEngine:
    """Chooses the fastest path that agrees with a plain loop on this model, and runs it."""

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[Sequence[Tensor]],
        units: Units,
        loss: ExampleLoss,
        *,
        setup: Setup,
        example_norms: bool | None,
        chunk_size: int | None,
        hold_folds: bool,
    ) -> None:
        self._model, self._units, self._loss = model, units, loss
        self._examples = examples = units.rows
        self._setup, self._chunk_size = setup, chunk_size
        self.parameters = [p for group in groups for p in group]
        self._groups = groups
        self._like = self.parameters[0]
        if len({(p.device, p.dtype) for p in self.parameters}) > 1:
            raise InputError(
                "the accountant needs all trained parameters on one device, in one dtype"
            )
        self.fallback_reason = ""
        # A linear map of each example's gradient, before its norm is taken.
        self.transform: Callable[[dict[Tensor, Gradient]], dict[Tensor, Gradient]] | None = None
        self._untried: list[type[Path]] = [] if example_norms is False else [OnePass]
        self._untried += [Vectorized, Looped] if example_norms else []
        self._agreement = Agreement(model, groups, loss, setup.clip_norm)
        with self._trial():
            guards.check_examples_stay_apart(model, examples, self._like)
            few = examples.read(examples.varied_rows(TRIAL_ROWS), self._like)
            check_differentiable(self._forward(few)[1])
            with torch.no_grad():
                self._randomness = find_randomness(self._forward, few, self._like.device)
        self._choose_path()
        with self._trial():
            many = self._full_chunk()
            check_apart(
                self._model, self._forward, many, Layout.spot(len(many), 1), self._randomness
            )
        # Fixed now, since a later fallback on one rank changes the size of its chunks.
        chunks = math.ceil(setup.batch_size / self.chunk_size)
        self._check_interval = math.ceil(_CHUNKS_FOR_EACH_CHECK / chunks)
        self.fold_rows = FoldRows(groups, setup.folds, setup.smoothing) if hold_folds else None
        self._fold_sums = self.fold_rows or FoldSums(groups)
        self.gradient = self._fold_sums.gradient

    @property
    def path_name(self) -> str:
        return "sums" if self._path is None else self._path.name

    @property
    def clipped_at(self) -> float | None:
        """The clip norm, unless the trials' examples stayed far below it."""
        clip, largest = self._setup.clip_norm, self._agreement.largest_norm
        return None if clip is None or 0 < largest < clip / 4 else clip

    @contextmanager
    def _trial(self) -> Iterator[None]:
        shaken = guards.trial_weights(self._model, self.parameters)
        with torch.enable_grad(), eagerly(), full_precision(self._like.device), shaken:
            yield

    def _forward(self, sample: Sample) -> tuple[Any, Tensor]:
        inputs, targets = sample.batch()
        outputs = call_model(self._model, inputs)
        return outputs, self._loss(outputs, targets)

    def _choose_path(self) -> None:
        """Try a few varied rows in several orders, and then a chunk of full size."""
        examples = self._examples
        self._path: Path | None = None
        with self._trial():
            few = examples.read(examples.varied_rows(TRIAL_ROWS), self._like)
            # Under a collate_fn, the size of a batch follows its longest row.
            sizing = (
                few
                if examples.collate_fn
                else examples.read(np.arange(3) % len(examples), self._like)
            )
            activations = self._activation_numbers(*sizing.batch()) / len(sizing)
            self._size_chunks(activations)
            while self._untried and self._path is None:
                try:
                    path = self._untried.pop(0)(self._model, self.parameters, self._loss)
                    self._size_chunks(activations + self._try(path, few))
                    many = self._full_chunk()
                    if len(many) > len(few) and not isinstance(path, Looped):
                        self._agreement.check(
                            path, many, Layout.spot(len(many), 0), self._randomness
                        )
                    self._path = path
                except UnsupportedError as error:
                    self.fallback_reason = self.fallback_reason or str(error)
                    self._size_chunks(activations)

    def _full_chunk(self) -> Sample:
        largest = self._setup.batch_size + 4 * math.isqrt(self._setup.batch_size)  # if Poisson
        rows = self._examples.varied_rows(max(2, min(self.chunk_size, largest)))
        return self._examples.read(stream(0, "trial chunk").permutation(rows), self._like)

    def _size_chunks(self, numbers: float) -> None:
        """For examples that each take so many numbers."""
        # Each chunk reads all weights, frozen ones too, so a large model wants larger chunks.
        weights = sum(p.numel() for p in self._model.parameters())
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
            outputs = call_model(self._model, inputs)
        self._loss(outputs, targets)
        return sum(count for address, count in kept.items() if address not in weights)

    def _try(self, path: Path, few: Sample) -> int:
        """Hold `path` against the loop, and return the numbers that it keeps for an example."""
        if isinstance(path, Looped):
            return 2 * sum(p.numel() for p in self.parameters)
        if isinstance(path, OnePass):
            # Where nothing needs the norms, plain sums beat a layer that goes example by example.
            path.prepare(few, any_layer=Looped in self._untried)
        self._agreement.check(path, few, Layout.trial(len(few)), self._randomness)
        with guards.evaluation_mode(self._model):
            five = few.take(np.arange(5) % len(few))
            if always_draws(partial(call_model, self._model, five.batch()[0]), self._like.device):
                raise UnsupportedError("it is random in evaluation mode")
        with steadied(0, self._like.device):
            losses, gradients = path(five)
        return sum(gradient.size() for gradient in gradients.values()) // len(losses)

    def spot_check(self, indices: np.ndarray, *, seed: int, step: int, ranks: Ranks) -> None:
        """Now and then, repeat the trials on a chunk of the real batch. Each rank must call it.

        Raises MixingError or WrongGradientsError, on all ranks.
        """
        stretch, place = divmod(step, self._check_interval)
        own_seed = stream_seed(seed, "spot check", stretch)
        if place != own_seed % self._check_interval or len(self._units.rows_of(indices)) < 2:
            return
        share, failure = self._units.rows_of(indices[ranks.share(len(indices))]), None
        start = stream(own_seed, "chunk").integers(max(1, len(share) - self.chunk_size + 1))
        rows, device = share[start : start + self.chunk_size], self._like.device
        try:
            if len(rows) > 1:
                with eagerly(), full_precision(device), seeded_globals(own_seed, device=device):
                    sample = self._examples.read(rows, self._like)
                    self._check_chunk(sample, Layout.spot(len(rows), own_seed), step)
        except InputError as error:
            failure = error
        for found in filter(None, ranks.gather(failure)):
            raise found

    def _check_chunk(self, sample: Sample, layout: Layout, step: int) -> None:
        check_apart(self._model, self._forward, sample, layout, self._randomness)
        if self._path is None or isinstance(self._path, Looped):
            return
        try:
            self._agreement.check(self._path, sample, layout, self._randomness)
        except UnsupportedError as error:
            # Any other cause would have stopped an earlier step, before it could do harm.
            wrong = isinstance(error, DisagreementError) and step > 1
            self._fall_back(error)
            if wrong:
                raise WrongGradientsError(
                    "the gradient of an example in its batch differs from its gradient alone, so "
                    "earlier steps may have been clipped and counted wrongly; make the model's "
                    "backward pass treat each example on its own, and start again"
                ) from error

    def _fall_back(self, error: UnsupportedError) -> None:
        self.fallback_reason = self.fallback_reason or str(error)
        self._choose_path()

    def sums(
        self, indices: np.ndarray, ends: list[int], ranks: Ranks, observe: Observer | None = None
    ) -> BatchSums:
        """Leave G/b in `gradient`, for a batch whose folds stop at `ends`. Ranks share it out."""
        norms, loss = self._fold_sums.begin(len(ends), len(indices), ranks)
        share = ranks.share(len(indices))
        start, weights = share.start, sum(p.numel() for p in self.parameters)
        with eagerly(), full_precision(self._like.device):
            while start < share.stop:
                left = indices[start : share.stop]
                stop = start + self._units.fitting(left, self.chunk_size, weights)
                first, last = bisect.bisect(ends, start), bisect.bisect(ends, stop - 1)
                if self._path is None:
                    last, stop = first, min(stop, ends[first])
                edges = [0, *(end - start for end in ends[first:last]), stop - start]
                runs = [b - a for a, b in itertools.pairwise(edges)]
                chunk, observer = indices[start:stop], observe and partial(observe, start)
                try:
                    loss += self._add_chunk(chunk, first, runs, norms[start:stop], observer)
                    start = stop
                except UnsupportedError as error:
                    # Control flow can take a batch where the trial did not go.
                    self._fall_back(error)
            scatter = self._fold_sums.finish(self._setup.folds, self._setup.batch_size)
        return BatchSums(
            scatter, norms.clone(), loss / max(1, len(indices)), self._units.weights_of(indices)
        )

    def differentiate(self, units: Units, indices: np.ndarray) -> tuple[Tensor, Clipped]:
        """Each example's loss and clipped gradient, both times its weight."""
        assert self._path is not None
        losses, gradients = units.differentiate(self._path, indices, self._like, self.chunk_size)
        if self.transform is not None:
            gradients = self.transform(gradients)
        norms, factors = group_norms(self._groups, losses, gradients), None
        if self._setup.clip_norm is not None:
            joint = torch.linalg.vector_norm(norms, dim=1)
            factors = clip_factors(joint, self._setup.clip_norm).to(self._like)
        if (own := units.weights_of(indices)) is not None:
            weights = self._like.new_tensor(own)
            losses, factors = losses * weights, weights if factors is None else factors * weights
        return losses, Clipped(gradients, norms, factors)

    def chunks(self, units: Units, indices: np.ndarray) -> Iterator[Clipped]:
        """The clipped gradients of examples that are no part of the batch."""
        weights = sum(p.numel() for p in self.parameters)
        while len(indices):
            count = units.fitting(indices, self.chunk_size, weights)
            try:
                with eagerly(), full_precision(self._like.device):
                    chunk = self.differentiate(units, indices[:count])[1]
            except UnsupportedError as error:
                self._fall_back(error)
                continue
            indices = indices[count:]
            yield chunk

    def _add_chunk(
        self,
        indices: np.ndarray,
        first: int,
        runs: list[int],
        norms: Tensor,
        observe: Callable[[Clipped], None] | None,
    ) -> Tensor:
        """For examples of the folds from `first` on, `runs` of them in each."""
        if self._path is None:
            return self._add_sums(indices, self._fold_sums.target(first), norms)
        losses, chunk = self.differentiate(self._units, indices)
        norms.copy_(chunk.norms)
        if observe is not None:
            observe(chunk)
        self._fold_sums.add(chunk, first, runs)
        return losses.sum()

    def _add_sums(self, indices: np.ndarray, totals: list[Tensor], norms: Tensor) -> Tensor:
        """Without per-example gradients, for examples of one fold."""
        rows, shares = self._units.weighted_rows(indices)
        norms.fill_(torch.nan)
        added = self._like.new_zeros(())
        for start in range(0, len(rows), self.chunk_size):
            part = slice(start, start + self.chunk_size)
            with torch.enable_grad():
                losses = self._forward(self._examples.read(rows[part], self._like))[1]
                loss = (
                    losses if shares is None else losses * losses.new_tensor(shares[part])
                ).sum()
            for total, grad in zip(totals, plain_gradients(loss, self.parameters), strict=True):
                total += grad
            added = added + loss.detach()
        return added
