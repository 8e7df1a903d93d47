"""The report in TensorBoard: its text and its final figures, as one event file."""

import struct
import time
from collections.abc import Iterable, Sequence

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb

from itgen.lightning.dashboard.cards import as_markdown_text, text_table
from itgen.lightning.dashboard.events import records
from itgen.report.parts import Section, plots_of
from itgen.report.text import visible

FOLDER = "report-tensorboard"


def markdown_paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(as_markdown_text(visible(text)) for text in texts)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return text_table([[visible(cell) for cell in row] for row in (header, *rows)])


def event_file(sections: Sequence[Section]) -> dict[str, bytes]:
    """The file by its name, which is new each time: TensorBoard never reads a file twice."""
    cards = _joined(card for section in sections for card in section.cards.items())
    summaries = [text_pb(f"report/{tag}", card) for tag, card in cards.items()]
    # A capital sorts first, and TensorBoard opens only its first two groups.
    summaries += [text_pb("Verdict", cards["verdict"])] if "verdict" in cards else []
    for plot in plots_of(sections):
        width, height = struct.unpack(">II", plot.png[16:24])
        image = Summary.Image(width=width, height=height, encoded_image_string=plot.png)
        summaries.append(Summary(value=[Summary.Value(tag=f"figures/{plot.name}", image=image)]))
    content = records([(0, summary) for summary in summaries], started=(now := time.time()))
    return {f"{FOLDER}/events.out.tfevents.{now:.6f}.itgen": content}


def _joined(cards: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Of two cards with one tag, TensorBoard would keep only the last."""
    joined: dict[str, str] = {}
    for tag, card in cards:
        joined[tag] = f"{joined[tag]}\n\n{card}" if tag in joined else card
    return joined
