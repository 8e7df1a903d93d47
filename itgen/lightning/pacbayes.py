"""PAC-Bayes learning under a Lightning Trainer."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pytorch_lightning as pl

from itgen.lightning.loop import StepHooks
from itgen.pacbayes.claims import ClassErrors
from itgen.pacbayes.learner import Learner
from itgen.pacbayes.posteriors.base import Embedded, Errors
from itgen.pacbayes.rows import Data, embed_rows, unpack
from itgen.theory import Report

# Draws in all for the test error, at the end and on the way. They add far less noise than its rows.
_TEST_DRAWS, _EARLY_TEST_DRAWS, _FEWEST_VOTERS = 50_000, 3_000, 11


def _test_draws(train: Errors, rows: int, *, final: bool) -> int | None:
    """For each test row; None leaves it to the model, where the certificate took no more."""
    draws = math.ceil((_TEST_DRAWS if final else _EARLY_TEST_DRAWS) / rows)
    draws = max(draws, _FEWEST_VOTERS * final)
    return draws if draws * rows < (train.networks or (train.draws or 0) * train.n) else None


class PacBayesHooks(StepHooks):
    """What `PacBayesModule` does, for the `LightningModule` of either Lightning package."""

    def __init__(
        self,
        learner: Learner,
        *,
        steps: int,
        test_set: Data | None = None,
        evaluate_every: int | None = None,
    ) -> None:
        super().__init__(
            learner.model, learner.optimizer, steps=steps, evaluate_every=evaluate_every
        )
        if test_set is not None:
            unpack(learner.model, test_set)  # Refuses bad rows before training.
        self.learner, self._test_set = learner, test_set
        self._test_rows: Embedded | None = None

    @property
    def steps_done(self) -> int:
        """The number of steps taken so far."""
        return self.learner.steps

    def _current_report(self) -> Report | None:
        report = super()._current_report()
        if report is None or (self.learner.claims and not report.claims):
            return None
        # It finds what no checksum shows, such as a changed attribute of the network.
        return report if set(self.learner._check_independence()) <= set(report.warnings) else None

    def _backward(self) -> None:
        self.learner.backward()

    def _new_steps(self) -> Mapping[str, np.ndarray]:
        record, n = self.learner.record(self.history.steps.last_step), self.learner.n
        curves = {
            "step": record["step"],
            "monitoring/batch_gibbs_error": record["batch_gibbs_error"],
            "monitoring/batch_bound": record["batch_bound"],
            "pacbayes/kl_over_n": record["kl"] / n,
            "pacbayes/c": record["c"],
            "information/certificate": record["kl"],
        }
        if self.learner.candidates == 1:
            curves |= {
                "information/kl": record["kl"],
                "gap_bound/kl": (record["kl"] / (2 * n)) ** 0.5,
            }
        return curves

    def _evaluate(self, *, final: bool) -> tuple[Report, dict[str, float]]:
        learner = self.learner
        report, errors = learner.certify(quick=not final)
        figures = {"error/train": errors.gibbs, "vote/train_error": errors.vote}
        if self._test_set is not None:
            if self._test_rows is None:
                self._test_rows = embed_rows(learner.model, self._test_set)
            key = (learner.seed, "test", learner.steps)
            draws = _test_draws(errors, len(self._test_rows.targets), final=final)
            quick = not final and draws is None
            test = learner.model.measure(self._test_rows, draws=draws, key=key, quick=quick)
            figures |= {"error/test": test.gibbs, "vote/test_error": test.vote}
            figures["measured_gap"] = test.gibbs - errors.gibbs
            if report.claims:
                found = ClassErrors(learner.model, self._test_rows, draws, key).measured(
                    learner.claims
                )
                claims = {k: replace(x, measured=found[k]) for k, x in report.claims.items()}
                report = replace(report, claims=claims)
        tags = {"certificate": "certificate/risk", "vote": "vote/risk", "kl": "risk_estimate/kl"}
        figures |= {tags[name]: b.risk for name, b in report.bounds.items() if b.risk is not None}
        return report, figures

    def _method_state(self) -> dict[str, Any]:
        return self.learner.state_dict()

    def _load_method_state(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state)
        self._test_rows = None


class PacBayesModule(PacBayesHooks, pl.LightningModule):
    """Runs a PAC-Bayes `Learner` under the Trainer of `pytorch_lightning`.

    Give the Trainer `max_epochs=-1` and no loader. `certificate/risk`, `error/train` and the other
    figures go to the loggers. The tags under `monitoring/` come from one batch and guarantee
    nothing.

    To predict, give `learner.model` to `itgen.pacbayes.predict`.

    Args:
        learner: holds the model, the optimizer and the training rows.
        steps: the step at which to stop, counting those that the learner has already taken.
        test_set: rows for the test error, in any form that the learner takes.
        evaluate_every: steps between certificates; by default a twentieth of the run.

    Examples:
        >>> x = torch.randn(200, 2)
        >>> y = (x[:, 0] > 0).long()
        >>> learner = itgen.pacbayes.Learner(itgen.pacbayes.SignNetwork(2), (x, y))
        >>> module = itgen.lightning.PacBayesModule(learner, steps=2)
        >>> pl.Trainer(max_epochs=-1, barebones=True).fit(module)
        >>> module.steps_done, module.report.bounds["certificate"].risk < 1
        (2, True)
    """
