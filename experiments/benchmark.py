"""What the guarantee costs, as ratios within one run.

    python experiments/benchmark.py [--device cuda] [--only NAME ...] [--write FILE]

Contenders take turns in one process, on one thread, and each figure is a ratio of medians. Peak
memory is that of the live tensors; the full batch is measured as the size of a process of its own.
A NAME is one measurement, as in `clipping/mlp-128`, or a family, as in `clipping`. `--write`
replaces the rows of what was measured, and keeps the file's other rows. `release/compare` needs
the path of IBM's Telco churn table in $TELCO.
"""

import argparse
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import benchmark_certify
import benchmark_language
import benchmark_release
import benchmark_step
import torch
import torch.nn.functional as F
from benchmark_timing import Measurement, Row, medians

import itgen

HEADING = """# Speed: measurements

Written by `python experiments/benchmark.py --write docs/results/speed.md`. The first column is the
name that `--only` takes, and the rows of one name come from one run. [Speed](../speed.md) explains
the method.
"""
COLUMNS = "| name | | measured | target | |\n|---|---|---:|---:|---|"


def quadrature(device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    means = torch.rand(64, 100, device=device).mul(2).sub(1).requires_grad_()
    weight = torch.randn(1, 100, device=device, requires_grad=True)
    bias = torch.randn(1, device=device, requires_grad=True)

    @torch.no_grad()
    def sampled() -> torch.Tensor:
        signs = 2 * torch.bernoulli(((1 + means) / 2).expand(10_000, -1, -1)) - 1
        return torch.erf(F.linear(signs, weight, bias) / 202**0.5).mean(0)

    def exact() -> None:
        for _ in range(50):
            itgen.pacbayes.expected_sign(means, weight, bias).sum().backward()

    t = medians({"sampled": sampled, "exact": exact}, device, 5, 1)
    label = "width 100, batch 64: 10,000 samples, forward / expected_sign, forward and backward"
    yield label, 50 * t["sampled"] / t["exact"], "≥", 300


def start_up(device: str) -> Iterator[Row]:
    for words in (["--help"], ["train", "--no.such.key=1"]):
        times = []
        for _ in range(5):
            start = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "itgen", *words], capture_output=True, check=False
            )
            times.append(time.perf_counter() - start)
        yield f"`itgen {' '.join(words)}`, in seconds", statistics.median(times), "≤", 1


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"one thread of {names[0] if names else platform.processor()}"


MEASUREMENTS: dict[str, Measurement] = {
    **benchmark_step.MEASUREMENTS,
    **benchmark_certify.MEASUREMENTS,
    **benchmark_language.MEASUREMENTS,
    **benchmark_release.MEASUREMENTS,
    "quadrature": quadrature,
    "start_up": start_up,
}


def table_line(name: str, row: Row) -> str:
    label, value, sign, target = row
    met = target is None or (value <= target if sign == "≤" else value >= target)
    wanted = "" if target is None else f"{sign} {target:g}"
    return f"| `{name}` | {label} | {value:,.2f} | {wanted} | {'' if met else 'missed'} |"


def publish(file: Path, name: str, machine: str, lines: list[str]) -> None:
    """Put one measurement's lines under the heading of its machine, in place of earlier ones."""
    found: dict[str, tuple[str, list[str]]] = {}
    heading = ""
    for line in file.read_text(encoding="utf-8").splitlines() if file.exists() else []:
        if line.startswith("## "):
            heading = line.removeprefix("## ")
        elif line.startswith("| `"):
            found.setdefault(line.split("`")[1], (heading, []))[1].append(line)
    found[name] = (machine, lines)
    tables: dict[str, list[str]] = {}
    for heading, own in (found[known] for known in MEASUREMENTS if known in found):
        tables.setdefault(heading, [f"## {heading}\n", COLUMNS]).extend(own)
    parts = ["\n".join([*table, ""]) for table in tables.values()]
    file.write_text("\n".join([HEADING, *parts]), encoding="utf-8")


def main() -> None:
    families = {name.partition("/")[0] for name in MEASUREMENTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--only", nargs="+", metavar="NAME", choices=sorted(families | set(MEASUREMENTS))
    )
    parser.add_argument("--write", type=Path, help="also put the rows into this Markdown file")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    machine = f"On {hardware(arguments.device)}, with torch {torch.__version__}"
    for name, measure in MEASUREMENTS.items():
        if arguments.only and not {name, name.partition("/")[0]} & set(arguments.only):
            continue
        lines = [table_line(name, row) for row in measure(arguments.device)]
        print(*lines, sep="\n", flush=True)
        if arguments.write and lines:
            publish(arguments.write, name, machine, lines)


if __name__ == "__main__":
    main()
