"""Independent random streams, each derived from the user's seed and a label of its own.

A stream is a pure function of its seed and labels. Putting the step among the labels makes a
resume exact, and gives every process the same draws, with no generator state to store.
"""

import hashlib
import json

import numpy as np


def stream_seed(seed: int, *labels: str | int, bits: int = 63) -> int:
    """A seed for the stream that `labels` name."""
    key = json.dumps([int(seed), *(x if isinstance(x, str) else int(x) for x in labels)])
    return int.from_bytes(hashlib.sha256(key.encode()).digest(), "big") >> (256 - bits)


def stream(seed: int, *labels: str | int) -> np.random.Generator:
    """A generator for the stream that `labels` name."""
    return np.random.Generator(np.random.PCG64(stream_seed(seed, *labels, bits=128)))
