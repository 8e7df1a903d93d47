"""How a run's dashboard stands among those of other runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Placement:
    """That of a `PlacedLogger`. A user's own logger gets the default.

    Attributes:
        title: the heading over the run's charts. Runs with the same title share their charts.
        role: a `part` of a comparison is also drawn beside the other parts. A `candidate` of a
            sweep has no charts of its own, but one line in each of the sweep's.
        lines: the folder for the lines of the charts; by default the logger's own. The parts of a
            comparison share one, so that a line has the same colour in all their charts.
        titles: those of all parts of the comparison, in order.
        columns: settings that other runs may have, each with whether it is a number.
        leading: the settings that HParams shows first.
    """

    title: str = "Generalization"
    role: Literal["alone", "part", "candidate"] = "alone"
    lines: Path | None = None
    titles: tuple[str, ...] = ()
    columns: Mapping[str, bool] = field(default_factory=dict)
    leading: tuple[str, ...] = ()
