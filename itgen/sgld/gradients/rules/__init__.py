"""How the one-pass path follows each use of a parameter."""
