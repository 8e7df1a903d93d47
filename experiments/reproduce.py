"""Rerun every config in configs/ and write the tables and the picture.

    python experiments/reproduce.py [--mnist DIR] [--fashion-mnist DIR] [--adult DIR] [--jobs 2]

A set without a folder is downloaded. Finished runs are kept in --keep and are not repeated unless
their config changes. `--method sgld` or `--method pacbayes` reruns that method's tables alone.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from reproduce_tables import write_picture, write_tables

from itgen.runs import RunFolder, load_config

ROOT = Path(__file__).parent.parent


def method_of(config: Path) -> str:
    return "pacbayes" if config.parent.name == "pacbayes" else "sgld"


def run(config: Path, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    """One run in a process of its own, on one thread; its result, with the time that it took."""
    version = hashlib.sha256(repr(load_config(config)).encode()).hexdigest()[:8]
    out = arguments.keep / f"{config.stem}-{version}-{seed}"
    timing = out.with_name(out.name + ".json")
    if not timing.exists():
        shutil.rmtree(out, ignore_errors=True)
        name = load_config(config).data.name or ""
        root = vars(arguments)["mnist" if name.startswith("mnist") else name.replace("-", "_")]
        command = "pacbayes" if method_of(config) == "pacbayes" else "train"
        words = [command, f"--config={config}", f"--seed={seed}", f"--out={out}"]
        words += ["--trainer.progress=false", *([f"--data.root={root}"] if root else [])]
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "itgen", *words],
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{config} failed with seed {seed}")
        seconds = {"cpu": usage.ru_utime + usage.ru_stime, "wall": time.perf_counter() - start}
        timing.write_text(json.dumps(seconds))
    result = RunFolder(out).result() | {"seconds": json.loads(timing.read_text())}
    print(config.stem, seed, result["bounds"]["certificate"]["risk"], result["seconds"], flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("mnist", "fashion-mnist", "adult"):
        parser.add_argument(f"--{name}", metavar="DIR", help="the folder with the set's files")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, default=ROOT / "runs" / "reproduce")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run these, and write nothing")
    parser.add_argument("--method", choices=["sgld", "pacbayes"], help="keep the other's tables")
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    configs = sorted((ROOT / "configs").rglob("*.yaml"))
    configs = [c for c in configs if not arguments.only or c.stem in arguments.only]
    configs = [c for c in configs if arguments.method in (None, method_of(c))]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        futures = {
            c.stem: [pool.submit(run, c, s, arguments) for s in arguments.seeds] for c in configs
        }
    results = {name: [future.result() for future in runs] for name, runs in futures.items()}
    if not arguments.only:
        write_tables(results, ROOT / "docs" / "results" / "certificates.md")
    if not arguments.only and arguments.method != "pacbayes":
        write_picture(results, ROOT / "docs" / "results" / "certificates.png")


if __name__ == "__main__":
    main()
