"""One exact pass over a dataset with frozen weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from itgen.core.calling import (
    call_model,
    count_examples,
    eagerly,
    leaves,
    map_tensors,
    scores,
    tensors_in,
)
from itgen.core.claims import Claim, ClassClaim, meets, rule_warnings
from itgen.core.evaluated_loss import (
    EvaluatedLoss,
    RangeError,
    checked_losses,
    predicted_and_true,
    zero_one,
)
from itgen.core.examples import Examples, Sample, like_of
from itgen.core.guards.mixing import Layout, MixingError, check_apart
from itgen.core.guards.randomness import find_randomness, generator_states
from itgen.core.guards.state import evaluation_mode
from itgen.core.ranks import Ranks
from itgen.core.streams import stream
from itgen.core.torch_streams import seeded_globals, seeded_python
from itgen.core.training_loss import ExampleLoss, align_targets, restore_batch
from itgen.errors import InputError

_CHUNKS_FOR_EACH_CHECK = 32
_SORTED_ROWS = 512
_DRAWS_AT_A_TIME = 2**23
_ROUNDED_ROWS = 32
_TRIED_ROWS, _RULE_ROWS = 48, 8192
_Wanted = tuple[EvaluatedLoss, Sequence[Claim]]


def example_losses(
    model: nn.Module, examples: Examples, loss: EvaluatedLoss, chunk_size: int, ranks: Ranks
) -> np.ndarray:
    """Each example's loss in float64, in the order of `examples`, and the same on all ranks.

    A model that is random in evaluation mode draws afresh for each example, from streams that
    follow torch's current seed. One that mixes examples raises MixingError, on all ranks.
    """
    return loss_table(model, examples, loss, (), chunk_size, ranks)[:, 0]


def loss_table(
    model: nn.Module,
    examples: Examples,
    loss: EvaluatedLoss,
    claims: Sequence[Claim],
    chunk_size: int,
    ranks: Ranks,
) -> np.ndarray:
    """`example_losses` as the first column, and each claim's after it, from the same outputs.

    A claim's loss is NaN for an example that misses a condition which is a function.
    """
    check_targets_keep(examples, like_of(model).dtype)
    shares = _shared_out(model, examples, (loss, claims), chunk_size, ranks)
    return np.concatenate([chunk for share in shares for chunk in share])


@torch.no_grad()
def trial_table(model: nn.Module, batch: tuple[Any, Any], wanted: _Wanted) -> Tensor:
    """A `loss_table` of one batch, for a comparison. No check runs, so it must enter no bound."""
    inputs, targets = batch
    outputs = restore_batch(call_model(model, map_tensors(torch.clone, inputs)), targets)
    return _score(wanted, (inputs, outputs, targets), count_examples(targets))


@torch.no_grad()
def range_warnings(model: nn.Module, examples: Examples, loss: EvaluatedLoss) -> list[str]:
    """For bounds that need no pass over the rows, a few rows stand in for them all."""
    like = like_of(model)
    try:
        with eagerly(), evaluation_mode(model), seeded_globals(0, "range", device=like.device):
            for rows in np.array_split(examples.drawn_rows(_TRIED_ROWS), min(len(examples), 6)):
                trial_table(model, examples.gather(rows, like), (loss, ()))
    except RangeError as error:
        return [f"THE BOUNDS DO NOT HOLD: {error}."]
    return []


def check_targets_keep(examples: Examples, dtype: torch.dtype) -> None:
    """Targets are scored in the model's dtype, which must not round their differences away."""
    with seeded_globals(0, "targets"):
        targets = examples.gather(examples.drawn_rows(_ROUNDED_ROWS))[1]
    for exact in (t for t in leaves(targets) if isinstance(t, Tensor) and t.is_floating_point()):
        lost = (exact.to(dtype).double() - exact.double()).nan_to_num(0).abs()
        finite = exact.double()[exact.isfinite()]
        if len(finite.unique()) > 1 and lost.max() > 1e-3 * finite.std():
            raise InputError(
                f"the model's {dtype} would round the targets by up to {lost.max():.3g}, so its "
                "errors would be measured against other targets; subtract a round number from "
                "them, or use a model with more bits, as model.double() gives"
            )


def mean_loss(
    model: nn.Module, examples: Examples, loss: EvaluatedLoss, chunk_size: int, ranks: Ranks
) -> float:
    """The mean of `example_losses`."""
    shares = _shared_out(model, examples, (loss, ()), chunk_size, ranks)
    totals = (sum(torch.from_numpy(chunk).sum() for chunk in share) for share in shares)
    return float(sum(totals)) / len(examples)


@torch.no_grad()
def _shared_out(
    model: nn.Module, examples: Examples, wanted: _Wanted, chunk_size: int, ranks: Ranks
) -> list[list[np.ndarray]]:
    """Each rank's losses, by chunk. The ranks take unequal shares, and nothing is padded."""
    share = np.arange(len(examples))[ranks.share(len(examples))]
    chunks, failure = [], None
    try:
        with eagerly(), evaluation_mode(model):
            chunks = list(_chunk_losses(model, examples, wanted, share, chunk_size, ranks.rank))
    except InputError as error:
        # Raised on this rank alone, it would leave the others waiting.
        failure = error
    outcomes = ranks.gather((chunks, failure))
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [chunks for chunks, _ in outcomes]


def _chunk_losses(
    model: nn.Module,
    examples: Examples,
    wanted: _Wanted,
    share: np.ndarray,
    chunk_size: int,
    rank: int,
) -> Iterator[np.ndarray]:
    """Spot-checks some of the chunks, and gives each example of a random model its own draws."""
    like = like_of(model)
    seed = torch.initial_seed()

    run = functools.partial(_run, model, wanted)

    def run_alone(sample: Sample, vectorize: bool) -> Tensor:
        if vectorize and examples.collate_fn is None:
            inputs, targets = sample.batch()
            outputs = _outputs_with_own_draws(model, inputs)
            if outputs is not None:
                before = generator_states(like.device)
                losses = _score(wanted, (inputs, outputs, targets), len(sample))
                if generator_states(like.device) == before:
                    return losses
        return torch.cat([run(single)[1] for single in sample.singles()])

    starts = range(0, len(share), chunk_size)
    spots = stream(seed, "evaluation checks", rank)
    checked = spots.permutation(len(starts))[: 1 + len(starts) // _CHUNKS_FOR_EACH_CHECK]
    randomness = None

    def losses_of(sample: Sample, check: bool) -> np.ndarray:
        nonlocal randomness
        randomness = randomness or find_randomness(run, sample, like.device)
        alone, result = randomness.shared, None
        if not alone:
            before = generator_states(like.device)
            result = run(sample)
            # A branch that only some rows take may draw too.
            alone = not randomness.draws and generator_states(like.device) != before
        if check and len(sample) > 1:
            layout = Layout.spot(len(sample), int(spots.integers(2**62)))
            known = None if alone or randomness.draws else result
            check_apart(model, run, sample, layout, randomness, known)
        if alone or result is None:
            return run_alone(sample, randomness.shared and randomness.steadies).cpu().numpy()
        return result[1].cpu().numpy()

    exact = len(share) > 0 and _takes_exact_inputs(run, examples, like)
    together = 1 if examples.collate_fn is None else max(1, _SORTED_ROWS // chunk_size)
    with seeded_python(seed, "evaluation", rank):
        for first in range(0, len(starts), together):
            sample = examples.read(share[starts[first] :][: together * chunk_size], like)
            sample = sample.with_exact_inputs() if exact else sample
            numbers = first + np.arange(len(sample)) // chunk_size
            if together == 1:
                yield losses_of(sample, first in checked)
                continue
            # The chunks that are checked, and the one that is searched for draws, stay mixed.
            order = _by_size(sample, np.isin(numbers, [0, *checked]))
            tables = [
                losses_of(sample.take(order[numbers == number]), number in checked)
                for number in np.unique(numbers)
            ]
            yield np.concatenate(tables)[np.argsort(order)]


def _takes_exact_inputs(run: Callable[[Sample], Any], examples: Examples, like: Tensor) -> bool:
    """Whether inputs of another dtype work as they are. The user then gives them so, too."""
    # With a file's rows, itgen also makes the predictions, and casts there as it does here.
    if not examples.casts or getattr(examples.dataset, "checked_for_repeats", False):
        return False
    with seeded_globals(0, "exact inputs", device=like.device):
        sample = examples.read(examples.drawn_rows(2), like).with_exact_inputs()
        floats = {t.dtype for t in tensors_in(sample.batch()[0]) if t.is_floating_point()}
        if floats <= {like.dtype}:
            return False
        try:
            run(sample)
        except Exception:  # If the cast does not help either, the evaluation names the fault.
            return False
    return True


def _by_size(sample: Sample, kept: np.ndarray) -> np.ndarray:
    """An order in which a collate_fn has little to pad. The rows that are `kept` do not move."""

    def size(row: Any) -> int:
        parts = leaves(row)
        numbers = sum(math.prod(x.shape) for x in parts if isinstance(x, Tensor | np.ndarray))
        return numbers + sum(len(x) for x in parts if isinstance(x, str | bytes | list | tuple))

    order, free = np.arange(len(sample)), np.flatnonzero(~kept)
    order[free] = free[np.argsort([size(row) for row in sample.items[free]], kind="stable")]
    return order


def _run(model: nn.Module, wanted: _Wanted, sample: Sample) -> tuple[Any, Tensor]:
    inputs, targets = sample.batch()
    # The model may overwrite its inputs, which a condition reads afterwards.
    fed = map_tensors(torch.clone, inputs) if wanted[1] else inputs
    outputs = restore_batch(call_model(model, fed), targets)
    return outputs, _score(wanted, (inputs, outputs, targets), len(sample))


def _score(wanted: _Wanted, batch: tuple[Any, Any, Any], count: int) -> Tensor:
    loss, claims = wanted

    def fresh() -> tuple[Any, Any, Any]:
        """A user's loss or condition may overwrite what the next one reads."""
        built_in = all(isinstance(claim, ClassClaim) for claim in claims) and _is_zero_one(loss)
        return batch if built_in or not claims else map_tensors(torch.clone, batch)

    def values(own: EvaluatedLoss) -> Tensor:
        _, outputs, targets = fresh()
        return checked_losses(_without_broadcasting(own, outputs, targets), outputs, targets, count)

    known, columns = {id(loss): (first := values(loss))}, [first]
    for claim in claims:
        if id(own := claim.loss or loss) not in known:
            known[id(own)] = values(own).to(first.device)
        columns.append(known[id(own)].where(meets(claim, *fresh(), like=first), torch.nan))
    return torch.stack(columns, 1)


@torch.no_grad()
def try_claims(
    model: nn.Module, examples: Examples, loss: EvaluatedLoss, claims: Sequence[Claim]
) -> None:
    """Refuse a claim that fails on some rows, or whose answer for one depends on the others."""
    like = like_of(model)
    sample = examples.read(examples.varied_rows(_TRIED_ROWS), like)
    run = functools.partial(_run, model, (loss, claims))
    order = np.arange(len(sample))
    with eagerly(), evaluation_mode(model), seeded_globals(0, "claims", device=like.device):
        randomness = find_randomness(run, sample, like.device)
        try:
            check_apart(model, run, sample, Layout([order], list(order[:, None])), randomness)
        except MixingError:
            raise InputError(
                "a claim's condition or loss for one example depends on the others in its batch; "
                "compare with fixed values, and not with a mean or a quantile of the batch"
            ) from None


@torch.no_grad()
def check_rule(model: nn.Module, examples: Examples, wanted: _Wanted, chunk_size: int) -> list[str]:
    """A warning if recall and precision read the outputs otherwise than a user's loss does."""
    loss, claims = wanted
    errors = next((claim.loss for claim in claims if isinstance(claim, ClassClaim)), None)
    if errors is None or _is_zero_one(loss):
        return []
    like, rows, parts = like_of(model), examples.drawn_rows(_RULE_ROWS), []
    reading = getattr(errors.function, "keywords", {})
    with eagerly(), evaluation_mode(model), seeded_globals(0, "rule", device=like.device):
        for chunk in np.array_split(rows, 1 + (len(rows) - 1) // chunk_size):
            inputs, targets = examples.gather(chunk, like)
            outputs = restore_batch(call_model(model, inputs), targets)
            columns = [x.double().cpu() for x in predicted_and_true(outputs, targets, **reading)]
            losses = _score((loss, ()), (inputs, outputs, targets), len(chunk))[:, 0]
            parts.append(torch.stack([losses.double().cpu(), *columns]))
    return rule_warnings(*torch.cat(parts, 1).numpy())


def _outputs_with_own_draws(model: nn.Module, inputs: Any) -> Tensor | None:
    """Batches of one through `vmap`, which is far faster than a loop; None where it fails."""
    if not isinstance(inputs, Tensor):
        return None
    # Each example may draw a whole set of weights.
    at_a_time = max(1, _DRAWS_AT_A_TIME // sum(p.numel() for p in model.parameters()))
    vectorized = torch.vmap(model, randomness="different")
    python_states = generator_states(inputs.device)[1]
    try:
        outputs = torch.cat([vectorized(part[:, None]) for part in inputs.split(at_a_time)])
    except (RuntimeError, ValueError, TypeError):
        return None
    # vmap repeats only torch's draws for each example.
    own = generator_states(inputs.device)[1] == python_states
    return outputs[:, 0] if own and outputs.shape[1:2] == (1,) else None


def _is_zero_one(loss: EvaluatedLoss) -> bool:
    return getattr(loss.function, "func", loss.function) is zero_one


def _without_broadcasting(loss: EvaluatedLoss, outputs: Any, targets: Any) -> EvaluatedLoss:
    """Where shapes (B,) and (B, 1) meet, a user's function gets one example at a time."""
    if _is_zero_one(loss) or align_targets(scores(outputs), targets) is targets:
        return loss
    return dataclasses.replace(loss, function=ExampleLoss(loss.function))
