"""Schedulers that were sized for one optimizer step per batch.

`global_step`, `max_steps` and `estimated_stepping_batches` count steps of the optimizer, so a
scheduler that was sized by them needs nothing. One that counts the user's former steps would get
through only a small part of its schedule, so it is advanced as far as it would have gone.
"""

from collections.abc import Iterator
from typing import Any

# Beyond this multiple of the planned steps, a length cannot have been meant for them.
_TOO_LONG = 1.5
_LENGTHS = ("total_steps", "T_max", "T_0", "total_iters", "step_size", "total_size")


class Pacing:
    """Finds such schedulers among those of a trainer.

    Args:
        steps: those of this fit.
        former_pace: the steps that the user's own run would take for one of ours.
        estimated: whether `estimated_stepping_batches` was read in `configure_optimizers`.
    """

    def __init__(self, trainer: Any, steps: int, former_pace: float, *, estimated: bool) -> None:
        self._trainer = trainer
        self._paces: list[tuple[Any, float]] = []
        if trainer.max_steps != -1 or not trainer.lightning_module.automatic_optimization:
            return
        for config in trainer.lr_scheduler_configs:
            if config.interval != "step" or config.reduce_on_plateau:
                continue
            scheduler, calls = config.scheduler, steps / config.frequency
            lengths = list(_lengths(scheduler))
            if max(lengths) > _TOO_LONG * calls if lengths else not estimated:
                # OneCycleLR fails beyond its end.
                pace = min(former_pace, getattr(scheduler, "total_steps", float("inf")) / calls)
                self._paces += [(config, pace)] * (pace > 1)

    def note(self) -> str:
        if not self._paces:
            return ""
        pace = self._paces[0][1]
        return f" The scheduler was sized in batches, so it advances {pace:.3g} times a step."

    def advance(self) -> None:
        """After a step of the optimizer, and Lightning's own call of the scheduler."""
        for config, pace in self._paces:
            calls, remainder = divmod(self._trainer.global_step, config.frequency)
            if not remainder:
                for _ in range(int(calls * pace) - int((calls - 1) * pace) - 1):
                    self._trainer.lightning_module.lr_scheduler_step(config.scheduler, None)


def _lengths(scheduler: Any) -> Iterator[float]:
    """The numbers of steps that a scheduler is known to be sized for."""
    fields = vars(scheduler)
    yield from (fields[name] for name in _LENGTHS if isinstance(fields.get(name), int | float))
    yield from (*fields.get("milestones", ()), *fields.get("_milestones", ()))
    for function in fields.get("lr_lambdas", ()):  # as the schedules of `transformers` are made
        if length := getattr(function, "keywords", {}).get("num_training_steps"):
            yield length
    for part in fields.get("_schedulers", ()):
        yield from _lengths(part)
