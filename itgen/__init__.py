"""Information-theoretic generalization bounds and certificates, while you train."""
