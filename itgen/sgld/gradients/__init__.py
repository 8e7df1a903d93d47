"""A batch's clipped gradient, by the fastest path that is right for the model."""
