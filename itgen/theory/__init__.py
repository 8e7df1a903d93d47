"""The formulas, in float64 and nats, free of any training framework."""

from itgen.theory.bound import Bound, Report
from itgen.theory.generalization import held_out_bound, information_floor, kl_risk, xu_raginsky_gap
from itgen.theory.kl import binary_kl, kl_inverse

__all__ = [
    "Bound",
    "Report",
    "binary_kl",
    "held_out_bound",
    "information_floor",
    "kl_inverse",
    "kl_risk",
    "xu_raginsky_gap",
]
