"""A run's row in the HParams table, and the table's columns."""

from collections.abc import Iterable, Mapping
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from torch.utils.tensorboard.summary import hparams

from itgen.lightning.dashboard.placement import Placement
from itgen.sgld.bounds.records import RECORDS, title_of
from itgen.theory import Report

# A schedule is too long for a cell, so a number stands for it.
FIRST_NOISE = "sgld.noise_std at step 1"
# TensorBoard shows the first five.
_METRICS = {
    "final/certificate/risk": "certified risk",
    "final/error/test": "test error",
    "final/error/train": "training error",
    "final/tightest_gap/a_priori": "tightest proved gap bound",
    "final/tightest_gap/estimate": "tightest estimated gap bound",
    "final/measured_gap": "measured gap",
    "final/information/certificate": "the certificate's nats",
    "final/leave_one_out/risk": "leave-one-out risk, no bound",
    **{
        f"final/gap_bound/{name}": f"gap bound: {title_of(name)}"
        for name in (*(record.name for record in RECORDS), "kl")
    },
}


def plain(settings: Mapping[str, Any], keep: Iterable[str] = ()) -> dict[str, Any]:
    """Numbers and texts. A setting that is unset or empty is left out, unless it is to be kept."""
    values = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
    return {k: v for k, v in values.items() if k in keep or (settings[k] is not None and v != "[]")}


def numbers_in(settings: Mapping[str, Any]) -> dict[str, float]:
    """Those inside settings such as schedules, under keys such as `sgld.lr.start`."""
    numbers: dict[str, float] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            inner = {f"{key}.{name}": x for name, x in value.items()}
            numbers |= {k: x for k, x in inner.items() if isinstance(x, int | float)}
            numbers |= numbers_in(inner)
    return numbers


def final_figures(report: Report, figures: Mapping[str, float]) -> dict[str, float]:
    final = {f"final/{tag}": x for tag, x in figures.items()}
    for name, bound in report.bounds.items():
        if bound.gap is not None:
            final[f"final/gap_bound/{name}"] = bound.gap
            tightest = f"final/tightest_gap/{bound.kind}"
            final[tightest] = min(bound.gap, final.get(tightest, bound.gap))
    return final


def columns(settings: Mapping[str, Any], metrics: Iterable[str], placement: Placement) -> Summary:
    """TensorBoard takes the columns of all runs from any one of them, so each lists them all."""
    numeric = {**placement.columns, **{k: not isinstance(v, str) for k, v in settings.items()}}
    # No empty column should push out a filled one, but the parts of a comparison fill them all.
    own = [*_METRICS, *metrics] if placement.role == "part" else list(metrics)
    tags = dict.fromkeys([*(tag for tag in _METRICS if tag in own), *own, *_METRICS])
    experiment = api_pb2.Experiment(
        hparam_infos=[
            # Those that are said to differ come first.
            api_pb2.HParamInfo(
                name=key,
                type=api_pb2.DATA_TYPE_FLOAT64 if is_number else api_pb2.DATA_TYPE_STRING,
                differs=key in placement.leading,
            )
            for key, is_number in numeric.items()
        ],
        metric_infos=[
            api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag), display_name=_METRICS.get(tag, ""))
            for tag in tags
        ],
    )
    content = plugin_data_pb2.HParamsPluginData(experiment=experiment)
    value = Summary.Value(
        tag=metadata.EXPERIMENT_TAG, metadata=metadata.create_summary_metadata(content)
    )
    return Summary(value=[value])


def row(
    report: Report, settings: Mapping[str, Any], final: Mapping[str, float], placement: Placement
) -> list[Summary]:
    values = plain(settings, placement.leading)
    if placement.role == "candidate":
        # Five settings stand before any metric. Capitals sort these right after the leading ones.
        summary = {"Examples": report.n, "Steps": report.steps}
        values |= plain({"Certificate": final.get("final/certificate/risk"), **summary})
    _, start, end = hparams(values, {})
    return [columns(values, final, placement), start, end]


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Under the names that Lightning logs them by."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        nested = isinstance(value, Mapping)
        flat |= _flattened(value, f"{prefix}{key}/") if nested else {f"{prefix}{key}": value}
    return flat


def columns_before_lightning(trainer: Any, logger: Any, metrics: Iterable[str]) -> Summary | None:
    """The columns that Lightning is about to write, if any, with ours among them.

    TensorBoard keeps a run's first list of columns, and Lightning's has only `hp_metric`.
    """
    owners = [x for x in (trainer.lightning_module, trainer.datamodule) if x is not None]
    saved = [x.hparams_initial for x in owners if vars(x).get("_log_hyperparams")]
    settings = {k: v for own in saved for k, v in _flattened(own).items() if k != "_class_path"}
    if not (settings and vars(logger).get("_default_hp_metric")):
        return None
    return columns(plain(settings, settings), [*metrics, "hp_metric"], Placement())
