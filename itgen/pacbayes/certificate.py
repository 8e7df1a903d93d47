"""From a frozen posterior and its training rows to the report."""

from collections.abc import Sequence

from itgen.core.claims import ClassClaim, share_of, sharing
from itgen.pacbayes.claims import ClassErrors
from itgen.pacbayes.posteriors.base import Errors, Posterior
from itgen.theory import Bound, Report, kl_risk, xu_raginsky_gap
from itgen.theory.pacbayes import sampled_error_bound, seeger_bound

SAMPLING_SHARE = 0.1


def certify(
    model: Posterior,
    errors: Errors,
    setting: str,
    steps: int,
    delta: float,
    candidates: int,
    claims: Sequence[ClassClaim] = (),
    passes: ClassErrors | None = None,
) -> Report:
    """The report after `steps` steps, from the `errors` of draws that no other step has used.

    The `claims` take their share of `delta` in any case, and are stated if there are `passes`.
    """
    kl = float(model.kl().detach()) * (1 + 1e-12)
    shared, delta = sharing(claims, delta), share_of(delta, claims)

    def upper(own: Errors, part: float) -> float:
        return gibbs_certificate(own, kl, steps=steps, delta=part * delta / candidates)[0]

    risk, spending = gibbs_certificate(errors, kl, steps=steps, delta=delta / candidates)
    if candidates > 1:
        spending = f"delta is divided among {candidates:,} candidates, then {spending}"
    else:
        spending = f"delta is {spending}"
    # A vote that is wrong, even by rounding, has at least half of the posterior on its side.
    vote_risk = min(1.0, 2 * risk / max(1e-9, 1 - 2 * errors.tolerance))
    polled = ", on average over the networks polled" if model.sampled else ""

    def certificate(value: float, conditions: str) -> Bound:
        return Bound(
            kind="certificate",
            information=kl,
            risk=value,
            delta=delta,
            vacuous=value >= 1,
            conditions=conditions,
        )

    bounds = {
        "certificate": certificate(risk, f"Gibbs risk of the {setting}; {spending}{shared}"),
        "vote": certificate(
            vote_risk,
            f"risk of the majority vote{polled}: twice the Gibbs certificate, at no further delta",
        ),
    }
    unavailable = {}
    if candidates > 1:
        unavailable["kl"] = (
            f"this run was picked from {candidates:,} candidates, which only a certificate pays for"
        )
    else:
        gap = xu_raginsky_gap(kl, n=errors.n)
        bounds["kl"] = Bound(
            kind="estimate",
            information=kl,
            gap=gap,
            risk=kl_risk(errors.gibbs, kl, n=errors.n),
            vacuous=gap >= 1,
            conditions=f"the mean of the KL bounds I(S;W), for W drawn from the {setting}",
        )
    return Report(
        n=errors.n,
        steps=steps,
        train_error=errors.gibbs,
        bounds=bounds,
        unavailable=unavailable,
        notes=_sampling_note(errors, kl, risk, delta / candidates),
        claims={x.name: passes.bound(x, upper, delta) for x in claims} if passes else {},
    )


def _sampling_note(errors: Errors, kl: float, risk: float, delta: float) -> tuple[str, ...]:
    error = min(1.0, errors.gibbs + errors.tolerance)
    cost = risk - seeger_bound(error, kl, n=errors.n, delta=delta)
    if errors.draws is None or cost < max(0.002, risk / 10):
        return ()
    return (
        f"Sampling the training error adds {cost:.3f} to the certificate. More draws for each row "
        "(pacbayes.draws) would lower that, and take longer.",
    )


def gibbs_certificate(errors: Errors, kl: float, *, steps: int, delta: float) -> tuple[float, str]:
    """The bound on the Gibbs risk, and what `delta` was spent on.

    Seeger's bound holds for all posteriors at once, but a sampled error holds only for the one it
    was drawn for. Step t therefore has fresh draws and 1/((t + 1)(t + 2)) of their delta, half for
    a quick pass and half for a full one. So the certificates of all steps hold together, however
    often a run is extended.
    """
    error = errors.gibbs
    spending = "all spent on Seeger's bound, as the training error is exact"
    if errors.draws is not None:
        share = SAMPLING_SHARE * delta / (2 * (steps + 1) * (steps + 2))
        rows, draws = (errors.n, errors.draws) if errors.networks is None else (errors.networks, 1)
        error = sampled_error_bound(error, n=rows, draws=draws, delta=share)
        how = f"{draws:,} draws a row" if errors.networks is None else f"{rows:,} networks in all"
        delta *= 1 - SAMPLING_SHARE
        spending = (
            f"spent {1 - SAMPLING_SHARE:.0%} on Seeger's bound and {SAMPLING_SHARE:.0%} on "
            f"sampling the training error ({how}), for all steps at once"
        )
    return seeger_bound(min(1.0, error + errors.tolerance), kl, n=errors.n, delta=delta), spending
