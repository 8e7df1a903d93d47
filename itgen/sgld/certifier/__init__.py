"""A certificate for any training step and any optimizer: each batch comes from one fold."""
