"""The parts of a comparison, and the settings that put them on an equal footing."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from itgen.config.loading import load_config
from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.methods.held_out import HeldOut
from itgen.methods.method import Method
from itgen.methods.pacbayes import PacBayes
from itgen.methods.sgld import Langevin
from itgen.models.config import hidden_widths
from itgen.pacbayes.defaults import default_hidden, default_prior_fraction, default_steps
from itgen.tasks import TaskFacts

Settings = Mapping[str, Any]
_FRACTIONS = ("sgld.start_fraction", "pacbayes.prior_fraction")
# What `on_equal_footing` may decide.
FOOTING = ("model.kind", "model.hidden", "pacbayes.network", "pacbayes.hidden", *_FRACTIONS)
_FEWEST_TO_DIVIDE = 8


def on_equal_footing(config: Config, *, outputs: int) -> Config:
    """`config`, whose sizes are known, with one network and one share of rows for all parts."""
    fractions = dict.fromkeys(_FRACTIONS, shared_fraction(config))
    return load_config(config, _same_network(config, outputs), fractions)


def _same_network(config: Config, outputs: int) -> Settings:
    """PAC-Bayes takes the network of the `model` section, or signs in layers of the same widths."""
    model, pacbayes, signs = config.model, config.pacbayes, _asks_for_signs(config)
    settings: dict[str, Any] = {} if signs else {"pacbayes.network": "model"}
    widths = hidden_widths(model)
    # The network of an earlier run is not known here, and PAC-Bayes refuses any other.
    inherited = pacbayes.prior_run is not None and not signs
    if not (model.factory or model.hidden is not None or _names_a_kind(config) or inherited):
        widths = default_hidden(outputs) if signs else [min(128, max(32, 16 * outputs))]
        widths = widths if pacbayes.hidden is None else list(pacbayes.hidden)
        settings |= {"model.kind": "mlp", "model.hidden": widths} if widths else {}
    dense = model.factory is None and model.kind != "cnn"
    if signs and dense and pacbayes.hidden is None and pacbayes.prior_run is None:
        settings["pacbayes.hidden"] = widths
    return settings


def _asks_for_signs(config: Config) -> bool:
    pacbayes = config.pacbayes
    if "pacbayes.network" in config.named or pacbayes.prior_run is not None:
        return pacbayes.network == "sign"
    try:
        dataclasses.replace(pacbayes, network="model")
    except InputError:  # It has a key that only a sign network reads.
        return True
    return False


def _names_a_kind(config: Config) -> bool:
    """Linear is the default of a single run. It would make a poor baseline, unless it is wanted."""
    return config.model.kind != "linear" or "model.kind" in config.named


def shared_fraction(config: Config) -> float:
    """The share of the rows that both the start and the prior learn from."""
    start, prior = config.sgld.start_fraction, config.pacbayes.prior_fraction
    if start and prior is not None and start != prior:
        raise InputError(
            f"sgld.start_fraction is {start:g} and pacbayes.prior_fraction is {prior:g}, but a "
            "comparison gives both the same rows; make them equal, or set only one"
        )
    if prior is not None:
        return prior
    n = _size(config)
    return start or (default_prior_fraction(n) if n >= _FEWEST_TO_DIVIDE else 0.0)


def _size(config: Config) -> int:
    assert config.data.train_size is not None
    return config.data.train_size


def _learns_prior(config: Config) -> bool:
    return bool(PacBayes.start_share(config) or config.pacbayes.prior_run)


def _no_learned_start(config: Config) -> str | None:
    if config.pacbayes.prior_run is not None:
        return "it cannot start from the rows of pacbayes.prior_run"
    return None if config.sgld.start_fraction else "no rows are set aside for a start"


def _no_second_prior(config: Config) -> str | None:
    return None if _learns_prior(config) else "no prior is learned, so pacbayes/ holds that run"


def _sgld_pace(config: Config) -> dict[str, Any]:
    """A default run is so short that its usual evaluations would take longer than its steps."""
    sgld = config.sgld
    given = (sgld.steps, sgld.sampling, sgld.batch_size, sgld.evaluate_every)
    return {} if any(given) else {"sgld.evaluate_every": 10}


def _pacbayes_pace(config: Config) -> dict[str, Any]:
    own = config.pacbayes
    if own.steps or own.evaluate_every or own.network == "sign":
        return {}
    steps = default_steps(_size(config), learned=_learns_prior(config), signs=False)
    return {"pacbayes.evaluate_every": steps // 4}


def _from_scratch(config: Config) -> Settings:
    return _sgld_pace(config) | {"sgld.start_fraction": 0.0}


def _from_start(config: Config) -> Settings:
    # A batch or a count of folds that suits all rows may exceed what the start leaves.
    left = _size(config) - round(_size(config) * config.sgld.start_fraction)
    sizes = {key: getattr(config.sgld, key) for key in ("batch_size", "folds")}
    return _sgld_pace(config) | {
        f"sgld.{key}": min(size, left) for key, size in sizes.items() if size
    }


def _random_prior(config: Config) -> Settings:
    unset = dict.fromkeys(("prior_run", "prior_steps", "extractor"))
    changes = {"pacbayes": unset | {"prior_fraction": 0.0}}
    return changes | _pacbayes_pace(load_config(config, changes))


@dataclass(frozen=True, kw_only=True)
class Part:
    """One run of a comparison. Its functions take the comparison's config.

    Attributes:
        changes: how its own settings differ from that config.
        obstacle: why that config leaves no room for it, if it does not.
    """

    method: type[Method]
    title: str
    changes: Callable[[Config], Settings] = lambda config: {}
    obstacle: Callable[[Config], str | None] = lambda config: None

    def label(self, config: Config) -> str:
        return _RANDOM if self.method is PacBayes and not _learns_prior(config) else self.title

    def left_out(self, config: Config, task: TaskFacts) -> str | None:
        """A sentence that says why it cannot run, if it cannot."""
        if refusal := self.method.refusal(task):
            return f"{refusal}, so it is left out."
        obstacle = self.obstacle(config)
        return obstacle and f"{self.title} is left out, since {obstacle}."


_RANDOM = "PAC-Bayes with a random prior"
# By folder, as `config.compare.PARTS` lists them.
TABLE = {
    "sgld": Part(method=Langevin, title="SGLD from scratch", changes=_from_scratch),
    "pacbayes-random": Part(
        method=PacBayes, title=_RANDOM, changes=_random_prior, obstacle=_no_second_prior
    ),
    "sgld-learned": Part(
        method=Langevin,
        title="SGLD with a learned start",
        changes=_from_start,
        obstacle=_no_learned_start,
    ),
    "pacbayes": Part(
        method=PacBayes, title="PAC-Bayes with a learned prior", changes=_pacbayes_pace
    ),
    "held-out": Part(method=HeldOut, title="held-out"),
}
