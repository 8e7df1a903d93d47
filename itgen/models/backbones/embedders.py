"""From one image or one text to its embedding.

Nothing is padded, and the shape of a batch follows from any one of its rows. So the other rows
choose neither a row's input nor the kernels that compute its output.
"""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from itgen.errors import InputError
from itgen.models.backbones.loading import image_settings, load_model, load_tokenizer
from itgen.models.backbones.revisions import refusing_failures, shown
from itgen.models.config import FeaturesConfig

Vector = NDArray[np.float32]

_IMAGENET_MEAN, _IMAGENET_STD, _USUAL_SIDE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224
_MOST_TOKENS, _MOST_LETTERS_A_TOKEN = 512, 100
_BATCH_TOKENS = 128


class Embedder(ABC):
    """A loaded encoder.

    Attributes:
        probe: the embedding of a fixed row, by which the encoder is recognized.
        head_classes: how many classes the model was fine-tuned to tell apart, if any.
        reading: how it reads a row, in words. With the revision, this names its cache.
    """

    reading: str

    def __init__(self, config: FeaturesConfig, model: Any, example: Any) -> None:
        tuned = any(name.endswith("Classification") for name in model.config.architectures or ())
        self.head_classes: int | None = model.config.num_labels if tuned else None
        self.probe = self(example)
        if not np.isfinite(self.probe).all():
            raise InputError(
                f"the weights of {shown(config)} are incomplete or not finite, or its architecture "
                "is not the one that its config.json names: save it again, or choose another"
            )
        if not np.array_equal(self.probe, self(example)):
            raise InputError(
                f"{shown(config)} gives a different output each time, as a model that masks its "
                "input does: choose another encoder"
            )

    def __call__(self, row: Any) -> Vector:
        return next(self.embed([row]))[1]

    def embed(self, rows: Iterable[Any]) -> Iterator[tuple[int, Vector]]:
        """Each row's position with its embedding, in any order."""
        for positions, batch in self._batches(rows):
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                vectors = self._outputs(batch).numpy()
            yield from zip(positions, vectors, strict=False)

    @abstractmethod
    def _batches(self, rows: Iterable[Any]) -> Iterator[tuple[list[int], Tensor]]:
        """Batches, with the positions of their first rows. Any further rows only fill them up."""

    @abstractmethod
    def _outputs(self, batch: Tensor) -> Tensor: ...


class ImageEmbedder(Embedder):
    """Reads uint8 images shaped (height, width, 3), resized whole to `side` by `side` pixels.

    A transformer gives its first token joined with the mean of its patches. A convolutional
    network gives the mean of its last feature map.
    """

    def __init__(self, config: FeaturesConfig, model: Any) -> None:
        self._model = getattr(model, "vision_model", model)
        arguments = inspect.signature(self._model.forward).parameters
        if "pixel_values" not in arguments:
            raise InputError(
                f"the rows are images, and {shown(config)} reads none: set features.backbone to "
                "an image encoder, such as facebook/dinov2-small"
            )
        settings, own = image_settings(config), self._model.config
        self.side = config.image_size or _own_side(settings, own)
        self.reading = f"images of {self.side}x{self.side} pixels"
        self._grey = getattr(own, "num_channels", 3) == 1
        scales: Any = (
            settings.get("image_mean", _IMAGENET_MEAN),
            settings.get("image_std", _IMAGENET_STD),
        )
        self._mean, self._deviation = (
            np.atleast_1d(np.asarray(x, np.float32))[: 1 if self._grey else 3]
            for x in (scales if settings.get("do_normalize", True) else (0, 1))
        )
        resized = self.side != getattr(own, "image_size", None)
        flexible = "interpolate_pos_encoding" in arguments or "kwargs" in arguments
        self._options = {"interpolate_pos_encoding": True} if resized and flexible else {}
        self._first_patch = 1 + getattr(own, "num_register_tokens", 0)
        example = (np.arange(16 * 16 * 3) ** 2 % 251).astype(np.uint8).reshape(16, 16, 3)
        try:
            super().__init__(config, model, example)
        except (RuntimeError, ValueError) as error:
            if config.image_size is None or isinstance(error, InputError):
                raise
            raise InputError(
                f"{shown(config)} cannot read {self.reading}: set features.image_size to "
                f"{_own_side(settings, own)}, or leave it out"
            ) from error

    def _batches(self, rows: Iterable[NDArray[np.uint8]]) -> Iterator[tuple[list[int], Tensor]]:
        for position, row in enumerate(rows):  # One image has enough patches to keep a CPU busy.
            image = Image.fromarray(row).convert("L" if self._grey else "RGB")
            resized = image.resize((self.side, self.side), Image.Resampling.BICUBIC)
            pixels = (
                np.atleast_3d(np.asarray(resized, np.float32)) / 255 - self._mean
            ) / self._deviation
            yield [position], torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous()

    def _outputs(self, batch: Tensor) -> Tensor:
        states = self._model(pixel_values=batch, **self._options).last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        patches = states[:, min(self._first_patch, states.shape[1] - 1) :]
        return torch.cat([states[:, 0], patches.mean(1)], dim=1)


def _own_side(settings: dict[str, Any], own: Any) -> int:
    cropped = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    size = cropped or settings.get("size") or getattr(own, "image_size", _USUAL_SIDE)
    if isinstance(size, dict):
        size = size.get("height") or size.get("shortest_edge") or _USUAL_SIDE
    return int(np.min(size))


class TextEmbedder(Embedder):
    """Gives the mean of the last layer over a text's tokens. A long text is cut off."""

    def __init__(self, config: FeaturesConfig, model: Any) -> None:
        self._model = getattr(model, "text_model", model)
        if hasattr(self._model, "encoder") and hasattr(self._model, "decoder"):
            self._model = self._model.encoder
        if "input_ids" not in inspect.signature(self._model.forward).parameters:
            raise InputError(
                f"the rows hold text, and {shown(config)} reads none: set features.backbone to a "
                "text encoder, such as intfloat/e5-small-v2"
            )
        self._tokenizer, own = load_tokenizer(config), self._model.config
        if self._tokenizer.vocab_size > getattr(own, "vocab_size", math.inf):
            raise InputError(
                f"the tokenizer of {shown(config)} has more tokens than its model: save the "
                "model's own there, with tokenizer.save_pretrained"
            )
        # RoBERTa and its kin count their positions from 2.
        positions = getattr(own, "max_position_embeddings", 0) - 2
        limits = (_MOST_TOKENS, self._tokenizer.model_max_length, positions)
        self._tokens = int(min(limit for limit in limits if limit > 0))
        self.reading = f"the first {self._tokens:,} tokens of each text"
        super().__init__(config, model, "The Quick brown fox jumps over 13 lazy dogs.")

    def _batches(self, rows: Iterable[str]) -> Iterator[tuple[list[int], Tensor]]:
        waiting: dict[int, dict[int, list[int]]] = defaultdict(dict)  # by their number of tokens
        for position, row in enumerate(rows):
            start = row[: self._tokens * _MOST_LETTERS_A_TOKEN]
            tokens = self._tokenizer(start, truncation=True, max_length=self._tokens)["input_ids"]
            waiting[len(tokens)][position] = tokens
            if len(waiting[len(tokens)]) == _batch_size(len(tokens)):
                yield _filled(waiting.pop(len(tokens)))
        yield from map(_filled, waiting.values())

    def _outputs(self, batch: Tensor) -> Tensor:
        if not batch.numel():  # an empty text, where the tokenizer adds no marks of its own
            return torch.zeros(len(batch), self._model.config.hidden_size, dtype=torch.float32)
        output = self._model(input_ids=batch, attention_mask=torch.ones_like(batch))
        return output.last_hidden_state.mean(1)


def _batch_size(tokens: int) -> int:
    return math.ceil(_BATCH_TOKENS / max(tokens, 1))


def _filled(texts: dict[int, list[int]]) -> tuple[list[int], Tensor]:
    rows = list(texts.values())
    return list(texts), torch.tensor(rows + rows[:1] * (_batch_size(len(rows[0])) - len(rows)))


def load_embedder(config: FeaturesConfig, *, text: bool) -> Embedder:
    """The encoder of a pinned `config`. The last one stays loaded."""
    return _loaded(config.backbone, config.revision, config.image_size, text)


@functools.lru_cache(maxsize=1)
def _loaded(backbone: str, revision: str, image_size: int | None, text: bool) -> Embedder:
    config = FeaturesConfig(backbone=backbone, revision=revision, image_size=image_size)
    with refusing_failures(config):
        model = load_model(config)
        return TextEmbedder(config, model) if text else ImageEmbedder(config, model)
