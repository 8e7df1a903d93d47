"""A batch's clipped gradient, summed for each fold, in chunks of bounded memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen._ranks import Ranks
from itgen.errors import InputError
from itgen.sgld import guards
from itgen.sgld.examples import Examples, tensors_in
from itgen.sgld.general import Looped, Vectorized, plain_gradients
from itgen.sgld.layers import Gradient, Segments
from itgen.sgld.one_pass import OnePass, UnsupportedError
from itgen.sgld.optimizer import CLIP_MARGIN
from itgen.sgld.training_loss import ExampleLoss

# How many numbers a chunk may hold: near the cache's size on a CPU, far more on an accelerator.
_CHUNK_NUMBERS = {True: 2**22, False: 2**28}
_FOLD_SUM_LIMIT = 2**30

Path = OnePass | Vectorized | Looped


def clip_factors(squared_norms: Tensor, clip_norm: float) -> Tensor:
    """min(1, ρ/‖g_i‖), one norm over all groups, less a margin for rounding."""
    return (clip_norm / CLIP_MARGIN / squared_norms.sum(1).sqrt()).clamp(max=1)


@dataclass(frozen=True)
class BatchSums:
    fold_sums: Tensor  # (folds in the batch, d); valid until the next batch
    norms: Tensor  # (examples, parameter groups), before clipping; NaN where not measured
    loss: Tensor  # summed over the batch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """In bfloat16 or TF32 a clipped gradient can exceed ρ."""
    backends: list[Any] = []
    if hasattr(torch.backends, "fp32_precision"):
        cuda, cudnn, mkldnn = (getattr(torch.backends, k) for k in ("cuda", "cudnn", "mkldnn"))
        backends = [cuda.matmul, cudnn.conv] if device.type == "cuda" else [mkldnn.matmul]
        key, exact = "fp32_precision", "ieee"
    else:
        backends = [torch.backends.cuda.matmul, torch.backends.cudnn]
        key, exact = "allow_tf32", False  # type: ignore[assignment]
    before = [getattr(backend, key) for backend in backends]
    try:
        for backend in backends:
            setattr(backend, key, exact)
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, value in zip(backends, before, strict=True):
            setattr(backend, key, value)


class GradientEngine:
    """Chooses the fastest path that agrees with a plain loop on this model, and runs it."""

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[Sequence[Tensor]],
        examples: Examples,
        loss: ExampleLoss,
        *,
        clip_norm: float | None,
        example_norms: bool | None,
        chunk_size: int | None,
    ) -> None:
        self._model, self._examples, self._loss = model, examples, loss
        self._clip_norm, self._chunk_size = clip_norm, chunk_size
        self._norms_required = clip_norm is not None or bool(example_norms)
        self.parameters = [p for group in groups for p in group]
        self._group_of = {p: number for number, group in enumerate(groups) for p in group}
        self.group_sizes = [sum(p.numel() for p in group) for group in groups]
        self._like = self.parameters[0]
        if len({(p.device, p.dtype) for p in self.parameters}) > 1:
            raise InputError(
                "the accountant needs all trained parameters on one device, in one dtype"
            )
        self._buffer = self._like.new_empty(0)
        self.fallback_reason = ""
        self._untried: list[type[Path]] = [] if example_norms is False else [OnePass]
        self._untried += [Vectorized, Looped] if self._norms_required else []
        with full_precision(self._like.device), guards.trial_weights(model, self.parameters):
            guards.check_examples_stay_apart(model, examples, self._like)
            with guards.evaluation_mode(model):
                guards.check_examples_stay_apart(model, examples, self._like)
        self._choose_path()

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
                    numbers += self._try(path, trials) / sizes[-1]
                    self._path = path
                except UnsupportedError as error:
                    self.fallback_reason = self.fallback_reason or str(error)
        fitting = int(_CHUNK_NUMBERS[self._like.is_cpu] / max(1, numbers))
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
        """Hold `path` against the loop, and return the size of its gradients on the last trial."""
        oracle = Looped(self._model, self.parameters, self._loss)
        if isinstance(path, Looped):
            return sum(g.size() for g in path(*trials[-1])[1].values())
        if isinstance(path, OnePass):
            path.find_shared_embeddings([inputs for inputs, _ in trials])
        with guards.evaluation_mode(self._model):
            for module in self._model.modules():
                if isinstance(module, nn.RNNBase) and not module.dropout:
                    module.train()  # cuDNN differentiates these in training mode only
            for trial in trials:
                expected = self._squared_norms(*oracle(*trial)).sum(1)
                try:
                    losses, gradients = path(*trial)
                except (RuntimeError, ValueError, IndexError) as error:
                    raise UnsupportedError(f"it fails on this model: {error}") from error
                error_size = (self._squared_norms(losses, gradients).sum(1) - expected).abs()
                if error_size.max() > 1e-3 * expected.max():
                    raise UnsupportedError("its norms differ from those of a plain loop")
        return sum(gradient.size() for gradient in gradients.values())

    def _squared_norms(self, losses: Tensor, gradients: dict[Tensor, Gradient]) -> Tensor:
        totals = losses.new_zeros(len(self.group_sizes), len(losses), dtype=torch.float64)
        for parameter, gradient in gradients.items():
            totals[self._group_of[parameter]] += gradient.squared_norms()
        return totals.T

    def sums(self, indices: np.ndarray, fold_sizes: np.ndarray, ranks: Ranks) -> BatchSums:
        """For a batch sorted by fold. Each rank takes a share, and one reduction joins them."""
        rows, d, groups = len(fold_sizes), sum(self.group_sizes), len(self.group_sizes)
        if rows * d > max(_FOLD_SUM_LIMIT, 4 * d):
            raise InputError(f"{rows:,} folds of {d:,} parameters do not fit; use fewer folds")
        lengths = [rows * d, len(indices) * groups, 1]
        if len(self._buffer) < sum(lengths):
            self._buffer = self._like.new_empty(sum(lengths) + lengths[1])
        buffer = self._buffer[: sum(lengths)].zero_()
        flat_sums, flat_norms, loss = buffer.split(lengths)
        fold_sums, norms = flat_sums.view(rows, d), flat_norms.view(len(indices), groups)
        columns = fold_sums.split([p.numel() for p in self.parameters], dim=1)
        sums = dict(zip(self.parameters, columns, strict=True))

        ends, share = np.cumsum(fold_sizes), ranks.share(len(indices))
        start = share.start
        with torch.enable_grad(), full_precision(self._like.device):
            while start < share.stop:
                left = share.stop - start
                stop = start + -(-left // -(-left // self.chunk_size))  # equal chunks
                first, last = np.searchsorted(ends, [start, stop - 1], side="right").tolist()
                if self._path is None:
                    last, stop = first, min(stop, int(ends[first]))
                edges = [0, *(ends[first:last] - start).tolist(), stop - start]
                segments = [(first + k, slice(*edges[k : k + 2])) for k in range(len(edges) - 1)]
                batch = self._examples.gather(indices[start:stop], self._like)
                try:
                    loss += self._add_chunk(batch, segments, sums, norms[start:stop])
                    start = stop
                except UnsupportedError as error:
                    # Control flow can take a batch where the trial did not go.
                    self.fallback_reason = self.fallback_reason or str(error)
                    self._choose_path()
        ranks.sum_(buffer)
        return BatchSums(fold_sums, norms.double(), loss[0].clone())

    def _add_chunk(
        self, batch: tuple[Any, Any], segments: Segments, sums: dict[Tensor, Tensor], norms: Tensor
    ) -> Tensor:
        if self._path is None:
            loss = self._loss(self._model(batch[0]), batch[1]).sum()
            grads = plain_gradients(loss, self.parameters)
            for parameter, grad in zip(self.parameters, grads, strict=True):
                sums[parameter][segments[0][0]] += grad.reshape(-1)
            norms.fill_(torch.nan)
            return loss.detach()
        losses, gradients = self._path(*batch)
        with torch.no_grad():
            squares = self._squared_norms(losses, gradients)
            norms.copy_(squares.sqrt())
            factors = None
            if self._clip_norm is not None:
                # An infinite norm must spoil the sum, not scale a finite gradient to nothing.
                factors = (clip_factors(squares, self._clip_norm) + 0 * squares.sum(1)).to(norms)
            for parameter, gradient in gradients.items():
                gradient.add_to(sums[parameter], segments, factors)
            return losses.sum()
