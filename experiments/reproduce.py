"""Rerun the configs in configs/ and write the tables and the picture.

    python experiments/reproduce.py [--root mnist=DIR cifar10=DIR] [--sst2 DIR] [--only NAME ...]

A built-in set without a folder is downloaded. Finished runs are kept in --keep, and are not
repeated unless their config changes. A config that is left out keeps its row in the tables.
"""

import argparse
import hashlib
import json
import shutil
import time
from pathlib import Path
from typing import Any

import joblib
import torch
import yaml
from reproduce_tables import LISTED, RECORDS, write_picture, write_tables

from itgen.config.schema import Config
from itgen.methods import HeldOut, Langevin, PacBayes, SteppedMethod
from itgen.methods.problem import Prepared
from itgen.runs import RunFolder, folder, load_config
from itgen.runs.fit import fit
from itgen.runs.in_folder import run_method
from itgen.runs.prepare import prepare

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "docs" / "results"


def settings(path: Path, seed: int, arguments: argparse.Namespace) -> Config:
    config = load_config(path, {"seed": seed, "trainer.progress": False})
    data, roots = config.data, dict(pair.split("=", 1) for pair in arguments.root)
    if data.name is not None:
        name = "mnist" if data.name.startswith("mnist") else data.name
        return load_config(config, {"data.root": roots.get(name)})
    files = {"data.path": data.path, "data.test_path": data.test_path}
    return load_config(config, {k: arguments.sst2 / Path(x).name for k, x in files.items() if x})


def uncharged(method: type[SteppedMethod], run: RunFolder, prepared: Prepared) -> float:
    """The certificate of a finished run, if its search had cost nothing."""
    training: Any = method.resuming(run.config(), prepared.problem)
    training.module.load_state_dict(folder.read_checkpoint(run.path)["state"])
    if method is Langevin:
        training.accountant.optimizer.release.candidates = 1
        return training.accountant.bounds()["certificate"].risk
    training.learner.candidates = 1
    return training.learner.bounds()["certificate"].risk


def held_out(config: Config, prepared: Prepared) -> float:
    """Of the same network and features, trained without noise on all the training rows."""
    plain = load_config(config, {"candidates": 1, "model.epochs": None})
    return fit(HeldOut, plain, prepared).result.certificate.risk


def measure(path: Path, seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    """One run on one thread: its result, the CPU time that it took, and the figures beside it."""
    version = hashlib.sha256(repr(yaml.safe_load(path.read_text())).encode()).hexdigest()[:8]
    out = arguments.keep / f"{path.stem}-{version}-{seed}"
    if not (record := out.with_name(out.name + ".json")).exists():
        torch.set_num_threads(1)
        shutil.rmtree(out, ignore_errors=True)
        method = PacBayes if path.parent.name == "pacbayes" else Langevin
        start, config = time.process_time(), settings(path, seed, arguments)
        run = run_method(method, config, out, resume=False, prepared=(prepared := prepare(config)))
        result = run.result() | {"seconds": time.process_time() - start}
        result["uncharged"] = result["bounds"]["certificate"]["risk"]
        if config.candidates > 1 and path.stem in RECORDS:
            result["uncharged"] = uncharged(method, run, prepared)
        if seed == arguments.seeds[0] and path.stem in RECORDS:
            result["held_out"] = held_out(config, prepared)
        record.write_text(json.dumps(result))
    result = json.loads(record.read_text())
    print(path.stem, seed, result["bounds"]["certificate"]["risk"], result["seconds"], flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", nargs="+", default=[], metavar="SET=DIR", help="a set's files")
    parser.add_argument("--sst2", type=Path, metavar="DIR", help="without it, sst2 is left out")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, default=ROOT / "runs" / "reproduce")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the configs to run")
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    paths = [
        path
        for path in sorted((ROOT / "configs").rglob("*.yaml"))
        if path.stem in (arguments.only or LISTED) and (arguments.sst2 or path.stem != "sst2")
    ]
    jobs = [(path, seed) for path in paths for seed in arguments.seeds]
    runs = joblib.Parallel(arguments.jobs)(joblib.delayed(measure)(*x, arguments) for x in jobs)
    results: dict[str, list[dict[str, Any]]] = {}
    for (path, _), run in zip(jobs, runs, strict=True):
        results.setdefault(path.stem, []).append(run)
    write_tables(results, RESULTS / "certificates.md")
    write_picture(RESULTS / "certificates.md", RESULTS / "certificates.png")


if __name__ == "__main__":
    main()
