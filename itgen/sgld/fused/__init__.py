"""Compiled passes of a step, for `itgen[fast]`. Only `choice` may be imported without Numba."""
