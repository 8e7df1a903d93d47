"""SGLD, PAC-Bayes and the held-out baseline, on the same split, loss and δ."""

import contextlib
import os
import sys
from pathlib import Path

from itgen.config.loading import config_text
from itgen.config.schema import Config
from itgen.errors import InputError
from itgen.runs import folder, resuming
from itgen.runs.fit import is_first_rank, open_run
from itgen.runs.folder import RunFolder
from itgen.runs.held_out import fit_held_out
from itgen.runs.pacbayes import fit_pacbayes
from itgen.runs.prepare import prepare
from itgen.runs.sgld import fit_sgld

_SECTIONS = ("data", "features", "model", "sgld", "pacbayes", "trainer")
_PARTS = ("sgld", "pacbayes", "held-out")


def run_comparison(
    config: Config, out: str | os.PathLike[str], *, resume: bool = False
) -> tuple[RunFolder, ...]:
    """Run all three into `out/sgld`, `out/pacbayes` and `out/held-out`, and return those."""
    path, first = Path(out), is_first_rank(config.trainer)
    with folder.claim(path, resume=resume) if first else contextlib.nullcontext():
        names = folder.contents(path)
        if names and (folder.CONFIG not in names or (len(names) > 1 and "sgld" not in names)):
            raise InputError(f"{path} holds no comparison to resume; choose another --out")
        prepared = prepare(config)
        config = prepared.resolved(config)
        if first and config.trainer.progress:
            print(prepared.split.summary, file=sys.stderr)
        if (path / "sgld" / folder.CHECKPOINT).exists():
            stored = RunFolder(path / "sgld").config()
            resuming.check_unchanged(config, stored, ("data", "features", "model"))
        text = config_text(config, _SECTIONS).encode()
        if first and not names:
            folder.write_bytes(path / folder.CONFIG, text)
        try:
            for method, fit in (("sgld", fit_sgld), ("pacbayes", fit_pacbayes)):
                with open_run(method, config, path / method, resume=True, prepared=prepared) as run:
                    fit(run)
        except InputError:
            if first and not names and folder.contents(path) == [folder.CONFIG]:
                (path / folder.CONFIG).unlink()
            raise
        if first:
            folder.write_bytes(path / folder.CONFIG, text)
            with folder.claim(path / "held-out", resume=True):
                fit_held_out(config, prepared, path / "held-out")
    return tuple(RunFolder(path / part) for part in _PARTS)
