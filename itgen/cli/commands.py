"""Each command, from its options to a call into the library. Heavy imports wait until here."""

import argparse
import csv
import gc
import importlib
import itertools
import sys
from pathlib import Path

from itgen import runs
from itgen._spreadsheets import as_cell
from itgen.cli import printing
from itgen.cli.parser import CONFIGURED
from itgen.config.compare import PARTS
from itgen.config.loading import load_config
from itgen.config.schema import Config
from itgen.config.studies import METHODS
from itgen.errors import InputError
from itgen.runs import folder


def execute(arguments: argparse.Namespace, *, owns_process: bool) -> None:
    if arguments.command == "predict":
        return _predict(arguments)
    if arguments.command == "report":
        return _report(arguments)
    config = _config(arguments)
    for key in arguments.unused:
        printing.note(f"itgen {arguments.command} does not use --{key}{_instead(key, arguments)}.")
    if arguments.command == "plan":
        from itgen.cli.studies import plan

        return plan(config)
    if owns_process:
        _import_for_good("itgen.methods", "itgen.runs.fit")
    arguments.factory = config.model.factory
    arguments.out = out = Path(arguments.out or _unused_folder(arguments.command))
    if arguments.command in ("gap", "sweep"):
        from itgen.cli import studies

        with studies.cluster_at(arguments.dask):
            return getattr(studies, arguments.command)(config, out, resume=arguments.resume)
    if arguments.command == "compare":
        return _compare(config, out, resume=arguments.resume)
    _train(arguments.command, config, out, resume=arguments.resume)


def _import_for_good(*modules: str) -> None:
    """Keep these from the garbage collector, which would spend seconds on them and free nothing."""
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def _train(command: str, config: Config, out: Path, *, resume: bool) -> None:
    from itgen.methods import STEPPED
    from itgen.runs.in_folder import run_method

    method = next(method for method in STEPPED.values() if method.command == command)
    before = _stored_result(out)
    run = run_method(method, config, out, resume=resume)
    if printing.speaks():
        printing.print_run(run)
    if before not in (None, _stored_result(out)):
        for page in filter(Path.is_file, (out / "report.html", out.parent / "report.html")):
            printing.note(f"{page} is older than this model; itgen report writes it again.")


def _instead(key: str, arguments: argparse.Namespace) -> str:
    if key in ("plan.gap", "plan.information"):
        return f"; a budget is --sgld.noise_std='{{kind: budget, {key.removeprefix('plan.')}: …}}'"
    if key.startswith(("sweep.", "compare.")):
        return f"; itgen {key.partition('.')[0]} does"
    own = next(name for name in METHODS if name in CONFIGURED[arguments.command][1])
    return f"; see --{own}.* in its --help"


def _stored_result(out: Path) -> bytes | None:
    try:
        return (out / folder.RESULT).read_bytes()
    except OSError:
        return None


def _config(arguments: argparse.Namespace) -> Config:
    given = [*arguments.config, *arguments.overrides]
    if not getattr(arguments, "resume", False):
        return load_config(*given)
    if arguments.out is None:
        raise InputError("--resume needs --out, the folder of the run to continue")
    stored = Path(arguments.out) / folder.CONFIG
    if not stored.is_file() and not stored.with_name(folder.CHECKPOINT).exists():
        printing.note(f"{arguments.out} holds no run yet, so one is started.")
        return load_config(*given)
    names = folder.contents(stored.parent)
    if len(names) > 1 and (arguments.command in ("gap", "sweep")) != ("study.json" in names):
        raise InputError(f"{arguments.out} holds another command's run; choose another --out")
    # The devices belong to this launch, not to the run.
    here = {"trainer": {"devices": 1, "num_nodes": 1, "accelerator": "auto"}}
    earlier = folder.resumed_config(stored.parent)
    config = load_config(earlier, here, {"model.factory": None}, *given)
    folder.check_factory(earlier.model.factory, config.model.factory)
    return config


def _unused_folder(command: str) -> Path:
    candidates = (Path("runs") / f"{command}-{number}" for number in itertools.count(1))
    if not printing.speaks():
        # A further rank writes nothing, and the first rank has already taken its folder.
        return next(candidates).with_name(f".{command}-unused")
    return next(path for path in candidates if not path.exists())


def _compare(config: Config, out: Path, *, resume: bool) -> None:
    runs.run_comparison(config, out, resume=resume)
    if printing.speaks():
        from itgen.report import write_report

        page = write_report([out], out, factory=config.model.factory)
        printing.print_comparison(out, page)


def _report(arguments: argparse.Namespace) -> None:
    from itgen.report import write_report

    if arguments.out is None and len(arguments.runs) > 1:
        raise InputError("a report on several runs needs --out, the folder to write it to")
    print(
        write_report(arguments.runs, arguments.out or arguments.runs[0], factory=arguments.factory)
    )


def _predict(arguments: argparse.Namespace) -> None:
    from itgen.data.images.folders import image_files
    from itgen.data.text import printable

    path = Path(arguments.run)
    parts = [path / name for name in PARTS if (path / name).is_dir()]
    if parts and not (path / folder.RESULT).exists():
        raise InputError(f"{path} holds a comparison; name one of {', '.join(map(str, parts))}")
    predictor = runs.Predictor(
        path,
        factory=arguments.factory,
        vote=arguments.vote,
        seed=arguments.seed,
        backbone=arguments.backbone,
        progress=True,
    )
    labels = predictor.predict_file(arguments.file)
    cells = {label: as_cell(label) for label in predictor.classes}
    writer = csv.writer(sys.stdout, lineterminator="\n")
    columns = {"prediction": [cells.get(label, label) for label in labels]}
    if predictor.encoder.image_shape and (files := image_files(Path(arguments.file).expanduser())):
        columns["file"] = [as_cell(printable(name, 4096)) for name in files]
    writer.writerow(columns)
    writer.writerows(zip(*columns.values(), strict=True))
    sys.stdout.flush()
    printing.note_predictions(runs.RunFolder(path), vote=arguments.vote)
