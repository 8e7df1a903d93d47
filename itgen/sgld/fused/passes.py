"""The kernels, for float32 tensors on the CPU. Shapes are checked here, since they check none."""

import functools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn

from itgen.sgld.fused import normal, products, weights
from itgen.sgld.fused.compiling import ROWS
from itgen.sgld.update import Move

_OLDEST_NUMBA = (0, 61)
_KINDS = (Tensor, nn.Parameter)
# Another thread is worth waking for so many multiplications.
_WORK_FOR_A_THREAD = 2**24


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True), np.float32)


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in _KINDS
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.is_neg()
    )


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """For each process, since a fork does not copy threads."""
    return ThreadPoolExecutor(os.cpu_count(), "itgen")


class Passes:
    # Beyond this, the products among the folds are a job for a matrix library.
    most_folds = 32

    def __init__(self) -> None:
        if numba.version_info.short < _OLDEST_NUMBA or numba.config.DISABLE_JIT:
            raise ImportError(f"Numba {numba.__version__} is too old, or is switched off")
        self.fill_normal(np.empty(1, np.float32), 1.0, np.random.SFC64(0), 2)

    def fill_normal(self, out: np.ndarray, std: float, bits: np.random.SFC64, block: int) -> None:
        words = np.empty(block // 2, np.uint64)
        normal.fill(out, np.float32(std), bits.state["state"]["state"], words)

    def survey(self, tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
        """Their checksums and squared norms; None if one is not laid out for it."""
        if not all(map(_is_plain, tensors)):
            return None
        places = np.array([(t.data_ptr(), t.numel()) for t in tensors], np.int64).reshape(-1, 2)
        checksums, squares = np.zeros(len(places), np.int64), np.zeros(len(places))
        weights.survey(places, checksums, squares)
        return torch.from_numpy(checksums), torch.from_numpy(squares)

    def can_update(self, parameters: Sequence[Tensor], state: Mapping[Tensor, dict]) -> bool:
        for parameter in parameters:
            own, shape = state.get(parameter, {}), parameter.shape
            for tensor in (parameter, parameter.grad, own.get("velocity"), own.get("average")):
                if tensor is not None and not (_is_plain(tensor) and tensor.shape == shape):
                    return False
        return True

    def update(self, moves: Sequence[Move], clip_factor: float, share: float) -> Tensor:
        """As `update.move_plainly`, but with ξ for the noise, where `can_update` allows it.

        Returns the weights' checksums before and after, as two rows.
        """
        places, factors = [], []
        for parameter, noise, state, rates in moves:
            if rates.momentum and noise is not None and "velocity" not in state:
                state["velocity"] = torch.zeros_like(parameter)
            gradient, lr = parameter.grad, rates.lr
            rate = 0.0 if gradient is None else -lr * clip_factor
            parts = parameter, noise if gradient is None else gradient, noise
            addresses = map(_address, (*parts, state.get("velocity"), state.get("average")))
            places.append((parameter.numel(), *addresses))
            factors.append((-lr * rates.weight_decay, rate, rates.noise_std, rates.momentum))
        checksums = np.zeros((2, len(moves)), np.int64)
        tables = np.array(places, np.int64), np.array(factors, np.float32)
        # So that autograd refuses a graph that was built on the former weights.
        torch.autograd.graph.increment_version([m.parameter for m in moves if m.noise is not None])
        weights.update(*tables, np.float32(share), checksums)
        return torch.from_numpy(checksums)

    def of_rows(
        self, rows: Tensor, span: slice, noise: Tensor, total: Tensor, scale: float, sums: Tensor
    ) -> None:
        """As `folds.add_products` for `rows[:, span]`. `noise` and `total` are that span's."""
        assert rows.is_contiguous() and span.stop <= rows.shape[1]
        assert noise.shape == total.shape == (span.stop - span.start,)
        assert sums.shape == (len(rows) + 1, len(rows))
        arrays = noise.numpy(), total.numpy(), np.float32(scale), sums.numpy()
        products.of_rows(rows.numpy(), span.start, *arrays)

    def of_vectors(self, grads: Tensor, factors: Tensor, edges: np.ndarray, *target: Any) -> None:
        """As `of_outer`, for gradients that are written out."""
        ones = np.ones((grads.shape[0], 1), np.float32)
        self._of_outer(ones, _array(grads), _array(factors), edges, *target)

    def of_outer(
        self, terms: tuple[Tensor, Tensor, Tensor], edges: np.ndarray, *target: Any
    ) -> None:
        """For the grads, inputs and factors of `products.of_outer`, with an axis of positions.

        `target` has the last arguments of `of_rows`.
        """
        grads, inputs, factors = map(_array, terms)
        grads, inputs = (x.reshape(len(factors), x.shape[2]) for x in (grads, inputs))
        self._of_outer(grads, inputs, factors, edges, *target)

    def _of_outer(
        self,
        grads: np.ndarray,
        inputs: np.ndarray,
        factors: np.ndarray,
        edges: np.ndarray,
        noise: Tensor,
        total: Tensor,
        scale: float,
        sums: Tensor,
    ) -> None:
        (count, height), width = grads.shape, inputs.shape[1]
        assert len(inputs) == len(factors) == edges[-1] == count
        assert noise.shape == total.shape == (height * width,)
        assert sums.shape == (len(edges), len(edges) - 1)
        given = grads, inputs, factors, edges, noise.numpy(), total.numpy(), np.float32(scale)
        parts = min(torch.get_num_threads(), count * height * width // _WORK_FOR_A_THREAD)
        if parts < 2:
            products.of_outer(*given, sums.numpy(), 0, height)
            return
        share = -(-height // (parts * ROWS)) * ROWS
        jobs = [
            (np.zeros(sums.shape), top, min(height, top + share)) for top in range(0, height, share)
        ]
        list(_threads(os.getpid()).map(lambda job: products.of_outer(*given, *job), jobs))
        sums += torch.from_numpy(np.sum([job[0] for job in jobs], 0))
