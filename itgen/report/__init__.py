"""One page, with its tables and figures, from finished runs."""

from typing import TYPE_CHECKING

from itgen._lazy import lazy_exports

if TYPE_CHECKING:
    from itgen.report.page import write_report

__all__ = ["write_report"]

__getattr__ = lazy_exports(__name__, {".page": ["write_report"]})
