"""SGLD, PAC-Bayes and the held-out baseline, on the same split, features, network and δ."""

import contextlib
import os
import sys
from pathlib import Path

from itgen.config.compare import PARTS
from itgen.config.loading import flatten, load_config
from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.lightning.dashboard import Placement
from itgen.lightning.metrics import report_figures
from itgen.methods import METHODS, SteppedMethod
from itgen.methods.parts import FOOTING, TABLE, on_equal_footing, shared_fraction
from itgen.methods.problem import Prepared
from itgen.runs import folder, resuming
from itgen.runs.compared import FIRST_PARTS, Comparison
from itgen.runs.fit import fit
from itgen.runs.folder import RunFolder
from itgen.runs.in_folder import run_method, write_fit
from itgen.runs.launch import fresh_dashboard, is_first_rank, placed, shown_settings
from itgen.runs.prepare import prepare, print_summary, with_sizes
from itgen.runs.result import RunResult
from itgen.runs.signals import ending_with_first_rank

_SECTIONS = (*(section for method in METHODS.values() for section in method.sections), "compare")
_SHARED = ("data", "task", "features", "model", "compare")


def run_comparison(
    config: Config, out: str | os.PathLike[str], *, resume: bool = False
) -> tuple[RunFolder, ...]:
    """Certify one network in five ways, each in a folder of `out` and at a fifth of δ.

    `sgld` and `pacbayes-random` start from scratch, `sgld-learned` and `pacbayes` from what they
    learned on the same share of the rows, and `held-out` is trained without noise and bounded from
    the test rows. `compare.parts` selects among them. One that does not apply, as PAC-Bayes to a
    regression, is left out, and the others share its δ.

    Args:
        config: the settings, from `load_config`.
        out: the folder to write to. It must be new or empty, unless `resume` is set.
        resume: continue the comparison in `out`.

    Returns:
        The folders `sgld`, `pacbayes` and `held-out`, as far as they were run. `RunFolder` opens
        the others.

    Examples:
        >>> short = {"data.name": "breast-cancer", "sgld.steps": 2, "model.epochs": 1}
        >>> config = itgen.runs.load_config(short, {"compare.parts": ["sgld", "held-out"]})
        >>> [run.path.name for run in itgen.runs.run_comparison(config, "comparison")]
        ['sgld', 'held-out']
    """
    path, first = Path(out), is_first_rank(config.trainer)
    claim = folder.claim(path, resume=resume) if first else contextlib.nullcontext()
    with ending_with_first_rank(), claim:
        names = folder.contents(path)
        if names and (folder.CONFIG not in names or (names[1:] and not set(PARTS) & set(names))):
            raise InputError(f"{path} holds no comparison to resume; choose another --out")
        stored = RunFolder(path).config() if names else None
        config = resuming.with_rules_of(config, stored) if stored else config
        prepared = prepare(config)
        config = with_sizes(config, prepared)
        if first and config.trainer.progress:
            print_summary(prepared.split.summary)
        if stored is not None and _has_begun(path):
            comparison = _resumed(config, stored, prepared)
        else:
            footing = on_equal_footing(config, outputs=prepared.task.outputs)
            comparison = Comparison(_with_parts(footing, prepared))
            if first:
                folder.write_config(path, comparison.config, _SECTIONS)
        try:
            for name in comparison.parts:
                _run_part(name, comparison, path / name, prepared, first=first)
        except InputError:
            if first and not names and folder.contents(path) == [folder.CONFIG]:
                (path / folder.CONFIG).unlink()
            raise
        if first:
            folder.write_config(path, comparison.config, _SECTIONS)
    return tuple(RunFolder(path / name) for name in FIRST_PARTS if name in comparison.parts)


def _has_begun(path: Path) -> bool:
    files = (folder.CHECKPOINT, folder.RESULT)
    return any((path / name / file).exists() for name in PARTS for file in files)


def _with_parts(config: Config, prepared: Prepared) -> Config:
    """The parts are fixed before any result, since their number sets the share of δ."""
    wanted = [name for name in PARTS if name in (config.compare.parts or PARTS)]
    reasons = {name: TABLE[name].left_out(config, prepared.facts) for name in wanted}
    if not (parts := [name for name in wanted if not reasons[name]]):
        raise InputError(f"nothing in compare.parts can run. {reasons[wanted[0]]}")
    return load_config(config, {"compare.parts": parts})


def _resumed(config: Config, stored: Config, prepared: Prepared) -> Comparison:
    """The stored plan. Whatever it decided stays, unless `config` says otherwise."""
    given, old, defaults = flatten(config), flatten(stored), flatten(Config())
    left = [key for key in FOOTING if given[key] == defaults[key] and key not in config.named]
    config = load_config(config, {key: old[key] for key in left})
    if config.compare.parts is None:
        config = load_config(config, {"compare.parts": stored.compare.parts})
    else:
        config = _with_parts(config, prepared)
    resuming.check_unchanged(config, stored, _SHARED)
    if stored.compare.parts is not None:
        shared_fraction(config)
    return Comparison(config)


def _run_part(
    name: str, comparison: Comparison, path: Path, prepared: Prepared, *, first: bool
) -> None:
    method, config, labels = TABLE[name].method, comparison.config_of(name), comparison.parts
    if first and config.trainer.progress:
        place = list(labels).index(name) + 1
        print(f"Part {place} of {len(labels)}: {labels[name]}", file=sys.stderr)
    placement = Placement(
        title=labels[name],
        role="part",
        lines=path.parent / folder.EVENTS,
        titles=tuple(labels.values()),
    )
    if issubclass(method, SteppedMethod):
        run_method(method, config, path, resume=True, prepared=prepared, placement=placement)
    elif first:
        if not _is_finished(RunFolder(path), prepared):
            with folder.claim(path, resume=True):
                fitted = fit(method, config, prepared)
                folder.write_config(path, fitted.config, method.sections_for(config))
                write_fit(path, fitted, prepared.split)
        _show_without_curves(RunFolder(path), placement)


def _show_without_curves(run: RunFolder, placement: Placement) -> None:
    """In TensorBoard: its level lines, its text and its row of HParams."""
    result = RunResult.read(run)
    figures = report_figures(result.report)
    if result.test_error is not None:
        figures["error/test"] = result.test_error
    with fresh_dashboard(run.path, placed(result.trained_by, placement)) as dashboard:
        dashboard.level(figures)
        dashboard.conclude(result.report, shown_settings(run.config(), result.trained_by), figures)


def _is_finished(run: RunFolder, prepared: Prepared) -> bool:
    """A finished baseline is kept: another one would be a second look at the test rows."""
    try:
        result = RunResult.read(run)
        folder.read_model(run)
        run.config()
    except (InputError, FileNotFoundError):
        return False
    if result.data.sha256 != prepared.split.fingerprint:
        raise InputError(
            f"cannot resume: the run in {run.path} was made on other data. Give it the original "
            "data, or start a new run in another --out"
        )
    return True
