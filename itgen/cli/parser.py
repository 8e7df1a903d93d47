"""The commands and their options."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

import itgen
from itgen.config.loading import KEYS, flatten, parse_value, unknown_key
from itgen.config.schema import Config
from itgen.config.yaml_text import dump_yaml
from itgen.errors import InputError

_OPTIONS = ("config", "out", "resume", "dask", "help")
_DATA = ("", "data", "task", "features")
_BOTH = (*_DATA, "model", "sgld", "pacbayes", "trainer")
# For each command that takes a config: what it does, and the sections that its help lists.
CONFIGURED = {
    "train": (
        "one SGLD run, with its bounds and certificate",
        (*_DATA, "model", "sgld", "trainer"),
    ),
    "pacbayes": (
        "one PAC-Bayes run, with its certificate",
        (*_DATA, "model", "pacbayes", "trainer"),
    ),
    "compare": (
        "both, from scratch and from a learned start, and a held-out baseline; then the report",
        (*_BOTH, "compare"),
    ),
    "gap": ("many runs on resampled data: the measured gap beside its bounds", (*_BOTH, "gap")),
    "plan": (
        "a priori bounds without training; the noise for a wanted bound",
        (*_DATA, "model", "sgld", "plan"),
    ),
    "sweep": ("a grid of configs, picked by certificate at a cost in delta", (*_BOTH, "sweep")),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _describe_keys(sections: Sequence[str]) -> str:
    defaults = flatten(Config())
    lines = ["config keys, given as --key=value or in the YAML file:"]
    for key, field in KEYS.items():
        if key.rpartition(".")[0] in sections:
            default = dump_yaml(defaults[key]).splitlines()[0]
            lines.append(f"  --{key}={default}\n        {field.metadata['help']}")
    return "\n".join(lines).replace("%", "%%")


def _build() -> argparse.ArgumentParser:
    parser = _Parser(prog="itgen", description=itgen.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"itgen {itgen.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=False, **options
        )

    for name, (summary, sections) in CONFIGURED.items():
        command = add(
            name,
            summary,
            epilog=_describe_keys(sections),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_argument(
            "--config", action="append", default=[], metavar="FILE", help="a YAML file of keys"
        )
        if name != "plan":
            command.add_argument(
                "--out", metavar="DIR", help=f"a new folder; by default runs/{name}-N"
            )
            command.add_argument("--resume", action="store_true", help="continue the run in --out")
        if name in ("gap", "sweep"):
            command.add_argument(
                "--dask", metavar="ADDRESS", help="send the runs to the Dask scheduler there"
            )

    report = add("report", "HTML, CSV, JSON and LaTeX from finished runs")
    report.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run or a study")
    report.add_argument("--out", metavar="DIR", help="by default the folder of a single RUN")
    predict = add("predict", "the certified model's predictions, as CSV on standard output")
    predict.add_argument("run", metavar="RUN", help="the folder of a finished run")
    predict.add_argument("file", metavar="FILE", help="new rows, in the form of the training data")
    predict.add_argument("--vote", action="store_true", help="PAC-Bayes: the vote, not a draw")
    predict.add_argument("--seed", type=int, help="PAC-Bayes: of the draws; by default fresh ones")
    predict.add_argument(
        "--features.backbone", dest="backbone", metavar="FOLDER", help="if the encoder has moved"
    )
    for command in (report, predict):
        command.add_argument(
            "--model.factory", dest="factory", metavar="MODULE:FUNCTION", help="if the run had one"
        )
    return parser


def parse_arguments(words: Sequence[str]) -> argparse.Namespace:
    """The options, with the dotted keys under `overrides`; `unused` names other commands' keys."""
    parser = _build()
    options, rest = [], []
    remaining = list(words)
    configured = bool(remaining) and remaining[0] in CONFIGURED
    while remaining:
        word = remaining.pop(0)
        key, has_value, text = word[2:].partition("=")
        if configured and word == "--resume" and remaining and not remaining[0].startswith("-"):
            raise InputError(f"--resume takes no value; write --resume --out {remaining[0]}")
        if not (configured and word.startswith("--")) or key in _OPTIONS:
            options.append(word)
            continue
        if not has_value and remaining and not remaining[0].startswith("--"):
            text = remaining.pop(0)
        elif not has_value:
            if not any(key.startswith(known) for known in KEYS):
                raise unknown_key(key)
            example = "true" if key in KEYS and KEYS[key].type is bool else "VALUE"
            raise InputError(f"--{key} needs a value, as in --{key}={example}")
        rest.append({key: parse_value(key, text)})
    arguments = parser.parse_args(options)
    arguments.overrides = rest
    used = CONFIGURED[arguments.command][1] if configured else ()
    keys = [key for override in rest for key in override if "." in key or key not in KEYS]
    arguments.unused = [key for key in keys if key.partition(".")[0] not in used]
    return arguments
