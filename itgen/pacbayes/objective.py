"""What the learner minimizes, given a batch's Gibbs error and the KL."""

import math

import torch
from torch import Tensor, nn

from itgen.errors import InputError, check_choice, check_number
from itgen.pacbayes.config import OBJECTIVES

_LOG_C_RANGE = (-9.0, 4.0)


class Objective(nn.Module):
    """L̂ + KL/λ, where λ is given, or is n·C for Catoni's bound with C learned.

    At a fixed C, Catoni's bound increases with L̂ + KL/(nC). The weights descend on that sum,
    whose gradient does not vanish where the bound is near 1, and ln C on the bound's logarithm.
    """

    def __init__(self, kind: str, *, n: int, delta: float, lam: float | None) -> None:
        super().__init__()
        check_choice("objective", kind, OBJECTIVES)
        if lam is not None and kind != "linear":
            raise InputError("lam needs objective='linear'; Catoni's C is learned")
        self.lam = None if lam is None else check_number("lam", lam, above=0)
        c = 1.0 if self.lam is None else self.lam / n
        self.n, self.confidence = n, math.log(2 * math.sqrt(n)) - math.log(delta)
        self.log_c = nn.Parameter(torch.tensor(math.log(c)), requires_grad=kind == "catoni")

    @torch.no_grad()
    def forward(self, error: Tensor, kl: Tensor) -> tuple[Tensor, Tensor]:
        """C and Catoni's bound. This sets the gradient of ln C, if that is learned."""
        if self.log_c.requires_grad:
            self.log_c.clamp_(*_LOG_C_RANGE)
        c = self.log_c.exp()
        exponent = c * error + (kl + self.confidence) / self.n
        if self.log_c.requires_grad:
            self.log_c.grad = (c * (error / exponent.expm1() - 1 / c.expm1())).to(self.log_c)
        return c, (-exponent).expm1() / (-c).expm1()
