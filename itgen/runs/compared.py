"""Which parts a comparison has, what they are called, and how they share δ."""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context, Decimal
from pathlib import Path

from itgen.config.compare import PARTS
from itgen.config.loading import load_config
from itgen.config.schema import Config
from itgen.methods import METHODS
from itgen.methods.parts import TABLE
from itgen.runs import folder
from itgen.runs.result import distinct
from itgen.tasks import TaskFacts

# All that a comparison had before it listed its parts. Each of them then had the whole δ.
FIRST_PARTS = tuple(method.folder for method in METHODS.values())


@dataclass(frozen=True)
class Comparison:
    """The plan of a comparison, read from the config that its folder holds."""

    config: Config

    @property
    def parts(self) -> dict[str, str]:
        """Each part's label, by its folder."""
        listed = self.config.compare.parts or FIRST_PARTS
        return {name: TABLE[name].label(self.config) for name in PARTS if name in listed}

    @property
    def delta(self) -> float:
        """The δ that was asked for."""
        return self.config.delta

    @property
    def share(self) -> float:
        """Each part's δ. It is rounded down, so that the shares never add up to more than δ."""
        count = len(self.parts) if self.config.compare.parts else 1
        if count == 1:
            return self.delta
        return float(Context(6, ROUND_FLOOR).divide(Decimal(repr(self.delta)), count))

    @property
    def joint_delta(self) -> float:
        """The chance that any part's certificate fails, and so that the best of them does."""
        return self.delta if self.config.compare.parts else self.delta * len(self.parts)

    def config_of(self, name: str) -> Config:
        return load_config(self.config, TABLE[name].changes(self.config), {"delta": self.share})

    def left_out(self, task: TaskFacts) -> tuple[str, ...]:
        """Sentences about the parts that could not have run."""
        absent = [TABLE[name] for name in PARTS if name not in self.parts]
        reasons = (part.left_out(self.config, task) for part in absent)
        return distinct(filter(None, reasons)) if self.config.compare.parts else ()


def read_comparison(path: Path) -> Comparison | None:
    """The comparison that has begun in `path`, if there is one."""
    if (path / folder.RESULT).exists() or not any((path / name).is_dir() for name in PARTS):
        return None
    if not (path / folder.CONFIG).is_file():
        # Without its plan, every part that is there counts, as one of them may be picked.
        found = [name for name in PARTS if name in FIRST_PARTS or (path / name).is_dir()]
        return Comparison(load_config({"compare.parts": None if len(found) == 3 else found}))
    return Comparison(folder.RunFolder(path).config())
