"""The record of each step, and the checks that withdraw a bound."""
