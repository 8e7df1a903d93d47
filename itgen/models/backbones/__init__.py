"""Frozen pretrained encoders: pinned to a revision, run on one row at a time, and cached."""
