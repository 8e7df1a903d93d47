"""From a grid of text to columns of values."""
