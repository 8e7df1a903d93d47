"""The kernels, for float32 tensors on the CPU. Shapes are checked here, since they check none."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch
from torch import Tensor

from itgen.sgld.fused import normal, products
from itgen.sgld.fused.compiling import ROWS

_OLDEST_NUMBA = (0, 61)
# Another thread is worth waking for so many multiplications.
_WORK_FOR_A_THREAD = 2**24


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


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

    def of_rows(
        self, rows: Tensor, span: slice, noise: Tensor, total: Tensor, scale: float, sums: Tensor
    ) -> None:
        """As `folds.add_products` for `rows[:, span]`. `noise` and `total` are that span's."""
        assert rows.is_contiguous() and span.stop <= rows.shape[1]
        assert noise.shape == total.shape == (span.stop - span.start,)
        assert sums.shape == (len(rows) + 1, len(rows))
        arrays = noise.numpy(), total.numpy(), np.float32(scale), sums.numpy()
        products.of_rows(rows.numpy(), span.start, *arrays)

    def of_outer(
        self,
        terms: tuple[Tensor, Tensor, Tensor],
        edges: np.ndarray,
        noise: Tensor,
        total: Tensor,
        scale: float,
        sums: Tensor,
    ) -> None:
        """For the grads, inputs and factors of `products.of_outer`."""
        grads, inputs, factors = map(_array, terms)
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
