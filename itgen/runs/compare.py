"""SGLD, PAC-Bayes and the held-out baseline, on the same split, loss and δ."""

import contextlib
import os
from pathlib import Path

from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.methods import METHODS, PARTS, STEPPED
from itgen.runs import folder, resuming
from itgen.runs.fit import fit
from itgen.runs.folder import RunFolder
from itgen.runs.in_folder import run_method, write_fit
from itgen.runs.launch import is_first_rank
from itgen.runs.prepare import prepare, print_summary, with_sizes
from itgen.runs.signals import ending_with_first_rank

_SECTIONS = tuple(section for method in METHODS.values() for section in method.sections)


def run_comparison(
    config: Config, out: str | os.PathLike[str], *, resume: bool = False
) -> tuple[RunFolder, ...]:
    """Run all three into `out/sgld`, `out/pacbayes` and `out/held-out`, and return those.

    A method that does not apply to the task, as PAC-Bayes to a regression, is left out.
    """
    path, first = Path(out), is_first_rank(config.trainer)
    claim = folder.claim(path, resume=resume) if first else contextlib.nullcontext()
    with ending_with_first_rank(), claim:
        names = folder.contents(path)
        if names and (folder.CONFIG not in names or (len(names) > 1 and PARTS[0] not in names)):
            raise InputError(f"{path} holds no comparison to resume; choose another --out")
        if names:
            config = resuming.with_rules_of(config, RunFolder(path).config())
        prepared = prepare(config)
        config = with_sizes(config, prepared)
        methods = [x for x in METHODS.values() if not x.refusal(prepared.facts)]
        if first and config.trainer.progress:
            print_summary(prepared.split.summary)
        if (path / PARTS[0] / folder.CHECKPOINT).exists():
            stored = folder.resumed_config(path / PARTS[0])
            resuming.check_unchanged(config, stored, ("data", "task", "features", "model"))
        if first and not names:
            folder.write_config(path, config, _SECTIONS)
        try:
            for stepped in (x for x in STEPPED.values() if x in methods):
                run_method(stepped, config, path / stepped.folder, resume=True, prepared=prepared)
        except InputError:
            if first and not names and folder.contents(path) == [folder.CONFIG]:
                (path / folder.CONFIG).unlink()
            raise
        if first:
            folder.write_config(path, config, _SECTIONS)
            for method in (x for x in methods if x.name not in STEPPED):
                with folder.claim(part := path / method.folder, resume=True):
                    fitted = fit(method, config, prepared)
                    folder.write_config(part, fitted.config, method.sections)
                    write_fit(part, fitted, prepared.split)
    return tuple(RunFolder(path / method.folder) for method in methods)
