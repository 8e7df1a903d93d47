"""What a run shows in TensorBoard. Other loggers get the same scalars."""

from itgen.lightning.dashboard.cards import as_markdown_text, text_card
from itgen.lightning.dashboard.placement import Placement
from itgen.lightning.dashboard.writer import Dashboard

__all__ = ["Dashboard", "Placement", "as_markdown_text", "text_card"]
