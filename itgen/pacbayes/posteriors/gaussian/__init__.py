"""Gaussian weights in any torch network (Dziugaite and Roy, 2017)."""
