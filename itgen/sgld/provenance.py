"""A model that was pickled whole under a `Monitor` names its hook by this path."""

from itgen.core.provenance import _ExportLog, was_trained

__all__ = ["_ExportLog", "was_trained"]
