"""Single examples' gradients against the noise of their step, for the estimates that read it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.ranks import Ranks
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals
from itgen.errors import InputError
from itgen.sgld.audit.ledger import EXAMPLE_SUMS, PAIR_SUMS
from itgen.sgld.audit.recorder import Entry
from itgen.sgld.gradients.engine import GradientEngine
from itgen.sgld.gradients.layers import Clipped, Outer
from itgen.sgld.gradients.units import Units
from itgen.sgld.release import Release
from itgen.theory.trajectory import coin_information, haghifam_increment

# Pairs' gradients are written out in blocks of about this many numbers.
_PAIR_BLOCK = 2**22
# Up to this many examples times weights, one more product for each layer goes unnoticed.
_SMALL_STEP = 2**25
_FEWEST_PARTNERS, _MOST_PARTNERS = 30, 500


class SharedRowsError(InputError):
    """Partners that are training rows."""


def affordable_partners(*, n: int, batch_size: int, parameters: int) -> int:
    """As many as cost little beyond the one further pass that any partners need at each step."""
    step = 4e8 + batch_size * (3e4 + 10 * parameters)
    in_a_batch = step / 20 / (3e4 + 400 * parameters)
    return min(n, _MOST_PARTNERS, max(_FEWEST_PARTNERS, round(in_a_batch * n / batch_size)))


def deal_partners(n: int, partners: int, *, seed: int) -> np.ndarray:
    """Each training example's partner, or −1: at random, and blind to the data."""
    places = stream(seed, "partners").permutation(max(n, partners))[:n]
    return np.where(places < partners, places, -1)


class Tracing:
    """What a run traces: each example, for `leave_one_out`; and pairs, if there are `partners`."""

    def __init__(self, train: Units, partners: Units | None, *, examples: bool) -> None:
        self._partners, self._examples = partners, examples
        self._dealt: dict[int, np.ndarray] = {}
        if partners is not None:
            if train.grouping is not None:
                raise InputError("partners are single rows, so they cannot be paired with groups")
            own = train.rows.survey.hashes
            # Discrete data repeats itself, and so do its partners, about as often.
            expected = 1 - len(np.unique(own)) / len(own)
            shared = np.isin(partners.rows.survey.hashes, own)
            if shared.sum() > 3 + (2 * expected + 0.05) * len(shared):
                raise SharedRowsError(
                    f"{shared.sum():,} of the partners are also training rows; give new examples "
                    "from the same source, such as test rows"
                )

    @staticmethod
    def is_cheap(model: nn.Module, numbers: int) -> bool:
        """For a step of `numbers` examples times weights. Convolutions cost far more than that."""
        convolves = any(isinstance(m, nn.Conv1d | nn.Conv2d | nn.Conv3d) for m in model.modules())
        return convolves or numbers <= _SMALL_STEP

    def tracer(
        self, indices: np.ndarray, engine: GradientEngine, release: Release, ranks: Ranks
    ) -> "Tracer | None":
        """For the batch of the coming step, if there is anything to trace."""
        setup, partners, seed = release.recorder.ledger.setup, self._partners, release.seed
        assert setup is not None
        # One rank may have fallen back to sums alone, and must still meet the others in `finish`.
        untraced = engine.path_name == "sums" and ranks.size == 1
        if setup.smoothing or untraced or not (self._examples or partners):
            return None
        if partners is not None and seed not in self._dealt:
            self._dealt[seed] = deal_partners(setup.n, len(partners), seed=seed)
        like = engine.parameters[0]

        def differentiate_partners(numbers: np.ndarray) -> Clipped:
            assert partners is not None
            # On a stream of their own, so that the partners leave no trace in the run.
            labels = ("partners", release.steps, numbers[0])
            with seeded_globals(seed, *labels, device=like.device):
                return engine.differentiate(partners, numbers)[1]

        groups = zip(release.trainable(), release.noise(), strict=True)
        return Tracer(
            indices,
            [dict(zip(*group, strict=True)) for group in groups],
            ranks,
            examples=self._examples,
            partner_of=self._dealt.get(seed),
            differentiate_partners=differentiate_partners,
        )


def _product(chunk: Clipped, parameter: Tensor, rows: Tensor | slice = slice(None)) -> Outer | None:
    """The clipped gradients, if each is the product of just two vectors."""
    gradient = chunk.gradients.get(parameter)
    if type(gradient) is not Outer or gradient.inputs.shape[1] > 1:
        return None
    factors = 1 if chunk.factors is None else chunk.factors[rows, None, None]
    return Outer(gradient.inputs[rows], gradient.grads[rows] * factors)


def _numbers(chunk: Clipped, parameter: Tensor) -> int:
    """How many numbers `_shifts` holds for a pair."""
    product = _product(chunk, parameter, slice(1))
    return parameter.numel() if product is None else 2 * product.size()


def _shifts(
    chunk: Clipped, rows: Tensor, partners: Clipped, parameter: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """‖ζ‖² and ⟨ζ, ξ⟩, where ζ is the gradient of each of `rows` less that of its partner."""
    own, other = _product(chunk, parameter, rows), _product(partners, parameter)
    if own is None or other is None:
        shifts = chunk.written_out(parameter, rows) - partners.written_out(parameter)
        return shifts.square().sum(1), shifts @ noise.ravel()
    both = Outer(torch.cat([own.inputs, other.inputs], 1), torch.cat([own.grads, -other.grads], 1))
    return both.norms().square(), both.projections(noise)


class Tracer:
    """Follows one batch through its chunks.

    Args:
        indices: the batch's examples, in the order of the chunks.
        noise: ξ of the coming step, for each parameter of each group.
        examples: whether to trace each example, as `leave_one_out` needs.
        partner_of: from `deal_partners`, or None for no pairs.
        differentiate_partners: from partners' numbers to their clipped gradients.
    """

    def __init__(
        self,
        indices: np.ndarray,
        noise: Sequence[Mapping[Tensor, Tensor]],
        ranks: Ranks,
        *,
        examples: bool,
        partner_of: np.ndarray | None,
        differentiate_partners: Callable[[np.ndarray], Clipped],
    ) -> None:
        self._indices, self._noise, self._partner_of = indices, noise, partner_of
        self._examples, self._differentiate_partners = examples, differentiate_partners
        like = next(part for group in noise for part in group)
        # For each example and group: ‖g‖² and ⟨g, ξ⟩, then the same of g less its partner's.
        self._table = like.new_zeros(len(indices), 4, len(noise))
        # What stays NaN was differentiated by a path without per-example gradients.
        self._table[ranks.share(len(indices))] = torch.nan
        self._ranks = ranks

    @torch.no_grad()
    def observe(self, start: int, chunk: Clipped) -> None:
        """Take in the clipped gradients of the examples from position `start` on."""
        stop = start + len(chunk.norms)
        table = self._table[start:stop].zero_()
        if self._examples:
            for group, parameter, noise in self._parts():
                if gradient := chunk.gradients.get(parameter):
                    table[:, 1, group] += gradient.projections(noise)
            table[:, 0] = chunk.norms
            if chunk.factors is not None:
                table[:, :2] *= chunk.factors[:, None, None]
            table[:, 0].square_()
        if self._partner_of is None:
            return
        partners = self._partner_of[self._indices[start:stop]]
        paired = np.flatnonzero(partners >= 0)
        size = max(1, _PAIR_BLOCK // max(_numbers(chunk, p) for _, p, _ in self._parts()))
        for block in (paired[k : k + size] for k in range(0, len(paired), size)):
            others = self._differentiate_partners(partners[block])
            rows = torch.from_numpy(block).to(table.device)
            for group, parameter, noise in self._parts():
                squares, projections = _shifts(chunk, rows, others, parameter, noise)
                table[rows, 2, group] += squares
                table[rows, 3, group] += projections

    def _parts(self) -> list[tuple[int, Tensor, Tensor]]:
        return [(k, *item) for k, group in enumerate(self._noise) for item in group.items()]

    def finish(self) -> None:
        self._ranks.sum_(self._table)

    def reader(self, gains: Sequence[float]) -> "Traces":
        """`gains` turn each group's gradient into its part of the release."""
        return Traces(self._indices, self._table, gains, self._examples, self._partner_of)


@dataclass(frozen=True)
class Traces:
    """The part of a ledger entry that a `Tracer` measured."""

    indices: np.ndarray
    table: Tensor
    gains: Sequence[float]
    examples: bool
    partner_of: np.ndarray | None

    def is_fatal(self) -> bool:
        return False

    def __call__(self, entry: Entry) -> None:
        gains = np.array(self.gains)
        sums = (self.table.cpu().numpy() * [gains**2, gains, gains**2, gains]).sum(2)
        if not np.isfinite(sums).all():
            return
        if self.examples:
            entry.sums[EXAMPLE_SUMS] = (sums[:, :2], self.indices)
        log_odds = entry.ledger.total(PAIR_SUMS)
        if self.partner_of is None or (log_odds is None and entry.step > 1):
            return
        paired = self.partner_of[self.indices] >= 0
        members, (squares, projections) = self.indices[paired], sums[paired, 2:].T
        before = np.zeros(len(members)) if log_odds is None else log_odds[members]
        change, pairs = squares / 2 + projections, np.count_nonzero(self.partner_of >= 0)
        entry.sums[PAIR_SUMS] = (change, members)
        learned = coin_information(before + change) - coin_information(before)
        entry.values["trajectory_cmi"] = learned.sum() / pairs
        entry.values["haghifam"] = haghifam_increment(squares, before).sum() / pairs
