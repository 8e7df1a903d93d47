"""Closing or noticing each way by which the rows could get around the release."""
