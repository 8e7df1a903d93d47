"""Keeping each batch apart from the one before it, and checking that nothing got through."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from itgen.core.checksums import all_modules
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.sgld.certifier.guards import attributes
from itgen.sgld.certifier.guards.buffers import Buffers, Weights, norm_layers

_PARAMETER = (
    "the parameter {!r} was changed by something other than the certified step, such as a second "
    "optimizer, a forward pass, weight averaging, or loading other weights; it could carry data "
    "between folds without noise, so let nothing else write to the weights, and restore the model "
    "together with its certifier's state"
)
_RENAMED = (
    "the model has lost its parameter {!r} since training began, as by pruning; take the report "
    "and predictor() first, and certify a changed model with itgen.certify_held_out"
)
_BUFFER = (
    "the buffer {!r} was changed outside the certified batches, as by a forward pass in training "
    "mode or by the batch-norm update of weight averaging; validate in evaluation mode, and take "
    "the averaged weights from predictor()"
)
_ATTRIBUTE = (
    "the model keeps something in a plain attribute ({}) that changes its results, and so can "
    "carry data between folds without noise; keep no state between batches, compute schedules "
    "from the step or epoch number inside the training step without storing them, "
    "and draw from the global random generators"
)
_UNCLEAR = (
    "Attributes of the model change during training ({}), and itgen could not repeat a step to see "
    "whether they matter. If they carry anything from one batch to a later batch's gradient, or "
    "into predictions, the certificate does not hold."
)
_PUT_BACK = (
    "The buffer {!r} changes in a forward pass. It is put back after every batch, so that it "
    "carries nothing between folds, and it learns nothing either."
)


class Isolation:
    """The state of a model as only the releases and the reserved rows have made it.

    Attributes:
        modes: each module's `training`, as it was in the step's first batch.
    """

    def __init__(self, model: nn.Module, trained: Sequence[Tensor]) -> None:
        self._model = model
        self.buffers, self.weights = Buffers(model), Weights(model, trained)
        self.weights.accept()
        self._first = attributes.Snapshot(model)
        self._names = {name for name, _ in model.named_parameters()}
        self._seeding = ExitStack()
        self.modes: dict[nn.Module, bool] = {}

    def enter(self, seed: int, step: int, fold: int) -> None:
        """Begin a batch. How many random numbers the last one drew may depend on its rows."""
        self.buffers.put_back()
        self.weights.note()
        device = next(self._model.parameters()).device
        self._seeding.enter_context(seeded_globals(seed, "batch", step, fold, device=device))

    def leave(self) -> None:
        self.buffers.put_back()
        self._seeding.close()

    def note_modes(self) -> None:
        self.modes = {module: module.training for module in all_modules(self._model)}

    def learning_buffer(self) -> list[str]:
        """Within a batch: a warning if a buffer other than those of batch norm has changed."""
        name = self.buffers.changed(but=norm_layers(self._model))
        return [] if name is None else [_PUT_BACK.format(name)]

    def changed_parameter(self) -> str | None:
        name = self.weights.changed()
        return name and _PARAMETER.format(name)

    def changed_buffer(self) -> str | None:
        name = self.buffers.changed()
        return name and _BUFFER.format(name)

    def carried(self, *rehearsals: Callable[[], list[Tensor]]) -> tuple[str | None, list[str]]:
        """The fault, if a plain attribute changes what a rehearsal gives; and any warning."""
        if not (changed := self._first.changed()):
            return None, []
        names = ", ".join(changed[:5]) + ", ..." * (len(changed) > 5)
        device = next(self._model.parameters()).device

        def repeatable(rehearse: Callable[[], list[Tensor]]) -> Callable[[], list[Tensor]]:
            def run() -> list[Tensor]:
                with self._clean(), self._as_in_training(), seeded_globals(0, device=device):
                    return [tensor.clone() for tensor in rehearse()]

            return run

        verdicts = [
            attributes.influence(self._model, self._first, repeatable(r)) for r in rehearsals
        ]
        if any(verdicts):
            return _ATTRIBUTE.format(names), []
        return None, [_UNCLEAR.format(changed[0])] * (None in verdicts)

    @contextmanager
    def pristine(self) -> Iterator[None]:
        """Inside this block the model has its first attributes and its clean buffers."""
        try:
            with attributes.preserved(self._model, self._first), self._clean():
                yield
        except AttributeError as error:
            if lost := sorted(self._names - dict(self._model.named_parameters()).keys()):
                raise InputError(_RENAMED.format(lost[0])) from error
            raise

    def state_dict(self) -> dict[str, Any]:
        return {"buffers": self.buffers.state_dict(), "weights": self.weights.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.buffers.load_state_dict(state["buffers"])
        self.weights.load_state_dict(state["weights"])

    @contextmanager
    def _clean(self) -> Iterator[None]:
        self.buffers.put_back()
        try:
            yield
        finally:
            self.buffers.put_back()

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        now = {module: module.training for module in all_modules(self._model)}
        try:
            for module, training in self.modes.items():
                module.training = training
            yield
        finally:
            for module, training in now.items():
                module.training = training
