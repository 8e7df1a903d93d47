"""One file for each format, and the built-in sets."""
