"""Noticing initial weights that already know the training rows."""

from itgen.core.guards.start.check import check_start, weights_in_use

__all__ = ["check_start", "weights_in_use"]
