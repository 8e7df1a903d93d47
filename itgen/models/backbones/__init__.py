"""Frozen pretrained encoders: pinned to a revision, and cached row by row."""
