"""Keeping float32 arithmetic in float32: in bfloat16 or TF32 a clipped gradient can exceed ρ."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

# torch has a switch for each kind of operation, or in older versions a flag for each library.
_HAS_SWITCHES = hasattr(torch.backends, "fp32_precision")
_SETTING, _EXACT = ("fp32_precision", "ieee") if _HAS_SWITCHES else ("allow_tf32", False)


@functools.cache
def _backends(device_type: str) -> list[Any]:
    cuda, cudnn, mkldnn = (getattr(torch.backends, name) for name in ("cuda", "cudnn", "mkldnn"))
    if not _HAS_SWITCHES:
        return [cuda.matmul, cudnn]
    if device_type == "cuda":
        return [cuda.matmul, cudnn.conv, cudnn.rnn]
    return [mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and reduced-precision products, where they are on."""
    kind = device.type
    settings = [(backend, getattr(backend, _SETTING)) for backend in _backends(kind)]
    reduced = [(backend, value) for backend, value in settings if value not in (_EXACT, "none")]
    casts = torch.is_autocast_enabled(kind)
    try:
        for backend, _ in reduced:
            setattr(backend, _SETTING, _EXACT)
        with torch.autocast(kind, enabled=False) if casts else nullcontext():
            yield
    finally:
        for backend, value in reduced:
            setattr(backend, _SETTING, value)
