"""One real TensorBoard on loopback, which is shown one folder after another."""

import html
import json
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import pytest

COLOURS = 7  # TensorBoard gives them to the runs in turn, in the order of /data/runs.


class Board:
    """What the browser asks of the server. Runs are named from the folder that is shown."""

    def __init__(self, address, logdir):
        self._address, self._logdir, self._shown = address, logdir, None
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def show(self, folder):
        if self._shown != folder.name:
            for link in self._logdir.iterdir():
                link.unlink()
            (self._logdir / folder.name).symlink_to(folder)
            self._shown = folder.name
        files = folder.rglob("events.out.tfevents.*")
        runs = {str(file.parent.relative_to(folder.parent)) for file in files}
        self.wait_for(lambda: set(self.get("runs")) == runs)
        return self

    def wait_for(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "TensorBoard did not catch up"
            time.sleep(0.1)

    def get(self, route, **query):
        url = f"{self._address}data/{route}?{urllib.parse.urlencode(query)}"
        with self._open(url, timeout=120) as response:
            return json.load(response)

    def runs(self):
        return [run.partition("/")[2] for run in self.get("runs")]

    def colour(self, run):
        return self.runs().index(run) % COLOURS

    def scalars(self, run, tag):
        points = self.get("plugin/scalars/scalars", run=f"{self._shown}/{run}", tag=tag)
        return [(step, value) for _, step, value in points]

    def categories(self):
        """Those that have charts, by title; in each, the charts by title."""
        layout = self.get("plugin/custom_scalars/layout")["category"]
        return {x["title"]: {c["title"]: c for c in x["chart"]} for x in layout if x["chart"]}

    def lines(self, chart):
        """A chart's points, by run. No run may have two lines, which would share a colour."""
        pattern, lines = "|".join(chart["multiline"]["tag"]), {}
        for run in self.runs():
            found = self.get(
                "plugin/custom_scalars/scalars", run=f"{self._shown}/{run}", tag=pattern
            )
            if found["tag_to_events"]:
                (points,) = found["tag_to_events"].values()
                lines[run] = [(step, value) for _, step, value in points]
        assert len({self.colour(run) for run in lines}) == len(lines) > 0
        return lines

    def text(self, run, tag="bounds/text_summary"):
        """The latest card: as HTML, and as it reads."""
        card = self.get("plugin/text/text", run=f"{self._shown}/{run}", tag=tag)[-1]["text"]
        return card, html.unescape(re.sub("<.*?>", "", card)).strip()

    def hparams(self):
        """The settings and the metrics in the table's order, and each run's cells."""
        experiment = self.get("plugin/hparams/experiment", request="{}")
        settings = [info["name"] for info in experiment["hparamInfos"]]
        request = {
            "allowedStatuses": ["STATUS_SUCCESS", "STATUS_UNKNOWN"],
            "sliceSize": 99,
            "colParams": [{"hparam": name, "includeInResult": True} for name in settings],
        }
        groups = self.get("plugin/hparams/session_groups", request=json.dumps(request))
        rows = {
            group["name"].partition("/")[2]: group["hparams"]
            | {x["name"]["tag"]: x["value"] for x in group["metricValues"]}
            for group in groups["sessionGroups"]
        }
        return settings, [info["name"]["tag"] for info in experiment["metricInfos"]], rows


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    logdir, log = tmp_path_factory.mktemp("served"), tmp_path_factory.mktemp("server") / "log"
    options = [f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    with (
        log.open("w") as output,
        subprocess.Popen(
            [sys.executable, "-m", "tensorboard.main", *options], stderr=output
        ) as server,
    ):
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:\d+/", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield Board(found[0], logdir)
        finally:
            server.terminate()
