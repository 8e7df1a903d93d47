"""Linear classifiers and networks with sign activations."""
