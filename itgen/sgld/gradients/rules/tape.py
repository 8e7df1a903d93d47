"""One forward pass under the rules, and the examples' gradients that its backward pass gives."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from itgen.core.training_loss import graph_nodes
from itgen.sgld.gradients.layers import Gradient
from itgen.sgld.gradients.rules import elementwise, products
from itgen.sgld.gradients.rules.apart import apart
from itgen.sgld.gradients.rules.order import check_order, may_reorder
from itgen.sgld.gradients.rules.shared import Shared
from itgen.sgld.gradients.rules.survey import REPEATS, Axes, Call, Plan
from itgen.sgld.gradients.rules.use import Notes, Use, edits
from itgen.sgld.gradients.rules.watching import Function, UnfollowedError, Watch

_RULES = products.RULES | elementwise.RULES


@dataclass
class Known:
    """What earlier passes have shown of a model.

    Attributes:
        looped: the sites at which `vmap` has failed.
        graphs: a hash of each sequence of operations on which the order was checked.
    """

    plan: Plan = field(default_factory=dict)
    looped: set[Any] = field(default_factory=set)
    graphs: set[int] = field(default_factory=set)


class Tape:
    """Takes the calls of a `Watch` for a batch of `count` examples.

    Attributes:
        paused: calls go through as they are, so that any use of a parameter is refused.
        written_out: the parameters that went through a call without a rule.
    """

    def __init__(self, watch: Watch, known: Known, count: int) -> None:
        self._watch, self._known, self._count = watch, known, count
        self._notes, self._shared = Notes(), list[tuple[Shared, list[int]]]()
        self._visits = Counter[Any]()
        # Whether a second backward pass must show that the examples keep their order.
        self._doubtful = False
        self.paused = False
        self.written_out = frozenset[Tensor]()

    def __call__(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.paused:
            return function(*args, **kwargs)
        call = Call(self._watch, function, args, kwargs)
        try:
            return self._follow(call)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            # If the model itself is at fault, the next path meets the same error.
            raise call.refusal(f"fails in `{call.name}`") from error

    def _follow(self, call: Call) -> Any:
        surveyed = call.site in self._known.plan
        axes = Axes((), ()) if call.takes_only_watched else self._axes(call)
        if axes.shared:
            result, shared = Shared.run(call)
            self._shared.append((shared, shared.versions()))
            return result
        if not axes.outputs:
            return call.run()
        if (axis := axes.outputs[0]) is not None:
            taps = len(self._notes.taps)
            result = self._by_rule(Use(call, self._count, axis, self._notes))
            if result is not NotImplemented:
                # Nothing but their gradients can show whose the rows of a merged axis are.
                self._doubtful |= any(t.shape[axis] != self._count for t in self._notes.taps[taps:])
                return result
        if not surveyed:
            raise call.refusal(f"goes into `{call.name}`, which the trial did not reach")
        self.written_out |= call.parameters
        return apart(call, axes, self._count, self._notes, self._known.looped)

    def _axes(self, call: Call) -> Axes:
        if (known := self._known.plan.get(call.site)) is None:
            # On a branch that the survey missed, the examples are taken to come first.
            self._doubtful = True
            inputs = tuple(
                None if call.watches(t) or t.shape[:1] != (self._count,) else 0
                for t in call.tensors
            )
            return Axes(inputs, (0 if 0 in inputs or call.name in REPEATS else None,))
        if len(known) == 1:
            return known[0]
        visit = self._visits[call.site]
        self._visits[call.site] += 1
        self._doubtful = True  # Another branch may have changed the order of the calls.
        return known[visit % len(known)]

    def _by_rule(self, use: Use) -> Any:
        call = use.call
        if rule := _RULES.get(call.function):
            return rule(use, *call.args, **call.kwargs)
        if call.name in elementwise.BROADCASTS:
            return elementwise.broadcast(use)
        return elementwise.repeat(use) if call.name in REPEATS else NotImplemented

    def parts(self, losses: Tensor) -> dict[Tensor, list[Gradient]]:
        """Each parameter's per-example gradient from each of its uses."""
        # Checkpointing repeats calls in the backward pass, which must add nothing to these.
        notes, shared = self._notes, self._shared
        self._notes, self._shared = Notes(), []
        total, parts = losses.sum(), defaultdict[Tensor, list[Gradient]](list)
        nodes = list(graph_nodes(total))
        uses = Counter(node.variable for node in nodes if hasattr(node, "variable"))
        self._check_uses(uses, notes, [call for call, _ in shared])
        if not (uses and notes.taps):
            return parts
        first = not any(tap.axis for tap in notes.taps)
        names = [node.name() for node in nodes]
        graph = hash(tuple(names))
        doubtful = self._doubtful or graph not in self._known.graphs
        doubtful |= may_reorder(nodes, names, examples_first=first)
        edges: Any = [tap.edge for tap in notes.taps]
        grads = torch.autograd.grad(total, edges, allow_unused=True, retain_graph=doubtful)
        if doubtful:
            check_order(losses, notes.taps, grads)
            self._known.graphs.add(graph)
        with torch.no_grad():
            edited = [own for x, version, own in notes.kept if edits(x) != version]
            edited += [s.call.parameters for s, versions in shared if s.versions() != versions]
            if edited:
                raise UnfollowedError("has its input overwritten", edited[0])
            for tap, grad in zip(notes.taps, grads, strict=True):
                for tensor, part in () if grad is None else tap.read(tap.examples_first(grad)):
                    parts[tensor].append(part)
            for call, _ in reversed(shared):
                for tensor, part in call.take_back(parts, self._count):
                    parts[tensor].append(part)
        return parts

    def _check_uses(self, uses: Counter[Tensor], notes: Notes, shared: list[Shared]) -> None:
        """Rules work on stand-ins, so a watched tensor on the graph is a use that none has seen."""
        unseen = {tensor: origin.parameters for tensor, origin in self._watch.origins.items()}
        unseen |= {t: call.call.parameters for call in shared for t in call.inputs.values()}
        faulty = [unseen[tensor] for tensor in uses if tensor in unseen]
        faulty += [own for tensor, own in notes.single.items() if uses[tensor] > 1]
        if faulty:
            what = "is used in the loss, in scripted code or in a custom autograd function"
            raise UnfollowedError(what, frozenset[Tensor]().union(*faulty))
