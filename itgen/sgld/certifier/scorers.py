"""Adapters by which the guards and the evaluation call a user's `losses` as they call a model."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from itgen.core import guards
from itgen.core.calling import (
    call_model,
    eagerly,
    map_tensors,
    scores,
    split_batch,
    tensors_in,
)
from itgen.core.claims import Claim
from itgen.core.evaluated_loss import EvaluatedLoss, with_gaps_charged
from itgen.core.evaluation import trial_table
from itgen.core.examples import Examples, like_of
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.sgld.certifier.guards.reading import must_read_weights, target_warnings

Losses = Callable[[Any, Any], Any]
ROWS_ALONE, _KEPT_NUMBERS = 64, 2**16


class Scorer(nn.Module):
    """A user's `losses` as a model. It also returns the model's outputs, where they run over the
    rows: they show a dependence on the batch that a 0-1 loss would hide."""

    def __init__(self, model: nn.Module, losses: Losses, width: int = 0) -> None:
        super().__init__()
        self.model, self._losses, self._width = model, losses, width
        self.training = False

    def of(self, model: nn.Module) -> "Scorer":
        return Scorer(model, self._losses, self._width)

    def find_outputs(self, examples: Examples) -> None:
        like, widths = like_of(self.model), set()
        for count in (3, 5):
            sample = examples.read(examples.drawn_rows(count), like)
            losses, last, _ = self._call(sample.batch()[0])
            if losses.numel() != len(sample):
                raise InputError(
                    f"losses must give one value for each row, but for {len(sample)} rows it gave "
                    f"shape {tuple(losses.shape)}; use reduction='none'"
                )
            by_row = last is not None and last.ndim in (1, 2) and len(last) == len(sample)
            widths.add(last.numel() // len(sample) if last is not None and by_row else 0)
        self._width = widths.pop() if len(widths) == 1 else 0
        batch = sample.batch()[0]
        with must_read_weights(self.model):
            self._losses(self.model, batch)

    def check_targets(self, examples: Examples) -> list[str]:
        like = like_of(self.model)
        with seeded_globals(0, "other targets"):
            batch = examples.gather(examples.rows_of_all_kinds(ROWS_ALONE), like)[0]
        return target_warnings(self._all_outputs, batch, like)

    def forward(self, batch: Any) -> tuple[Tensor, ...]:
        losses, last, whole = self._call(batch)
        losses, targets = losses.reshape(-1), None
        with suppress(InputError):
            targets = split_batch(batch)[1]
        losses = with_gaps_charged(losses, whole, targets, 1)
        if not self._width or last is None or last.numel() != losses.numel() * self._width:
            return (losses,)
        return losses, last.reshape(-1, self._width)

    def _call(self, batch: Any) -> tuple[Tensor, Tensor | None, Any]:
        """The losses; the last outputs that were one tensor; and the last ones of any form."""
        seen: list[Any] = [None, None]

        def note(outputs: Any) -> None:
            seen[1] = outputs
            if isinstance(found := scores(outputs), Tensor):
                seen[0] = found

        return self._watched(batch, note), seen[0], seen[1]

    def _all_outputs(self, batch: Any) -> list[Tensor]:
        """Of every call, since the last may be that of a further head."""
        seen: list[Tensor] = []
        self._watched(
            batch, lambda outputs: seen.extend(map(_sampled, tensors_in(scores(outputs))))
        )
        return seen

    def _watched(self, batch: Any, note: Callable[[Any], None]) -> Tensor:
        """All layers are watched, since `losses` may reach them through methods of their owners."""
        with ExitStack() as hooks:
            for module in self.model.modules():
                if next(module.parameters(), None) is not None:
                    hook = module.register_forward_hook(lambda _, __, outputs: note(outputs))
                    hooks.enter_context(hook)
            return torch.as_tensor(self._losses(self.model, batch))


def _sampled(tensor: Tensor) -> Tensor:
    """A copy of a size that can be kept for every layer."""
    if tensor.numel() <= _KEPT_NUMBERS:
        return tensor.clone()
    return tensor.flatten()[:: 1 + tensor.numel() // _KEPT_NUMBERS].clone()


class Inputs(nn.Module):
    """Holds a model's weights, and returns its inputs for a loss that calls the model itself."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return inputs[0] if inputs else keywords


@torch.no_grad()
def probe_on(
    batch: tuple[Any, Any],
    losses: Losses | None,
    wanted: tuple[EvaluatedLoss, Sequence[Claim]],
    model: nn.Module,
) -> list[Tensor]:
    """The outputs, and the table of any claims."""
    device, scorer = next(model.parameters()).device, Scorer(model, losses) if losses else model
    inputs, targets = map_tensors(lambda t: t.to(device, copy=True), batch)
    with eagerly(), guards.evaluation_mode(model), seeded_globals(0, "probe", device=device):
        table = [trial_table(scorer, (inputs, targets), wanted).nan_to_num(-1)] if wanted[1] else []
        return [t.clone() for t in tensors_in(call_model(scorer, inputs))] + table


def as_pair(collate_fn: Callable[[Any], Any], rows: list[Any]) -> tuple[Any, Tensor]:
    return collate_fn(rows), torch.zeros(len(rows))


def log_loss(outputs: Any, targets: Tensor) -> Tensor:
    """Stands in for the training loss, which a certifier never sees."""
    logits = scores(outputs).reshape(len(targets), -1)
    if logits.shape[1] == 1:
        return F.softplus(-logits[:, 0] * (2 * (targets.reshape(-1) > 0) - 1))
    labels = (
        targets.int().argmax(1) if targets.shape == logits.shape else targets.reshape(-1).long()
    )
    known = labels.clamp(0, logits.shape[1] - 1)
    return F.cross_entropy(logits, known, reduction="none")
