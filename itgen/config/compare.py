"""The `compare` section of a config."""

from dataclasses import dataclass

from itgen._options import option
from itgen.errors import InputError, check_choice

# The folders of a comparison, in the order in which they are run and shown.
PARTS = ("sgld", "pacbayes-random", "sgld-learned", "pacbayes", "held-out")


@dataclass(frozen=True, kw_only=True)
class CompareConfig:
    """What `itgen compare` runs."""

    parts: list[str] | None = option(
        None, f"those that share delta, of {', '.join(PARTS)}; by default all that apply"
    )

    def __post_init__(self) -> None:
        if self.parts is None:
            return
        if not isinstance(self.parts, list | tuple) or not self.parts:
            raise InputError(
                f"compare.parts must list one or more of {', '.join(PARTS)}; got {self.parts!r}"
            )
        for part in self.parts:
            check_choice("each entry of compare.parts", part, PARTS)
