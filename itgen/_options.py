"""How a config key declares its default and its line of `--help`."""

import copy
import dataclasses
from typing import Any


def option(default: Any, help: str) -> Any:
    return dataclasses.field(
        default_factory=lambda: copy.deepcopy(default), metadata={"help": help}
    )
