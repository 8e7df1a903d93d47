"""What every method shares: ranks, streams, samplers, examples, losses, and calling a model."""
