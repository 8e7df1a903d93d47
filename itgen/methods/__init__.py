"""The ways to train and certify: one file for each, in one table."""

from itgen.methods.held_out import HeldOut
from itgen.methods.method import Method, SteppedMethod
from itgen.methods.pacbayes import PacBayes
from itgen.methods.sgld import Langevin

__all__ = ["METHODS", "STEPPED", "Langevin", "Method", "PacBayes", "SteppedMethod"]

# Those that take steps can be resumed, swept and studied.
STEPPED: dict[str, type[SteppedMethod]] = {method.name: method for method in (Langevin, PacBayes)}
METHODS: dict[str, type[Method]] = {**STEPPED, HeldOut.name: HeldOut}
