"""Measurements against the first release, which is taken from this repository's history."""

import io
import itertools
import os
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from benchmark_cases import Case, stepper
from benchmark_timing import Measurement, Row, clock

FIRST_RELEASE = "d0ddc7f"
ROOT = Path(__file__).parents[1]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def environments() -> Iterator[dict[str, dict[str, str]]]:
    """For processes that import the first release, or this working tree."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "itgen"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        trees = {"first": folder, "now": str(ROOT)}
        for tree in trees.values():
            subprocess.check_call([sys.executable, "-m", "compileall", "-q", "itgen"], cwd=tree)
        yield {name: os.environ | ONE_THREAD | {"PYTHONPATH": tree} for name, tree in trees.items()}


def take_turns(size: int, device: str) -> None:
    """For each line that comes in, print the times of four plain steps and four clipped ones."""
    torch.set_num_threads(1)
    case = Case("mlp", size, device=device)
    accountant = case.accountant()
    steps = case.plain_sgd(), stepper(accountant)
    for step in steps:
        step()
    accountant.bounds(evaluate=False)  # builds a table that all later steps read
    for _ in sys.stdin:
        marks = [clock(device)]
        for step in steps:
            for _ in range(4):
                step()
            marks.append(clock(device))
        print(marks[1] - marks[0], marks[2] - marks[1], flush=True)


def mlp(size: int, device: str) -> Iterator[Row]:
    command, pipe = [sys.executable, __file__, str(size), device], subprocess.PIPE
    with environments() as known, ExitStack() as stack:
        start = partial(subprocess.Popen, command, stdin=pipe, stdout=pipe, text=True)
        workers = {
            name: stack.enter_context(start(env=environment | {"ITGEN_FAST": "0"}))
            for name, environment in known.items()
        }
        times = {name: torch.zeros(2) for name in workers}
        for _, (name, worker) in itertools.product(range(128), workers.items()):
            print(file=worker.stdin, flush=True)
            times[name] += torch.tensor([float(t) for t in worker.stdout.readline().split()])
    label, (plain, clipped) = f"mlp, batch {size}", times["first"].tolist()
    yield f"{label}: the first release's clipped step / plain SGD", clipped / plain, "≤", None
    ratio = float(times["now"][1]) / clipped
    yield f"{label}: clipped step without `itgen[fast]` / the first release's", ratio, "≤", 1


def compare_once(table: Path, environment: dict[str, str]) -> tuple[float, int]:
    """The whole command's CPU time, and the number of methods that it ran."""
    command = [sys.executable, "-m", "itgen", "compare", f"--data.path={table}"]
    with tempfile.TemporaryDirectory() as folder:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        environment = environment | {"ITGEN_CACHE": str(Path(folder, "cache"))}
        subprocess.run(
            [*command, "--data.target=Churn"],
            cwd=folder,
            env=environment,
            capture_output=True,
            check=True,
        )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        methods = len(list(Path(folder).rglob("result.json")))
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, methods


def compare(device: str) -> Iterator[Row]:
    if "TELCO" not in os.environ:
        print("release/compare is left out: set $TELCO to the table's path", file=sys.stderr)
        return
    table = Path(os.environ["TELCO"]).resolve(strict=True)
    with environments() as known:
        turns = [{name: compare_once(table, known[name]) for name in known} for _ in range(3)]
    each = {}
    for name, label in (("first", "the first release"), ("now", "today")):
        seconds, methods = statistics.median(turn[name] for turn in turns)
        each[name] = seconds / methods
        yield (
            f"`itgen compare` on Telco, {label}: seconds for {methods} methods",
            seconds,
            "≤",
            None,
        )
    ratio = each["now"] / each["first"]
    yield "its time for each method / the first release's", ratio, "≤", 0.5


MEASUREMENTS: dict[str, Measurement] = {
    "release/mlp-128": partial(mlp, 128),
    "release/mlp-512": partial(mlp, 512),
    "release/compare": compare,
}

if __name__ == "__main__":
    take_turns(int(sys.argv[1]), sys.argv[2])
