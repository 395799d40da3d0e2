"""Make up inputs on which the original runs, cheapest first, for as long as there is time."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from symdims._algebra.condition import equals
from symdims._algebra.expr import symbol
from symdims._graphs import all_nodes
from symdims._inference.result import Inference
from symdims._inference.solving import Solver
from symdims._verify.inputs.budget import Budget
from symdims._verify.inputs.edges import Side, sides
from symdims._verify.inputs.feeds import Feed, Variant
from symdims._verify.inputs.memory import Memory
from symdims._verify.inputs.overrides import far_from_default, lost_readers, overridden
from symdims._verify.inputs.reaching import Reach, holds
from symdims._verify.inputs.roles import Axis, axis_kinds
from symdims._verify.inputs.scenarios import FALLBACKS, SCENARIOS, Fallback, Scenario, Ties, wished_sizes
from symdims._verify.inputs.space import Sizes, Space
from symdims._verify.inputs.thresholds import around_thresholds, near_zero
from symdims._verify.inputs.trials import Trial
from symdims._verify.inputs.values import Values
from symdims._verify.result import Gaps, Unverifiable, at_sizes
from symdims._verify.runtime import Failed, OutOfMemory, Runtime, TimedOut, runs_empty_attention

_MAX_FRUITLESS_SCENARIOS = 4
_EDGE_SECONDS = 5.0  # For finding the sizes at a model's edges.


class _Option(NamedTuple):
    sizes: Sizes
    fallback: Fallback
    changes: Feed | None = None


class _Goal(NamedTuple):
    """Something to try. The first of its options that the original runs becomes a trial."""

    sizes: Sizes  # Of the first option.
    scenario: Scenario
    options: Iterable[_Option]
    side: Side = ()  # Any trial on this side meets the goal.
    variant: Variant | None = None


class _Found(NamedTuple):
    trial: Trial
    scenario: Scenario
    fallback: Fallback


class Search:
    """The scenarios come first, up to the most ordinary one. What the model itself points to then varies that run."""

    def __init__(self, space: Space, memory: Memory, runtime: Runtime, budget: Budget, gaps: Gaps) -> None:
        self._space, self._memory, self._runtime, self._budget, self._gaps = space, memory, runtime, budget, gaps
        self._kinds = axis_kinds(space)
        self._values = Values(space, self._kinds)
        self._solver = Solver(space.names, [*space.assumed, *space.demanded])
        self._obstacles: dict[int, str] = {}  # The first of each scenario.
        self._found: list[_Found] = []
        if not any(self._solver.solve(wished_sizes(space, self._kinds, each, Fallback())) for each in SCENARIOS):
            self._solver = Solver(space.names, space.assumed)  # ONNX Runtime then says what is wrong, if anything.

    def trials(self, rewritten: Inference | None) -> list[Trial]:
        ordinary = [_Goal(first.sizes, each, self._options(each)) for each in SCENARIOS if (first := self._first(each))]
        ordinary = sorted(self._cheapest_first(ordinary), key=self._cost_as_only_run)
        pending, tried = [*ordinary[:1], *self._cheapest_first(ordinary[1:])], 0
        while pending and (not self._found or any(goal.scenario is SCENARIOS[0] for goal in pending)):
            self._pursue(pending.pop(0))
            if (tried := tried + 1) >= _MAX_FRUITLESS_SCENARIOS and not self._found:
                break
        if not self._found:
            reasons = [text for _, text in sorted(self._obstacles.items())]
            raise Unverifiable(reasons[0] if reasons else "no sizes were found that satisfy the assumptions")
        base = min(self._found, key=lambda found: SCENARIOS.index(found.scenario))
        for goal in self._cheapest_first([*pending, *self._edges(base, rewritten), *self._variants(base, rewritten)]):
            if not goal.side or not self._is_met(goal):
                self._pursue(goal)
        self._make_up_for_overdraft()
        self._found.sort(key=lambda found: (not found.trial.is_ordinary, SCENARIOS.index(found.scenario)))
        return [found.trial for found in self._found]

    def _make_up_for_overdraft(self) -> None:
        """If the first scenario took more than its share, other trials give way to it, the slowest first."""
        others = [each for each in self._found if each.scenario is not SCENARIOS[0] or not each.trial.is_ordinary]
        others.sort(key=lambda each: each.trial.seconds)
        kept = [each for each in self._found if each.scenario is SCENARIOS[0] and each.trial.is_ordinary]
        while kept and others and not self._budget.affords(sum(each.trial.seconds for each in kept + others)):
            dropped = others.pop()
            self._found = [each for each in self._found if each is not dropped]
            self._gaps.for_time.append(dropped.trial.label or dropped.trial.sizes)

    def _cheapest_first(self, goals: list[_Goal]) -> list[_Goal]:
        return sorted(
            goals, key=lambda goal: (bool(goal.variant and goal.variant.is_last), self._memory.work(goal.sizes))
        )

    def _cost_as_only_run(self, goal: _Goal) -> int:
        """Time may allow no second. A size of 1 hides faults, and where it only broadcasts it saves nothing either."""
        return self._memory.work(goal.sizes) * (1 + list(goal.sizes.values()).count(1))

    def _first(self, scenario: Scenario) -> _Option | None:
        return next(self._options(scenario), None)

    def _options(self, scenario: Scenario) -> Iterator[_Option]:
        solved: dict[tuple[int, ...], Sizes | None] = {}
        tried = set()
        for fallback in FALLBACKS:
            wishes = wished_sizes(self._space, self._kinds, scenario, fallback)
            if (key := tuple(wishes.values())) not in solved:
                solved[key] = self._solver.solve(wishes)
            if (sizes := solved[key]) is not None and (attempt := (*sizes.values(), fallback.integers)) not in tried:
                tried.add(attempt)
                yield _Option(sizes, fallback)

    def _edges(self, base: _Found, rewritten: Inference | None) -> Iterator[_Goal]:
        reach = Reach(self._solver, self._kinds, base.trial.sizes, tied=base.fallback.ties is not Ties.NONE)
        settings = [None, *_other_flags(base.trial.feed)]  # Only one branch may take an empty input.
        has_attention = rewritten and any("Attention" in node.op_type for node in all_nodes(rewritten.model.graph))
        may_be_empty = {Axis.CACHE} if has_attention and not runs_empty_attention() else set(Axis) - {Axis.WIDTH}
        for name in (name for name, kind in self._kinds.items() if kind in may_be_empty):
            if options := [_Option(sizes, base.fallback, each) for sizes in reach.empty(name) for each in settings]:
                yield _Goal(options[0].sizes, base.scenario, options, (equals(symbol(name), 0),))
        end = time.monotonic() + _EDGE_SECONDS
        for side in sides(self._space, rewritten):
            if any(holds(side, found.trial.sizes) for found in self._found):
                continue
            if time.monotonic() > end:
                self._gaps.for_time.append("some sizes at which the model changes what it does")
                break
            if sizes := reach.side(side):
                yield _Goal(sizes, base.scenario, [_Option(sizes, base.fallback)], side)

    def _variants(self, base: _Found, rewritten: Inference | None) -> Iterator[_Goal]:
        sizes = base.trial.sizes
        models = [self._space.shapes, *([rewritten] if rewritten else [])]
        lost = lost_readers(self._space, rewritten.model.graph) if rewritten else {}
        self._gaps.unread += [repr(value.name) for value, remaining in lost.items() if not remaining]
        for variant in (
            *overridden(self._space, sizes),
            *far_from_default(self._space.shapes.model.graph, lost),
            *around_thresholds(models, base.trial.feed),
            *near_zero(self._space.shapes, base.trial.feed),
        ):
            options = [_Option(sizes, base.fallback, changes) for changes in variant.options]
            yield _Goal(sizes, base.scenario, options, variant=variant)

    def _is_met(self, goal: _Goal) -> bool:
        """An empty input shows nothing of the values on its side."""
        runs = (found.trial.sizes for found in self._found)
        return any(holds(goal.side, each) and self._is_empty(each) <= self._is_empty(goal.sizes) for each in runs)

    def _is_empty(self, sizes: Sizes) -> bool:
        return any(size == 0 and self._kinds[name] is not Axis.CACHE for name, size in sizes.items())

    def _pursue(self, goal: _Goal) -> None:
        label = goal.variant.label if goal.variant else goal.sizes
        gap = self._gaps.rejected if goal.variant and goal.variant.is_owed else None
        for option in goal.options:
            try:
                if objection := self._memory.objection(option.sizes):
                    raise OutOfMemory(objection)
                return self._run(goal, option)
            except OutOfMemory as error:
                self._obstacles.setdefault(SCENARIOS.index(goal.scenario), str(error))
                gap = self._gaps.for_memory if option.sizes == goal.sizes else gap
            except TimedOut as error:
                if not self._found:
                    raise Unverifiable(f"the original does not finish: {error}") from None
                gap = self._gaps.for_time
                break
            except Failed as error:
                text = "no input was found that the original runs, so give your own. It fails"
                self._obstacles.setdefault(SCENARIOS.index(goal.scenario), f"{text} {at_sizes(option.sizes)}: {error}")
        if gap is not None:
            gap.append(label)
        return None

    def _run(self, goal: _Goal, option: _Option) -> None:
        sizes, work, seconds = option.sizes, self._memory.work(option.sizes), None
        is_ordinary = not goal.side and goal.variant is None
        if self._found:
            # Sizes of 1 hide most faults, so the first scenario, which has none, may overdraw.
            seconds = self._budget.granted(work, essential=is_ordinary and goal.scenario is SCENARIOS[0])
            if seconds is None:
                raise TimedOut
        feed = self._values.feed(sizes, goal.scenario, option.fallback.integers) | (option.changes or {})
        enforced = self._space.branches.inputs(self._space.branches.broken(sizes))
        start = time.monotonic()
        try:
            outputs = self._runtime.run(feed | enforced, seconds=seconds)
        except (Failed, OutOfMemory):
            self._budget.record_loss(time.monotonic() - start if self._found else 0.0)
            raise
        taken = self._runtime.last_seconds
        self._budget.record_loss(time.monotonic() - start - taken)  # To load the model again after a crash.
        self._budget.record(taken, None if self._is_empty(sizes) else work)
        variant = goal.variant or Variant("", [])
        trial = Trial(sizes, feed, outputs, taken, variant.label, is_ordinary, variant.is_exact, variant.is_degenerate)
        self._found.append(_Found(trial, goal.scenario, option.fallback))


def _other_flags(feed: Feed) -> Iterator[Feed]:
    for name, array in feed.items():
        if isinstance(array, np.ndarray) and array.dtype == bool and array.size == 1:
            yield {name: np.array(~array)}
