"""Keeping float32 arithmetic in float32: in bfloat16 or TF32 a clipped gradient can exceed ρ."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

# torch has a flag for each library, and in newer versions also a switch for each kind of operation.
# Reading a flag raises where the two disagree, so they are changed and put back together.
_HAS_SWITCHES = hasattr(torch.backends, "fp32_precision")
_CUDA: Any = torch.backends.cuda
_CUDNN: Any = torch.backends.cudnn
_MKLDNN: Any = torch.backends.mkldnn


def _switches(device_type: str) -> list[Any]:
    if not _HAS_SWITCHES:
        return []
    if device_type == "cuda":
        return [_CUDA.matmul, _CUDNN.conv, _CUDNN.rnn]
    return [_MKLDNN.matmul, _MKLDNN.conv, _MKLDNN.rnn]


def _flag(read: Callable[[], Any]) -> Any:
    """Its value; None if the user has set the switches, so that it cannot be read anyway."""
    try:
        return read()
    except RuntimeError:
        return None


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and reduced-precision products, where they are on."""
    kind = device.type
    matmul = _flag(torch.get_float32_matmul_precision)
    reduced_matmul = matmul not in (None, "highest")
    reduced_cudnn = kind == "cuda" and _flag(lambda: _CUDNN.allow_tf32)
    with ExitStack() as restore:
        if reduced_matmul or reduced_cudnn:
            # Setting a flag sets switches too, so these are put back last.
            for switch in _switches("cuda") + _switches("cpu"):
                restore.callback(_put_back, switch, switch.fp32_precision)
        if reduced_matmul:
            restore.callback(torch.set_float32_matmul_precision, matmul)
            torch.set_float32_matmul_precision("highest")
        if reduced_cudnn:
            restore.callback(setattr, _CUDNN, "allow_tf32", True)
            _CUDNN.allow_tf32 = False
        for switch in _switches(kind):
            if switch.fp32_precision not in ("ieee", "none"):
                restore.callback(_put_back, switch, switch.fp32_precision)
                switch.fp32_precision = "ieee"
        if torch.is_autocast_enabled(kind):
            # A model's own autocast would find earlier weights in the outer one's cache.
            restore.enter_context(torch.autocast(kind, enabled=False, cache_enabled=False))
        yield


def _put_back(switch: Any, value: str) -> None:
    if switch.fp32_precision != value:
        switch.fp32_precision = value
