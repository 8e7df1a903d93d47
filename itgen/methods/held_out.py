"""The plain baseline: the same network without noise, certified on rows that it never saw."""

import dataclasses
from typing import Any

from itgen.config.schema import Config
from itgen.core import provenance
from itgen.core.claims import measured
from itgen.core.evaluation import loss_table
from itgen.core.examples import Examples
from itgen.core.groups import Grouping, by_example
from itgen.core.held_out import held_out_bounds
from itgen.core.ranks import Ranks
from itgen.core.torch_streams import seeded_torch
from itgen.data import Rows, Split
from itgen.errors import InputError, warn
from itgen.methods.method import Words
from itgen.methods.network import NetworkMethod, count_parameters, network_for
from itgen.methods.problem import Problem, as_dataset
from itgen.methods.sgld_start import start_warnings
from itgen.models.training import train_plainly
from itgen.theory import Report

_BATCH_SIZE = 1024
_TRAINED_START = (
    "model.factory returns weights that were trained, or already beat chance on these rows. If "
    "they saw any of the test rows, as they did if they were trained on the whole file, THE "
    "HELD-OUT BOUND DOES NOT HOLD. If they saw none, set sgld.independent_start=true."
)


class HeldOut(NetworkMethod):
    name, folder = "held_out", "held-out"
    sections = ("data", "task", "features", "model")
    needs_test_rows = True
    words = Words(
        label="held-out",
        subject="the {model} trained without noise",
        evidence="{inequality} bound from {n:,} held-out {examples}",
        condition="The held-out bound speaks of the source of the test rows. If those came as a "
        "file of their own, it may not be the source of the training rows.",
        on_errors="The held-out bound starts from the test error, so it has no such split.",
    )

    def __init__(self, config: Config, problem: Problem, *, device: str = "cpu") -> None:
        if problem.test is None:
            raise InputError("the held-out bound needs test rows; set data.test_size")
        self.config, self._task, self._shape = config, problem.task, problem.shape
        self._network = network_for(config, self._task, problem.shape).to(device)
        self._train, self._test = (Examples(as_dataset(x)) for x in (problem.train, problem.test))
        self._groupings = [Grouping.of(x.groups, len(x)) for x in (problem.train, problem.test)]
        self._rows, self._steps = problem.train, 0
        self.parameters = count_parameters(self._network)
        self._warnings = tuple(map(warn, self._start_warnings(problem.train, problem.test)))

    def _start_warnings(self, *parts: Rows) -> list[str]:
        """The test rows are mostly drawn from the training rows' file, and are fewer to tell by."""
        if self.config.model.factory is None or self.config.sgld.independent_start:
            return []
        knows = provenance.was_trained(list(self._network.parameters())) or any(
            start_warnings(self._network, self._task, rows) for rows in parts if len(rows) > 1
        )
        return [_TRAINED_START] * knows

    def train(self) -> None:
        config, task = self.config, self._task
        self._steps = train_plainly(
            self._network,
            config.model,
            self._rows,
            task.loss,
            seed=config.seed,
            class_weights=task.class_weights,
        )

    def evaluate(self) -> tuple[Report, dict[str, Any]]:
        config, task, (grouping, test_grouping) = self.config, self._task, self._groupings
        loss, claims = task.evaluated_loss, task.claims
        with seeded_torch(config.seed, "held-out evaluation"):
            train, test = (
                loss_table(self._network, rows, loss, claims, _BATCH_SIZE, Ranks())
                for rows in (self._train, self._test)
            )
        certificate, stated = held_out_bounds(
            test,
            loss,
            claims,
            test_grouping,
            counts_errors=task.counts_errors,
            delta=config.delta,
            candidates=config.candidates,
        )
        train = by_example(train, grouping)
        for claim, losses in zip(claims, train[:, 1:].T, strict=True):
            stated[claim.name] = dataclasses.replace(
                stated[claim.name], train=measured(claim, losses)
            )
        report = Report(
            n=len(train),
            steps=self._steps,
            train_error=float(train[:, 0].mean()),
            bounds={"certificate": certificate},
            claims=stated,
            warnings=self._warnings,
            grouped=grouping is not None,
        )
        return report, {"test_error": float(by_example(test[:, 0], test_grouping).mean())}

    def store(self, split: Split) -> dict[str, Any]:
        return self._stored(self._network, self._shape)
