"""Per-example gradients from a single backward pass."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import call_model
from itgen.core.examples import Sample
from itgen.core.guards.randomness import steadied
from itgen.core.training_loss import ExampleLoss
from itgen.sgld.gradients.general import Looped
from itgen.sgld.gradients.layers import Gradient, UnsupportedError
from itgen.sgld.gradients.rules import stand_ins
from itgen.sgld.gradients.rules.combining import combined
from itgen.sgld.gradients.rules.survey import survey
from itgen.sgld.gradients.rules.tape import Known, Tape
from itgen.sgld.gradients.rules.watching import Origin, UnfollowedError, Watch

_SURVEYED_ROWS, _NAMED_LAYERS = 2, 3


class OnePass:
    """Follows each call that takes a parameter; autograd forms no gradient of a weight.

    A rule keeps the call's input, and reads the gradient at its output. Every pass checks on the
    graph that no use of a parameter went unseen, and that the rules see the examples in the order
    of their losses.

    Attributes:
        slow_layers: names the layers that have no rule and run example by example, if any do.
    """

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], loss: ExampleLoss) -> None:
        self._model, self._loss = model, loss
        self._origins = {p: Origin(k, frozenset([p])) for k, p in enumerate(parameters)}
        self._alone = Looped(model, parameters, loss)
        self._watch = Watch()
        self._known = Known()
        self._rewritten = stand_ins.rewritten(model, self._origins)
        self._forwards = self._rewritten
        self.slow_layers = ""

    @property
    def name(self) -> str:
        slow = self.slow_layers
        return f"one_pass (example by example in {slow})" if slow else "one_pass"

    def prepare(self, few: Sample, *, any_layer: bool) -> None:
        """Learn how the model uses its parameters.

        With `any_layer`, a module that cannot be followed inside is run as one call without a
        rule; and if that is not enough, so is the module around it.
        """
        whole: set[str] = set()
        cause: UnfollowedError | None = None
        while True:
            try:
                self._try(few)
                break
            except UnfollowedError as error:
                cause = cause or error
                if not (any_layer and (whole := self._widened(whole, error.parameters))):
                    raise self._explained(cause) from error
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, IndexError) as error:
                raise UnsupportedError(f"it fails on this model: {error}") from error
            modules = dict(self._model.named_modules())
            self._forwards = self._rewritten | {
                module: stand_ins.as_one_call(
                    module, self._rewritten.get(module, module.forward), self._origins, self._watch
                )
                for module in map(modules.__getitem__, whole)
            }
        if self.slow_layers and not any_layer:
            raise UnsupportedError(f"it has no rule for {self.slow_layers}")

    def _try(self, few: Sample) -> None:
        rows, device = np.arange(_SURVEYED_ROWS) % len(few), next(iter(self._origins)).device

        def forward(copies: int) -> None:
            with steadied(0, device), stand_ins.standing_in(self._forwards):
                call_model(self._model, few.take(rows.repeat(copies)).batch()[0])

        self._known = Known(survey(self._watch, self._origins, forward, len(rows)))
        tape = Tape(self._watch, self._known, len(few))
        self._differentiate(few, tape)
        self.slow_layers = self._layers_of(tape.written_out)

    def _owners(self, parameters: Iterable[Tensor]) -> dict[str, nn.Module]:
        wanted = set(parameters)
        return {
            name: module
            for name, module in self._model.named_modules()
            if not wanted.isdisjoint(module.parameters(recurse=False))
        }

    def _widened(self, whole: set[str], parameters: Iterable[Tensor]) -> set[str]:
        """The modules to run as one call next; none once that would be the whole model."""
        wider = set(whole)
        for name in self._owners(parameters):
            around = [outer for outer in whole if _is_within(name, outer)]
            wider.add(around[0].rpartition(".")[0] if around else name)
        modules, everything = dict(self._model.named_modules()), set(self._model.parameters())
        if any(everything <= set(modules[name].parameters()) for name in wider):
            return set()
        return {name for name in wider if not any(_is_within(name, o) for o in wider - {name})}

    def _layers_of(self, parameters: Iterable[Tensor]) -> str:
        owners = self._owners(parameters).items()
        names = [type(module).__name__ + (f" {name!r}" if name else "") for name, module in owners]
        more = len(names) - _NAMED_LAYERS
        return ", ".join(names[:_NAMED_LAYERS]) + (f" and {more:,} more" if more > 0 else "")

    def _explained(self, error: UnfollowedError) -> UnsupportedError:
        return UnsupportedError(f"a parameter of {self._layers_of(error.parameters)} {error.what}")

    def __call__(self, sample: Sample) -> tuple[Tensor, dict[Tensor, Gradient]]:
        if len(sample) == 1:  # Its gradient is the batch's, and a squeeze may change the axes.
            return self._alone(sample)
        tape = Tape(self._watch, self._known, len(sample))
        try:
            return self._differentiate(sample, tape)
        except UnfollowedError as error:
            raise self._explained(error) from error

    def _differentiate(self, sample: Sample, tape: Tape) -> tuple[Tensor, dict[Tensor, Gradient]]:
        inputs, targets = sample.batch()
        # Both stay for the backward pass, in which checkpointing runs parts of the model again.
        with self._watch.open(self._origins, tape), stand_ins.standing_in(self._forwards):
            outputs = call_model(self._model, inputs)
            tape.paused = True
            losses = self._loss(outputs, targets)
            tape.paused = False
            parts = tape.parts(losses)
        with torch.no_grad():
            return losses.detach(), {p: combined(own, p) for p, own in parts.items()}


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")
