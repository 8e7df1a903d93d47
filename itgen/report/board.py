"""The report in TensorBoard: its text and its final figures, as one event file."""

import io
import struct
import time
from collections.abc import Iterable, Sequence

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from itgen.lightning.dashboard import as_markdown_text
from itgen.report.parts import Section, plots_of
from itgen.report.text import visible

FOLDER = "report-tensorboard"


def markdown_paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(as_markdown_text(visible(text)) for text in texts)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(as_markdown_text(visible(cell)) for cell in cells)} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def event_file(sections: Sequence[Section]) -> dict[str, bytes]:
    """The file by its name, which is new each time: TensorBoard never reads a file twice."""
    summaries = [
        text_pb(f"report/{tag}", card)
        for section in sections
        for tag, card in section.cards.items()
    ]
    for plot in plots_of(sections):
        width, height = struct.unpack(">II", plot.png[16:24])
        image = Summary.Image(width=width, height=height, encoded_image_string=plot.png)
        summaries.append(Summary(value=[Summary.Value(tag=f"figures/{plot.name}", image=image)]))
    now = time.time()
    writer = RecordWriter(buffer := io.BytesIO())
    writer.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for summary in summaries:
        writer.write(Event(wall_time=now, step=0, summary=summary).SerializeToString())
    return {f"{FOLDER}/events.out.tfevents.{now:.6f}.itgen": buffer.getvalue()}
