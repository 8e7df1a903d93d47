"""A batch between its backward pass and its step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from itgen.core.checksums import Unchanged, checksums
from itgen.sgld.audit import statistics
from itgen.sgld.audit.ledger import Setup
from itgen.sgld.audit.recorder import Reader
from itgen.sgld.audit.statistics import BatchSums
from itgen.sgld.folds import FoldProducts
from itgen.sgld.gradients.engine import GradientEngine
from itgen.sgld.gradients.tracing import Tracer
from itgen.sgld.noise import NoiseSource
from itgen.sgld.rates import StepRates
from itgen.sgld.release import Release


@dataclass(frozen=True)
class Differentiated:
    """What `backward` measured, waiting for the step that says what it costs."""

    noise_source: NoiseSource
    indices: np.ndarray
    sums: BatchSums
    checksum: Tensor
    engine: GradientEngine
    tracer: Tracer | None

    def belongs_to(self, release: Release) -> bool:
        """Whether the coming step has its noise, and each `.grad` that `backward` put there."""
        if self.noise_source != release.noise_source:
            return False
        groups = release.trainable()
        grads, views = [p.grad for group in groups for p in group], self.engine.gradient.parameters
        return len(grads) == len(views) and all(
            grad is not None
            and (grad.data_ptr(), grad.stride()) == (view.data_ptr(), view.stride())
            for grad, view in zip(grads, views, strict=True)
        )

    def readers(
        self, setup: Setup, rates: Sequence[StepRates], known: Tensor | None
    ) -> list[Reader]:
        """`known` are the checksums of the gradients as they are now, if they are at hand."""
        gradient = self.engine.gradient
        precisions = [
            r.precision if len(g) else 0.0 for r, g in zip(rates, gradient.groups, strict=True)
        ]
        if len(self.checksum) != len(gradient.parameters):
            known = gradient.checksum(None)
        elif known is None:
            known = checksums(gradient.parameters, gradient.values.device)
        unedited = Unchanged(self.checksum, known)
        readers: list[Reader] = [
            statistics.BatchStatistics(setup, self.indices, self.sums, unedited, precisions)
        ]
        gains = [r.gain / setup.batch_size for r in rates]
        if (rows := self.engine.fold_rows) is not None:
            readers.append(FoldProducts(rows.products, gains))
            rows.keep()
        return readers if self.tracer is None else [*readers, self.tracer.reader(gains)]
