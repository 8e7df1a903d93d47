"""A small convolutional network, trained on the prior's rows and frozen as the feature map."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from itgen.core import provenance
from itgen.core.samplers import Sampler
from itgen.core.streams import stream, stream_seed
from itgen.core.torch_streams import seeded_torch
from itgen.data import Rows
from itgen.errors import InputError
from itgen.models.training import shifted

FEATURES = 64
_BATCH_SIZE = 64
_PEAK_RATE = 5e-3


class Extractor(nn.Module):
    """Blocks of convolution, pooling and normalization, then `FEATURES` values of norm 1."""

    def __init__(self, input_shape: Sequence[int], channels: Sequence[int]) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise InputError(
                "pacbayes.extractor needs images shaped (channels, height, width), and these "
                f"features are shaped {tuple(input_shape)}: set it to null, or give it images "
                "with features.whiten off"
            )
        self.input_shape, self.channels = list(input_shape), list(channels)
        depth, height, width = input_shape
        blocks: list[nn.Module] = [nn.BatchNorm2d(depth, affine=False, eps=1e-12)]
        for k, count in enumerate(channels):
            blocks += [
                nn.Conv2d(depth, count, 3 if k else 5, padding="same", bias=False),
                nn.MaxPool2d(2, ceil_mode=True),
                nn.BatchNorm2d(count),
                nn.ReLU(),
            ]
            depth, height, width = count, math.ceil(height / 2), math.ceil(width / 2)
        blocks += [
            nn.Flatten(),
            nn.Linear(depth * height * width, FEATURES, bias=False),
            nn.BatchNorm1d(FEATURES),
            nn.ReLU(),
        ]
        self.body = nn.Sequential(*blocks)

    def forward(self, images: Tensor) -> Tensor:
        return nn.functional.normalize(self.activations(images), dim=1)

    def activations(self, images: Tensor) -> Tensor:
        return self.body(images.clone(memory_format=torch.channels_last))


def train_extractor(
    extractor: Extractor, rows: Rows, *, classes: int, epochs: int, shift: int, seed: int
) -> None:
    """Cross-entropy on randomly shifted images, with one cycle of the learning rate."""
    dtype = next(extractor.parameters()).dtype
    images, targets = torch.from_numpy(rows.inputs).to(dtype), torch.from_numpy(rows.targets)
    with seeded_torch(seed, "extractor head"):
        head = nn.Linear(FEATURES, classes, dtype=dtype)
    batch_size = min(_BATCH_SIZE, len(rows))
    steps = max(10, epochs * len(rows) // batch_size)
    sampler = Sampler(
        "shuffle", n=len(rows), batch_size=batch_size, seed=stream_seed(seed, "extractor")
    )
    optimizer = torch.optim.AdamW([*extractor.parameters(), *head.parameters()], weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, total_steps=steps)
    extractor.train().requires_grad_(True)
    for step in range(1, steps + 1):
        batch = torch.from_numpy(sampler.indices(step))
        if 2 * len(batch) > batch_size:  # the end of a pass may be too short to normalize
            offsets = stream(seed, "shifts", step).integers(-shift, shift + 1, (2, len(batch)))
            with torch.enable_grad():
                moved = shifted(images[batch], torch.from_numpy(offsets))
                logits = head(extractor.activations(moved))
                loss = nn.functional.cross_entropy(
                    logits, targets[batch], ignore_index=-1, reduction="sum", label_smoothing=0.05
                )
                (loss / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    provenance.mark_trained(extractor.eval().requires_grad_(False).parameters())
