"""The `model` and `features` sections of a config."""

from dataclasses import dataclass

from itgen._options import option
from itgen.errors import InputError, check_choice, check_integer, check_number

# How the revision of an encoder in a folder starts.
DIGEST = "sha256:"
_LARGEST_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The network to train. Its arguments are the `model` keys of a config.

    Examples:
        >>> itgen.models.ModelConfig(kind="mlp", hidden=[64, 64]).activation
        'relu'
    """

    kind: str = option("linear", "linear, mlp or cnn")
    hidden: list[int] | None = option(
        None, "widths of an mlp's layers (null: [128]) or a cnn's channels (null: [16, 32])"
    )
    activation: str = option("relu", "relu or tanh")
    bias: bool = option(True, "give each fully connected layer a bias")
    init_scale: float = option(
        4.0, "deviation of a hidden layer's initial weights; the larger, the less the layer moves"
    )
    kernel: int = option(5, "side of a cnn's first filters, odd; later ones are 3 by 3")
    max_pool: list[bool] | None = option(
        None, "for each layer of a cnn, whether it halves the image by max pooling, not by a stride"
    )
    norm: str = option("layer", "what a cnn normalizes after each convolution: layer or channel")
    factory: str | None = option(
        None, "your own network, as module:function; called as function(input_shape, classes)"
    )
    epochs: int | None = option(
        None, "passes when it is trained without noise: as a start, a prior or the held-out model"
    )
    shift: int = option(0, "in such training, move each image at random by up to so many pixels")

    def __post_init__(self) -> None:
        check_choice("model.kind", self.kind, ("linear", "mlp", "cnn"))
        check_choice("model.activation", self.activation, ("relu", "tanh"))
        check_choice("model.norm", self.norm, ("layer", "channel"))
        check_number("model.init_scale", self.init_scale, above=0)
        _check_flag("model.bias", self.bias)
        if check_integer("model.kernel", self.kernel) % 2 == 0:
            raise InputError(f"model.kernel must be odd; got {self.kernel}")
        if self.epochs is not None:
            check_integer("model.epochs", self.epochs)
        check_integer("model.shift", self.shift, at_least=0)
        self._check_layers()
        if self.max_pool is not None:
            self._check_pooling(self.max_pool)

    def _check_pooling(self, max_pool: list[bool]) -> None:
        if self.kind != "cnn":
            raise InputError("model.max_pool is for model.kind cnn; set it to null")
        layers = len(hidden_widths(self))
        if not isinstance(max_pool, list | tuple) or len(max_pool) != layers:
            raise InputError(
                f"model.max_pool must list true or false for each of the {layers} layers of "
                f"model.hidden; got {max_pool!r}"
            )
        for flag in max_pool:
            _check_flag("each entry of model.max_pool", flag)

    def _check_layers(self) -> None:
        if self.hidden is not None:
            if not isinstance(self.hidden, list | tuple):
                raise InputError(f"model.hidden must be a list such as [128]; got {self.hidden!r}")
            for width in self.hidden:
                check_integer("each entry of model.hidden", width)
        if self.factory is not None:
            module, _, function = str(self.factory).partition(":")
            if not all(name.isidentifier() for name in [*module.split("."), *function.split(".")]):
                raise InputError(
                    "model.factory must read module:function, such as my_models:build for the "
                    f"function build in my_models.py; got {self.factory!r}"
                )
            if self.kind != "linear" or self.hidden:
                raise InputError(
                    "model.factory builds the whole network; leave model.kind and model.hidden out"
                )
        elif self.kind == "linear" and self.hidden:
            raise InputError("a linear model has no model.hidden; set model.kind to mlp or cnn")
        elif self.kind != "linear" and self.hidden is not None and not self.hidden:
            raise InputError(
                f"model.hidden is empty, but model.kind is {self.kind}; list at least one width, "
                "or set model.kind to linear"
            )


def hidden_widths(config: ModelConfig) -> list[int]:
    return list(config.hidden or {"linear": [], "mlp": [128], "cnn": [16, 32]}[config.kind])


@dataclass(frozen=True, kw_only=True)
class FeaturesConfig:
    """The map from a row to the network's input.

    Its arguments are the `features` keys of a config, and its stages run in their order.

    Examples:
        >>> itgen.models.FeaturesConfig(kind="wavelets", whiten=100).unit_norm
        True
    """

    image_size: int | None = option(
        None, "resize images to this side; by default the backbone's own, or 32 for image files"
    )
    backbone: str | None = option(
        None, "a frozen encoder of images or text: a Hugging Face name, or a folder"
    )
    revision: str | None = option(
        None, "the backbone's commit, tag or branch; a run stores the commit, or a folder's digest"
    )
    power: float = option(1.0, "raise each input's magnitude to this power")
    align: bool = option(False, "centre, straighten and resize each image by its own moments")
    kind: str = option("none", "none, or wavelets for a scattering transform of images")
    angles: int = option(4, "orientations of the wavelets")
    scales: int = option(2, "sizes of the wavelets, each twice the last")
    frequency: float = option(0.25, "of the finest wavelets, in cycles a pixel")
    grid: int = option(5, "each wavelet channel is pooled to grid by grid values")
    standardize: bool = option(False, "give each row (each channel of an image) mean 0, variance 1")
    center: bool = option(True, "subtract the mean of the reserved rows")
    whiten: int | None = option(None, "whiten to this many principal axes of the reserved rows")
    damping: float = option(0.1, "added to each whitened variance, as a share of their mean")
    unit_norm: bool = option(True, "scale each row to norm 1")

    def __post_init__(self) -> None:
        check_choice("features.kind", self.kind, ("none", "wavelets"))
        check_number("features.power", self.power, above=0)
        check_number("features.frequency", self.frequency, at_least=0.05, at_most=0.5)
        check_number("features.damping", self.damping, at_least=0)
        for name in ("angles", "scales", "grid"):
            check_integer(f"features.{name}", getattr(self, name))
        for name in ("align", "standardize", "center", "unit_norm"):
            _check_flag(f"features.{name}", getattr(self, name))
        if self.whiten is not None:
            check_integer("features.whiten", self.whiten)
        if self.image_size is not None:
            check_integer("features.image_size", self.image_size)
            check_number("features.image_size", self.image_size, at_most=_LARGEST_SIDE)
        self._check_backbone()

    def _check_backbone(self) -> None:
        for name in ("backbone", "revision"):
            if not isinstance(value := getattr(self, name), str | None) or value == "":
                raise InputError(f"features.{name} must be a name or null; got {value!r}")
        if self.backbone is None and self.revision is not None:
            raise InputError("features.revision pins features.backbone: set both to null")
        if self.backbone is not None and (self.align or self.kind != "none"):
            raise InputError(
                "features.backbone gives no images for features.align or for wavelets to read: "
                "set features.align to false and features.kind to none"
            )


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false; got {value!r}")
