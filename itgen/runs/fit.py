"""A fit in memory, with no file, no folder and no Trainer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from itgen.config.schema import Config
from itgen.data.loading import split_in_memory
from itgen.errors import InputError, warn
from itgen.methods import Method
from itgen.methods.problem import Prepared
from itgen.runs.prepare import prepare, ready_for, with_sizes
from itgen.runs.result import RunResult, result_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """All that a finished training leaves.

    Attributes:
        config: with every default filled in.
        stored: the predictor, as the plain values and tensors of `model.pt`.
        memorized: positions in the training rows with the nats held of each, the most first.
    """

    config: Config
    result: RunResult
    stored: dict[str, Any]
    memorized: Sequence[tuple[int, float]] = ()

    @classmethod
    def of(cls, trained: Method, prepared: Prepared) -> "Fit":
        result = result_of(trained, prepared)
        stored = {
            "method": trained.name,
            "seed": trained.config.seed,
            **prepared.task.to_state(),
            "encoder": prepared.split.encoder.to_dict(),
            "features": prepared.features.to_state(),
            "model": trained.store(prepared.split),
        }
        if (factory := trained.stored_factory(stored["model"])) is not None:
            # Found out now, while the user still has the run in mind, and not at its first use.
            shape, seed = prepared.features.output_shape, trained.config.seed
            try:
                trained.load(
                    stored["model"], prepared.task, shape, seed=seed, factory=factory, vote=False
                )
            except InputError as error:
                warning = warn(f"itgen predict will refuse this run: {error}.")
                result = replace(result, warnings=(*result.warnings, warning))
        return cls(
            config=trained.config, result=result, stored=stored, memorized=trained.memorized()
        )


def prepare_arrays(config: Config, inputs: Any, targets: Any, **options: Any) -> Prepared:
    """Split and encode an array or a data frame; `options` are those of `split_in_memory`."""
    options = {"kind": config.task.kind} | options
    split = split_in_memory(inputs, targets, config.data, seed=config.seed, **options)
    return prepare(config, split)


def fit(method: type[Method], config: Config, prepared: Prepared, *, device: str = "cpu") -> Fit:
    """Train and certify as a run in a folder would. One `prepared` serves any number of fits."""
    config, prepared = ready_for(method, with_sizes(config, prepared), prepared)
    training = method(config, prepared.problem, device=device)
    training.train()
    return Fit.of(training, prepared)
