"""The keys of a config. Nothing here imports a numerical library, so refusals come at once."""

from dataclasses import dataclass, field
from typing import Any

from itgen import schedules
from itgen._options import option
from itgen.config.compare import CompareConfig
from itgen.config.limits import check_size
from itgen.config.studies import GapConfig, PlanConfig, SweepConfig
from itgen.config.task import TaskConfig
from itgen.data.config import DataConfig
from itgen.errors import InputError, check_choice, check_integer, check_number
from itgen.models.config import FeaturesConfig, ModelConfig
from itgen.pacbayes.config import PacBayesConfig


@dataclass(frozen=True, kw_only=True)
class Budget:
    """`sgld.noise_std: {kind: budget, ...}`: the least multiple of `shape` that meets a bound."""

    quantity: str
    amount: float
    bound: str | None
    shape: Any

    @classmethod
    def from_setting(cls, setting: Any) -> "Budget | None":
        if not isinstance(setting, dict) or setting.get("kind") != "budget":
            return None
        given = [key for key in ("gap", "information") if key in setting]
        if len(given) != 1 or set(setting) - {"kind", "bound", "shape", *given}:
            raise InputError(
                "sgld.noise_std: a budget takes either gap or information, and optionally bound "
                f"and shape; got {', '.join(map(str, setting))}"
            )
        shape = setting.get("shape", 1.0)
        schedules.from_config("sgld.noise_std.shape", shape, steps=1, noise=True)
        amount = check_number(f"sgld.noise_std.{given[0]}", setting[given[0]], above=0)
        return cls(quantity=given[0], amount=amount, bound=setting.get("bound"), shape=shape)


@dataclass(frozen=True, kw_only=True)
class SGLDConfig:
    """An SGLD run. Unless its help says otherwise, None follows from sizes and reserved rows."""

    steps: int | None = option(None, "steps in all")
    sampling: str | None = option(
        None, "full, shuffle, uniform or poisson; by default poisson with a batch size, else full"
    )
    batch_size: int | None = option(None, "b, the nominal batch size")
    lr: float | dict[str, Any] | None = option(
        None, "step size: a number, or a schedule such as {kind: cosine, start: 0.5}"
    )
    noise_std: float | dict[str, Any] | None = option(
        None, "noise on the weights: a number, a schedule, or {kind: budget, gap: 0.05}"
    )
    inverse_temperature: float | None = option(None, "beta, for noise_std = sqrt(2 lr / beta)")
    momentum: float | None = option(
        None, "momentum, applied to the noisy step; by default 0.8, or 0 if lr is given"
    )
    smoothing: float = option(
        0.0, "average each fold's gradients over the steps, such as by 0.9; for small batches"
    )
    weight_decay: float = option(0.0, "weight decay")
    clip_norm: float | None = option(1.0, "clip each example's gradient; null turns it off")
    folds: int | None = option(None, "K, the folds of the certificate")
    average_power: float | None = option(
        3.0, "predict with the average that weights step t by t^power; null: the last iterate"
    )
    leave_one_out: bool | None = option(
        None, "estimate the risk without a test set; by default where that costs little time"
    )
    partners: int | None = option(
        None, "test rows to pair for trajectory_cmi and haghifam; by default as many as cost little"
    )
    evaluate_every: int | None = option(None, "steps between certificates")
    independent_start: bool = option(
        False, "your word that the weights from model.factory never saw these rows"
    )
    start_fraction: float = option(
        0.0, "train the start without noise on this share of the rows, which n then leaves out"
    )
    precondition: str = option(
        "none", "none, or kfac to whiten each layer's gradients, by rows that n leaves out"
    )

    def __post_init__(self) -> None:
        for key, least in (("steps", 1), ("batch_size", 1), ("folds", 2), ("evaluate_every", 1)):
            if getattr(self, key) is not None:
                check_integer(f"sgld.{key}", getattr(self, key), at_least=least)
        if self.partners is not None:
            check_integer("sgld.partners", self.partners, at_least=0)
        if self.sampling is not None:
            check_choice("sgld.sampling", self.sampling, ("full", "shuffle", "uniform", "poisson"))
        if self.lr is not None:
            schedules.from_config("sgld.lr", self.lr, steps=1)
        if self.noise_std is not None and Budget.from_setting(self.noise_std) is None:
            schedules.from_config("sgld.noise_std", self.noise_std, steps=1, noise=True)
        if self.inverse_temperature is not None:
            check_number("sgld.inverse_temperature", self.inverse_temperature, above=0)
            if self.noise_std is not None:
                raise InputError("set only one of sgld.noise_std and sgld.inverse_temperature")
        if not isinstance(self.independent_start, bool):
            raise InputError(
                f"sgld.independent_start must be true or false; got {self.independent_start!r}"
            )
        if self.momentum is not None:
            check_number("sgld.momentum", self.momentum, at_least=0, below=1)
        check_number("sgld.start_fraction", self.start_fraction, at_least=0, below=1)
        check_choice("sgld.precondition", self.precondition, ("none", "kfac"))
        check_number("sgld.smoothing", self.smoothing, at_least=0, below=1)
        if not isinstance(self.leave_one_out, bool | None):
            raise InputError(
                f"sgld.leave_one_out must be true, false or null; got {self.leave_one_out!r}"
            )
        check_number("sgld.weight_decay", self.weight_decay, at_least=0)
        if self.clip_norm is not None:
            check_number("sgld.clip_norm", self.clip_norm, above=0)
        if self.average_power is not None:
            check_number("sgld.average_power", self.average_power, at_least=0, at_most=20)


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """Where a run executes. These keys may change when it is resumed."""

    accelerator: str = option("auto", "auto (a GPU if there is one), cpu or cuda")
    devices: int = option(1, "processes on each node, one for each GPU")
    num_nodes: int = option(1, "machines; they must share the run folder")
    precision: int = option(32, "bits of the weights: 32 or 64")
    checkpoint_seconds: float = option(30.0, "time between checkpoints")
    progress: bool = option(True, "show what was read, and a progress bar")

    def __post_init__(self) -> None:
        check_choice("trainer.accelerator", self.accelerator, ("auto", "cpu", "cuda", "gpu"))
        check_integer("trainer.devices", self.devices)
        check_integer("trainer.num_nodes", self.num_nodes)
        if self.precision not in (32, 64):
            raise InputError(
                f"trainer.precision must be 32 or 64, as fewer bits round the noise away; "
                f"got {self.precision!r}"
            )
        check_number("trainer.checkpoint_seconds", self.checkpoint_seconds, at_least=0)
        if not isinstance(self.progress, bool):
            raise InputError(f"trainer.progress must be true or false; got {self.progress!r}")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Every setting of every command. Make one with `load_config`.

    Attributes:
        data: which data to load, and how to split it.
        task: what is predicted, and which claims are certified.
        features: the map from a row to the network's input.
        model: the network.
        sgld: the settings of SGLD.
        pacbayes: the settings of the PAC-Bayes learner.
        trainer: where a run executes.
        compare: the settings of `itgen compare`.
        gap: the settings of `itgen gap`.
        plan: the settings of `itgen plan`.
        sweep: the settings of `itgen sweep`.
        named: the keys that a file or a mapping gave, even at their defaults. It is not a setting.

    Examples:
        >>> config = itgen.runs.Config(seed=3)
        >>> config.delta, config.model.kind
        (0.05, 'linear')
    """

    seed: int = option(0, "of the split, initial weights, folds, batches and noise")
    delta: float = option(0.05, "the chance that a certificate may fail")
    candidates: int = option(1, "the size of the search that this config was picked from")
    data: DataConfig = field(default_factory=DataConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    features: FeaturesConfig = field(default_factory=FeaturesConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    sgld: SGLDConfig = field(default_factory=SGLDConfig)
    pacbayes: PacBayesConfig = field(default_factory=PacBayesConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)
    gap: GapConfig = field(default_factory=GapConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    sweep: SweepConfig = field(default_factory=SweepConfig)
    named: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_number("delta", self.delta, above=0, below=1)
        for key, least in (("seed", 0), ("candidates", 1)):
            if check_integer(key, getattr(self, key), at_least=least) > 10**100:
                raise InputError(f"{key} must be at most 1e100")
        for name, section in vars(self).items():
            for key, value in getattr(section, "__dict__", {}).items():
                check_size(f"{name}.{key}", value)
