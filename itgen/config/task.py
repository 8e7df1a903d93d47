"""The `task` section of a config: what is predicted, and what is certified about it."""

from dataclasses import dataclass

from itgen._options import option
from itgen.errors import InputError, check_choice, check_number

BALANCED = "balanced"


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What is left as None follows from the reserved rows. It is not written into a stored config,
    since with another seed those rows would be certified ones."""

    kind: str | None = option(None, "classification or regression; by default from the target")
    cap: float | None = option(
        None,
        "regression: the cap on the absolute error, in the target's units; by default from "
        "the reserved rows",
    )
    claims: list[str] = option(
        ["error"],
        "what to certify together, out of error, recall and precision, or one class's as in "
        "recall/LABEL; the error always is",
    )
    class_weights: str | dict[str, float] | None = option(
        None, "weigh the classes in training: balanced, or weights by label, as in {yes: 3}"
    )

    def __post_init__(self) -> None:
        if self.kind is not None:
            check_choice("task.kind", self.kind, ("classification", "regression"))
        if self.cap is not None:
            check_number("task.cap", self.cap, above=0)
        if not isinstance(self.claims, list) or not all(map(_is_claim, self.claims)):
            raise InputError(
                "task.claims must be a list in brackets, out of error, recall, precision, "
                f"recall/LABEL and precision/LABEL, as in [error, recall]; got {self.claims!r}"
            )
        if isinstance(self.class_weights, dict):
            for label, weight in self.class_weights.items():
                check_number(f"task.class_weights.{label}", weight, above=0)
        elif self.class_weights not in (None, BALANCED):
            raise InputError(
                "task.class_weights must be balanced, or weights by label, as in {yes: 3}; got "
                f"{self.class_weights!r}"
            )


def _is_claim(claim: object) -> bool:
    kind = claim.partition("/")[0] if isinstance(claim, str) else None
    return claim == "error" or kind in ("recall", "precision")
