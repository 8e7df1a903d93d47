"""A Gaussian posterior and prior over the weights of any torch network."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core import provenance
from itgen.core.calling import call_model, eagerly
from itgen.core.torch_streams import seeded_globals
from itgen.core.training_loss import relative_weights
from itgen.errors import InputError
from itgen.models.config import ModelConfig
from itgen.pacbayes import defaults
from itgen.pacbayes.config import check_scales
from itgen.pacbayes.posteriors import rebuilding
from itgen.pacbayes.posteriors.base import (
    Embedded,
    Errors,
    Posterior,
    TrainingLoss,
    as_inputs,
    prior_sums,
)
from itgen.pacbayes.posteriors.gaussian import prior
from itgen.pacbayes.posteriors.gaussian.evaluation import Poll
from itgen.pacbayes.posteriors.gaussian.passes import Gaussian, copy_of, logits_of
from itgen.pacbayes.posteriors.gaussian.surrogate import Surrogate
from itgen.pacbayes.records import Inputs, Records, batch_of, is_dataset, read_dataset, read_fields

# Adam moves every parameter at one rate, which would be too fast for the scale of all weights.
_SCALE_RATE = 0.2


class GaussianNetwork(Posterior):
    """The posterior N(θ, diag s²) over a network's weights, with its prior N(θ_0, diag s_0²).

        KL = Σ_j [ln(s_0j/s_j) + (s_j² + (θ_j − θ_0j)²)/(2·s_0j²) − ½]

    The parameters that require a gradient are drawn, and θ_0 is their present value. The other
    parameters and the buffers stay fixed, and the network always runs in evaluation mode. No
    argument may depend on the rows that will be certified.

    Args:
        network: from a batch of inputs to a score for each class, as a tensor or as `logits`; for
            two classes one logit will do. A copy is kept, so `network` itself never changes.
        classes: their number, for the labels 0, 1, …; or the labels, such as (-1, 1).
        prior_scale: s_0, as a multiple of the root mean square of θ_0 in each layer. From a list,
            training chooses one, and the KL grows by the logarithm of the list's length. By default
            a list from 1/64 to 4, and a small number once the prior has been learned.
        collate_fn: makes a batch from a list of a dataset's rows, as in a `DataLoader`.

    Attributes:
        network: the copy, whose weights are θ_0.
        built_from: the section of a config that built the network, if one did.
        shift: (θ − θ_0)/s_0, for all drawn weights in one vector.
        log_ratio: ln(s/s_0), likewise.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> model = itgen.pacbayes.GaussianNetwork(nn.Linear(2, 2), prior_scale=0.5)
        >>> learner = itgen.pacbayes.Learner(model, (x, y), draws=2).fit(3)
        >>> learner.report().bounds["certificate"].risk < 1
        True
        >>> model.describe()
        'Gaussian posterior over the 6 weights of a network, with a prior of scale 0.5'
        >>> model.prior_scale, model.sampled, model.kl().item() > 0, model.mean_network()(x).shape
        (0.5, True, True, torch.Size([200, 2]))
    """

    sizes: Tensor

    def __init__(
        self,
        network: nn.Module,
        *,
        classes: int | Sequence[Any] = 2,
        prior_scale: float | Sequence[float] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        super().__init__(classes, None)
        drawn = _drawn_parameters(network)
        self._given = None if prior_scale is None else check_scales("prior_scale", prior_scale)
        self.origin.trained_start = provenance.was_trained([*network.parameters()])
        self.origin.users_start = True
        self.network = copy_of(network).requires_grad_(False)
        self._unsaved = rebuilding.unsaved_tensors(self.network)
        # A learned prior hides what the user's weights knew, so later rows are tried on these.
        self.first_weights = {name: p.detach().cpu().clone() for name, p in drawn.items()}
        self.collate_fn = collate_fn
        self.built_from: ModelConfig | None = None
        self._shapes = {name: p.shape for name, p in drawn.items()}
        like = next(iter(drawn.values()))
        self.shift = nn.Parameter(like.new_zeros(sum(p.numel() for p in drawn.values())))
        self.log_ratio = nn.Parameter(torch.zeros_like(self.shift))
        self.scale_logit = nn.Parameter(like.new_zeros(1))
        self.register_buffer("sizes", like.new_zeros(len(drawn)))
        self.restart(learned=False)

    @torch.no_grad()
    def restart(self, *, learned: bool) -> None:
        """Take `network` as the prior's mean, and set the posterior to the prior."""
        self.sizes.copy_(prior.layer_sizes(self.network, list(self._shapes)))
        if not self.sizes.isfinite().all():
            raise InputError("the network's weights hold NaN or infinite values")
        blank = not any(p.any() for p in self.network.parameters())
        self._scales = self._given or defaults.default_scales(learned=learned, blank=blank)
        for tensor in self.weights:
            tensor.zero_()
        self.origin.prior_sums = prior_sums(self)

    @property
    def weights(self) -> list[Tensor]:
        return [self.shift, self.log_ratio, self.scale_logit]

    @property
    def sampled(self) -> bool:
        """Whether the Gibbs error has to be sampled, which for this posterior it always has."""
        return True

    @property
    def moved(self) -> bool:
        return any(tensor.any() for tensor in self.weights)

    @property
    def prior_scale(self) -> float:
        """The scale of the prior that is in use."""
        return float(self._scale(searching=False).detach())

    def describe(self) -> str:
        """Describe the posterior in words.

        Returns:
            A phrase with the number of weights and the prior's scale.
        """
        words = f"Gaussian posterior over the {self.shift.numel():,} weights of a network"
        words += f", with a prior of scale {self.prior_scale:.3g}"
        if (count := len(self._scales)) > 1:
            words += f" (picked from {count}, for which the KL includes ln {count})"
        return words

    def settings(self) -> dict[str, Any]:
        given = None if self._given is None else list(self._given)
        return {"classes": list(self.classes), "prior_scale": given}

    def kl(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """KL(Q‖P) for the scale in use, plus the logarithm of the number of scales.

        That sum bounds the KL from the equal mixture of their priors, which is fixed in advance.

        Args:
            dtype: the precision in which to compute it.

        Returns:
            A differentiable scalar, in nats.
        """
        shift, logs = self.shift.to(dtype), 2 * self.log_ratio.to(dtype)
        spread = (logs.expm1() - logs).sum()
        return (shift.square().sum() + spread) / 2 + math.log(len(self._scales))

    def gaussians(self, *, searching: bool = False) -> dict[str, Gaussian]:
        """The posterior of each drawn tensor. While `searching`, the scale lies off its grid."""
        counts = [shape.numel() for shape in self._shapes.values()]
        units, means = self.sizes * self._scale(searching), dict(self.network.named_parameters())
        parts = zip(
            self.shift.split(counts), self.log_ratio.exp().split(counts), units, strict=True
        )
        return {
            name: Gaussian(means[name] + unit * shift.view(shape), ratio.view(shape), unit)
            for (name, shape), (shift, ratio, unit) in zip(self._shapes.items(), parts, strict=True)
        }

    def _scale(self, searching: bool) -> Tensor:
        if len(self._scales) == 1:
            return self.shift.new_tensor(self._scales[0])
        grid = self.shift.new_tensor(self._scales)
        logs = grid.log()
        wanted = logs.min().lerp(logs.max(), (_SCALE_RATE * self.scale_logit[0]).sigmoid())
        return wanted.exp() if searching else grid[(logs - wanted).abs().argmin()]

    def mean_network(self) -> nn.Module:
        """The network at the posterior's mean θ. It has no certificate.

        Returns:
            An ordinary copy of the network, in evaluation mode.
        """
        network = self.network_with({name: x.mean for name, x in self.gaussians().items()})
        provenance.mark_trained(network.parameters())
        drawn = (p for name, p in network.named_parameters() if name in self.first_weights)
        provenance.remember_change(drawn, self.first_weights.values())
        return network.eval()

    @torch.no_grad()
    def network_with(self, values: Mapping[str, Tensor]) -> nn.Module:
        """A copy of the network as it was given, with these values in the place of θ_0."""
        network = copy_of(self.network)
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(name in self._shapes).copy_(values.get(name, parameter))
        return network

    def read(self, inputs: Any) -> Inputs:
        if isinstance(inputs, Records):
            return inputs
        if isinstance(inputs, Mapping):
            return read_fields(inputs)
        if is_dataset(inputs):
            return read_dataset(inputs, self.collate_fn)[0]
        return as_inputs(inputs, whole_numbers=True)

    @torch.no_grad()
    def embed(self, inputs: Any) -> Any:
        """The inputs as the network reads them. Whole numbers stay whole if it takes them so."""
        inputs, like = self.read(inputs), self.shift
        if like.dtype not in (torch.float32, torch.float64):
            raise InputError(f"a posterior needs float32 or float64 weights; got {like.dtype}")
        forms = [inputs]
        if isinstance(inputs, Tensor):
            if not inputs.isfinite().all():
                raise InputError("the inputs hold NaN or infinite values: impute them")
            whole = [] if inputs.is_floating_point() else [inputs.to(like.device)]
            forms = [*whole, inputs.to(like)]
        network, failures = copy_of(self.network).eval(), []
        for form in forms:
            try:
                with eagerly(), seeded_globals(0, "trial", device=like.device):
                    outputs = call_model(network, batch_of(form[:2], like))
            except (RuntimeError, ValueError, IndexError, TypeError) as error:
                failures.append(error)
            else:
                logits_of(outputs, len(form[:2]), len(self.classes))
                return form
        raise InputError(f"the network fails on these inputs: {failures[0]}") from failures[0]

    def training_loss(self, *, aggregation: str, samples: int) -> TrainingLoss:
        if aggregation != "auto":
            raise InputError("aggregation is for sign networks; leave it out")
        return Surrogate(self, samples)

    @torch.no_grad()
    def measure(
        self, rows: Embedded, *, draws: int | None, key: tuple[Any, ...], quick: bool = False
    ) -> Errors:
        return self._poll(rows.features).measure(rows, draws, key, quick)

    @torch.no_grad()
    def classify(self, features: Tensor, *, vote: bool, generator: np.random.Generator) -> Tensor:
        return self._poll(features).predictions(vote, generator)

    def _poll(self, features: Inputs) -> Poll:
        return Poll(self.network, self.gaussians(), len(self.classes), features)

    def fit_prior(
        self, rows: Embedded, *, steps: int | None, seed: int, class_weights: Any = None
    ) -> None:
        network = self.network_with({})
        weights = None if class_weights is None else relative_weights(class_weights)
        options: dict[str, Any] = {"steps": steps, "seed": seed, "class_weights": weights}
        prior.train(network, self.built_from, rows, len(self.classes), **options)
        self.network.load_state_dict(network.state_dict())
        self.restart(learned=True)

    def train(self, mode: bool = True) -> Self:
        """The network's layers keep their modes, which only matter while its prior is learned."""
        self.training = mode
        return self

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"scales": list(self._scales)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._scales = tuple(state["scales"])


def _drawn_parameters(network: nn.Module) -> dict[str, nn.Parameter]:
    if not isinstance(network, nn.Module):
        raise InputError(f"the network must be a torch.nn.Module, not {type(network).__name__}")
    wrappers = (torch.jit.ScriptModule, nn.DataParallel, nn.parallel.DistributedDataParallel)
    if any(isinstance(module, wrappers) for module in network.modules()):
        raise InputError(
            "the weights of a scripted or data-parallel module cannot be replaced by drawn ones; "
            "pass the plain module"
        )
    if any(nn.parameter.is_lazy(p) for p in network.parameters()):
        raise InputError("the network has lazy layers; call it once, so that they get weights")
    drawn = {name: p for name, p in network.named_parameters() if p.requires_grad and p.numel()}
    if not drawn:
        raise InputError("none of the network's parameters requires a gradient, so none is drawn")
    if len({(p.dtype, p.device) for p in drawn.values()}) > 1:
        raise InputError("the network's trained weights must have one dtype and one device")
    return drawn
