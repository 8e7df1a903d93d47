"""The first stage of a feature map: images or texts through a frozen encoder."""

import contextlib
import hashlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from itgen.errors import InputError
from itgen.models.backbones.embedders import Embedder, ImageEmbedder, Vector, load_embedder
from itgen.models.backbones.progress import embedding_progress
from itgen.models.backbones.revisions import pinned, shown
from itgen.models.backbones.store import EmbeddingStore
from itgen.models.config import FeaturesConfig

# Raise this when an embedder changes what it computes.
_FORMAT = 1
_PROBE = b"probe"
_SAVE_SECONDS = 1
_TOLERANCE = 1e-3  # of a probe's norm; processors differ by about 1e-6


@dataclass(eq=False)
class Backbone:
    """A pinned encoder, which is loaded and checked when it is first needed.

    A row of a table has its text last. Its other inputs follow the text's embedding unchanged.

    Attributes:
        probe: what the encoder must give for a fixed row.
        weight: multiplies the embedding, to balance it against a table's other inputs.
        progress: whether to show on standard error how far `embed` has got.
    """

    config: FeaturesConfig
    input_shape: tuple[int, ...]
    probe: Vector
    weight: float = 1.0
    progress: bool = False
    _checked: bool = False

    @classmethod
    def fit(cls, config: FeaturesConfig, reserved: Any, *, progress: bool) -> Self:
        """The encoder that `config` names, for rows like the `reserved` ones."""
        shape, text = tuple(reserved.shape[1:]), holds_text(reserved)
        if text and config.image_size is not None:
            raise InputError("features.image_size is for images, and these rows hold text")
        if not (len(shape) == 1 if text else len(shape) == 3 and shape[0] in (1, 3)):
            raise InputError(
                "features.backbone reads text, or images with 1 or 3 channels, but the rows are "
                f"numbers shaped {shape}: name the column of text in data.text, or remove "
                "features.backbone"
            )
        config = pinned(config)
        probe = load_embedder(config, text=text).probe
        backbone = cls(config, shape, probe, progress=progress, _checked=True)
        if text and shape[0] > 1 and len(reserved):
            variances = backbone.embed(reserved).var(0, dtype=np.float64)
            own, others = (float(part.sum()) for part in np.split(variances, [len(probe)]))
            backbone.weight = math.sqrt(others / own) if own > 1e-12 and others > 0 else 1.0
        return backbone

    @property
    def text(self) -> bool:
        return len(self.input_shape) == 1

    @property
    def width(self) -> int:
        return len(self.probe) + (self.input_shape[0] - 1 if self.text else 0)

    def embedder(self) -> Embedder:
        if not self._checked:
            pinned(self.config)
        embedder = load_embedder(self.config, text=self.text)
        if not _alike(embedder.probe, self.probe):
            raise InputError(
                f"the encoder {shown(self.config)} no longer computes what it did for this run, "
                "whose certificate does not cover it. Install the version of transformers that "
                "the run's result.json names, or train again"
            )
        self._checked = True
        return embedder

    def embed(self, inputs: Any) -> NDArray[np.float32]:
        """The rows shaped (N, width). Only those that the cache lacks go through the encoder."""
        outputs = np.empty((len(inputs), self.width), np.float32)
        vectors = outputs[:, : len(self.probe)]
        if self.text:
            if not holds_text(inputs):
                raise InputError("each row needs its text last: pass it through encoder.encode")
            outputs[:, len(self.probe) :] = inputs[:, :-1]
        embedder, missing = self.embedder(), dict[bytes, list[int]]()
        with contextlib.closing(self.open_store()) as store:
            for row in range(len(inputs)):
                key = row_key(self._content(inputs, row))
                if (vector := store.get(key)) is None:
                    missing.setdefault(key, []).append(row)
                else:
                    vectors[row] = vector
            if missing:
                self._compute(embedder, store, inputs, missing, vectors)
        vectors *= self.weight
        return outputs

    def open_store(self) -> EmbeddingStore:
        """The cache of this encoder, emptied if another version of a library has filled it."""
        embedder = self.embedder()
        store = EmbeddingStore([_FORMAT, self.config.revision, embedder.reading])
        if (probe := store.get(_PROBE)) is None or not _alike(probe, embedder.probe):
            store.clear()
            store.put({_PROBE: embedder.probe})
        return store

    def to_state(self) -> dict[str, Any]:
        return {"probe": torch.from_numpy(self.probe.copy()), "weight": self.weight}

    @classmethod
    def from_state(
        cls, config: FeaturesConfig, shape: tuple[int, ...], state: Mapping[str, Any]
    ) -> Self:
        return cls(config, shape, state["probe"].cpu().numpy(), float(state["weight"]))

    def _compute(
        self,
        embedder: Embedder,
        store: EmbeddingStore,
        inputs: Any,
        missing: dict[bytes, list[int]],
        vectors: NDArray[np.float32],
    ) -> None:
        total, unsaved, saved_at = len(inputs), dict[bytes, Vector](), time.monotonic()
        keys, contents = list(missing), (self._content(inputs, x[0]) for x in missing.values())
        try:
            with embedding_progress(total - len(missing), total, shown=self.progress) as advance:
                for position, vector in embedder.embed(contents):
                    vectors[missing[keys[position]]] = unsaved[keys[position]] = vector
                    if time.monotonic() - saved_at > _SAVE_SECONDS:
                        store.put(unsaved)
                        unsaved, saved_at = {}, time.monotonic()
                    advance()
        finally:
            store.put(unsaved)

    def _content(self, inputs: Any, row: int) -> str | NDArray[np.uint8]:
        """A text, or a colour image of whole pixel values shaped (height, width, 3)."""
        if self.text:
            return str(inputs[row, -1])
        image = np.asarray(inputs[row], np.float32)
        if not -1e-3 <= image.min() <= image.max() <= 1 + 1e-3:
            raise InputError(
                f"row {row} (counting from 0) has pixels from {image.min():g} to {image.max():g}, "
                "and an encoder needs them within [0, 1]: divide them by their largest value"
            )
        pixels = np.rint(255 * image).astype(np.uint8)
        return np.ascontiguousarray(pixels.repeat(3 // len(pixels), 0).transpose(1, 2, 0))


def holds_text(inputs: Any) -> bool:
    kind = getattr(inputs.dtype, "kind", "")
    return kind in ("U", "T") or (kind == "O" and all(isinstance(x, str) for x in inputs[:1, -1]))


def image_side(config: FeaturesConfig) -> int | None:
    """The side at which image files are best read for this pinned `config`, if it has one."""
    if config.backbone is None:
        return config.image_size
    embedder = load_embedder(config, text=False)
    assert isinstance(embedder, ImageEmbedder)
    return embedder.side


def row_key(content: str | NDArray[np.uint8]) -> bytes:
    if isinstance(content, str):
        return hashlib.sha256(content.encode(errors="surrogatepass")).digest()
    return hashlib.sha256(repr(content.shape).encode() + content.tobytes()).digest()


def _alike(first: Vector, second: Vector) -> bool:
    return len(first) == len(second) and bool(
        np.linalg.norm(first - second) <= _TOLERANCE * np.linalg.norm(second)
    )
