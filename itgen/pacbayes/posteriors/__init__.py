"""The families of posteriors that a learner can train."""
