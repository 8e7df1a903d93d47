"""The formulas, in float64 and nats, free of any training framework."""

from itgen.theory import pacbayes
from itgen.theory.bound import Bound, Report
from itgen.theory.generalization import held_out_bound, information_floor, kl_risk, xu_raginsky_gap
from itgen.theory.kl import binary_kl, kl_inverse
from itgen.theory.langevin import (
    ConvexSchedule,
    GaussianCase,
    convex_excess_risk,
    convex_schedule,
    fold_certificate,
    gaussian_case,
)
from itgen.theory.subsampling import subsampled_kl
from itgen.theory.subsets import subset_certificate

__all__ = [
    "Bound",
    "ConvexSchedule",
    "GaussianCase",
    "Report",
    "binary_kl",
    "convex_excess_risk",
    "convex_schedule",
    "fold_certificate",
    "gaussian_case",
    "held_out_bound",
    "information_floor",
    "kl_inverse",
    "kl_risk",
    "pacbayes",
    "subsampled_kl",
    "subset_certificate",
    "xu_raginsky_gap",
]
