"""This module makes up the inputs on which the original runs.

A small run comes first, which shows what the original accepts. It is then grown into the thorough
run, in which every node has real work. No budget drops these two. The others follow, cheapest
first, for as long as there is time.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import symbol
from symdims._graph.walks import all_nodes
from symdims._inference.result import Inference
from symdims._sizes.inner_lengths import InnerLength
from symdims._sizes.search import Candidate, Region, holds
from symdims._sizes.solver import Sizes
from symdims._sizes.wishes import DimKind
from symdims._verify.inputs.boundary_sizes import regions
from symdims._verify.inputs.budget import Budget, Memory
from symdims._verify.inputs.coverage import needed_lengths
from symdims._verify.inputs.feeds import Feed
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.trials import Trial
from symdims._verify.inputs.values import SCENARIOS, Scenario, Values
from symdims._verify.inputs.variants import (
    Variant,
    around_thresholds,
    empty_and_full,
    far_from_default,
    lost_readers,
    near_zero,
    not_finite,
    overridden,
)
from symdims._verify.result import Gaps, Unverifiable, at_sizes
from symdims._verify.runtime import Failed, OutOfMemory, Runtime, TimedOut, runs_empty_attention

_MAX_FRUITLESS_SCENARIOS = 4
_EDGE_SECONDS = 5.0  # This much time goes to finding the sizes at a model's edges.
_PLAIN = Variant("", [{}])


class _Goal(NamedTuple):
    """The first of the candidates, with the first of the variant's values, that the original runs is a trial."""

    sizes: Sizes  # These are the first candidate's.
    candidates: Iterable[Candidate]
    scenario: Scenario
    region: Region = ()  # Any trial in this region meets the goal.
    variant: Variant = _PLAIN


class Search:
    def __init__(self, space: InputSpace, memory: Memory, runtime: Runtime, budget: Budget, gaps: Gaps) -> None:
        self._space, self._memory, self._runtime = space, memory, runtime
        self._budget, self._gaps = budget, gaps
        self._sizes = space.search
        self._values = Values(space)
        self._obstacle = ""  # This says why the first attempt failed.
        self._lengths: list[InnerLength] = []  # The two models need these.
        self._trials: list[Trial] = []

    def trials(self, rewritten: Inference | None, lengths: Iterable[InnerLength] = ()) -> list[Trial]:
        """Return the thorough trial first, and the other ordinary ones before the rest.

        The thorough trial has the lengths that the nodes want, and these further `lengths`.
        """
        goals = self._scenarios()
        if not goals:
            self._sizes.ignore_demands()
            goals = self._scenarios()
        base, scenario = self._first_run(goals)
        self._lengths = [*needed_lengths(self._space, rewritten), *lengths]
        for goal in self._thorough(base, scenario):
            if self._pursue(goal, is_essential=True):
                self._trials.reverse()
        for goal in self._short_lengths(base, scenario):
            self._pursue(goal, is_essential=True)
        if len(self._trials) > 1:  # The small sizes were trivial, so other values need large ones too.
            for goal in [each for each in goals if each.scenario.scale != 1]:
                goals += self._thorough(base._replace(sizes=goal.sizes), goal.scenario)
        goals += self._empty_inputs(base, scenario, rewritten)
        goals += self._edges(base, scenario, rewritten)
        for variant in self._variants(base.sizes, self._values.feed(base, scenario), rewritten):
            goals.append(_Goal(base.sizes, [base], scenario, variant=variant))
        goals.sort(key=lambda goal: (goal.variant.is_last, self._memory.work(goal.sizes)))
        for goal in goals:
            self._pursue(goal)
        return sorted(self._trials, key=lambda trial: not trial.is_ordinary)

    def _scenarios(self) -> list[_Goal]:
        goals = []
        for scenario in SCENARIOS:
            goals += _goal(self._sizes.candidates(scenario.wishes), scenario)
        return goals

    def _first_run(self, goals: list[_Goal]) -> tuple[Candidate, Scenario]:
        """Take goals off the list until the original runs one."""
        for goal in goals[:_MAX_FRUITLESS_SCENARIOS]:
            del goals[0]
            found = self._pursue(goal, is_essential=True)
            if found is not None:
                return found, goal.scenario
        raise Unverifiable(self._obstacle or "no sizes were found that satisfy the assumptions")

    def _thorough(self, start: Candidate, scenario: Scenario) -> list[_Goal]:
        """Return a goal with sizes grown from `start`. The list is empty if `start` is thorough already."""

        def grown(candidate: Candidate) -> Candidate:
            return self._sizes.thorough(candidate, self._lengths, lambda sizes: not self._memory.objection(sizes))

        first = grown(start)
        if first == start:
            return []
        others = map(grown, self._others(start, scenario))
        return _goal(itertools.chain([first], others), scenario)

    def _short_lengths(self, base: Candidate, scenario: Scenario) -> Iterator[_Goal]:
        """Yield goals for the lengths that the thorough run had no room for, or that exclude each other."""
        single = next(self._sizes.candidates(scenario.wishes._replace(batch=(1,))), base)
        for dim, _, needed in self._lengths:
            region = (at_least(dim, needed),)
            if self._is_met(region, base.sizes):
                continue
            sizes = self._sizes.reach(base._replace(sizes=single.sizes), region)
            if sizes is not None:
                others = [each for each in self._others(base, scenario) if holds(region, each.sizes)]
                yield _Goal(sizes, [base._replace(sizes=sizes), *others], scenario, region)

    def _others(self, base: Candidate, scenario: Scenario) -> Iterator[Candidate]:
        """Yield customary sizes, with the integers that the original has accepted."""
        for sizes, fallback in self._sizes.candidates(scenario.wishes):
            if sizes != base.sizes and fallback.integers is None:
                yield Candidate(sizes, fallback._replace(integers=base.fallback.integers))

    def _empty_inputs(self, base: Candidate, scenario: Scenario, rewritten: Inference | None) -> Iterator[_Goal]:
        kinds = set(DimKind) - {DimKind.WIDTH}
        if rewritten is not None and not runs_empty_attention():
            if any("Attention" in node.op_type for node in all_nodes(rewritten.model.graph)):
                kinds = {DimKind.CACHE}
        settings: list[Feed] = [{}]  # Perhaps only one branch takes an empty input.
        for name, array in self._values.feed(base, scenario).items():
            if isinstance(array, np.ndarray) and array.dtype == bool and array.size == 1:
                settings.append({name: np.array(~array)})
        for name in self._sizes.kinds.named(*kinds):
            candidates = [base._replace(sizes=sizes) for sizes in self._sizes.empty(base, name)]
            if candidates:
                region = (equals(symbol(name), 0),)
                yield _Goal(candidates[0].sizes, candidates, scenario, region, Variant("", settings))

    def _edges(self, base: Candidate, scenario: Scenario, rewritten: Inference | None) -> Iterator[_Goal]:
        end = time.monotonic() + _EDGE_SECONDS
        for region in dict.fromkeys(regions(self._space, rewritten)):
            if self._is_met(region, base.sizes):
                continue
            if time.monotonic() > end:
                self._gaps.for_time.append("some sizes at which the model changes what it does")
                return
            sizes = self._sizes.reach(base, region)
            if sizes is not None:
                yield _Goal(sizes, [base._replace(sizes=sizes)], scenario, region)

    def _variants(self, sizes: Sizes, feed: Feed, rewritten: Inference | None) -> Iterator[Variant]:
        shapes = self._space.shapes
        yield from overridden(self._space, sizes)
        if rewritten is not None:
            lost = lost_readers(self._space, rewritten.model.graph)
            self._gaps.unread += [repr(value.name) for value, remaining in lost.items() if not remaining]
            yield from far_from_default(shapes.model.graph, lost)
        yield from empty_and_full(shapes, feed)
        yield from around_thresholds([shapes] if rewritten is None else [shapes, rewritten], feed)
        yield from near_zero(shapes, feed)
        yield from not_finite(shapes, feed)

    def _is_met(self, region: Region, sizes: Sizes) -> bool:
        """An empty input shows nothing of the values in a region, so it only stands for another empty one."""
        for trial in self._trials:
            if holds(region, trial.sizes) and (self._is_empty(sizes) or not self._is_empty(trial.sizes)):
                return True
        return False

    def _is_empty(self, sizes: Sizes) -> bool:
        return any(sizes[name] == 0 for name, kind in self._sizes.kinds.of.items() if kind is not DimKind.CACHE)

    def _pursue(self, goal: _Goal, *, is_essential: bool = False) -> Candidate | None:
        """Return the candidate that ran. If none did for want of time or memory, that is noted as a gap."""
        if goal.region and self._is_met(goal.region, goal.sizes):
            return None
        gap = self._gaps.rejected if goal.variant.is_owed else None
        for candidate in goal.candidates:
            try:
                self._run(goal, candidate, is_essential)
                return candidate
            except OutOfMemory as error:
                self._obstacle = self._obstacle or str(error)
                if candidate.sizes == goal.sizes:
                    gap = self._gaps.for_memory
            except TimedOut as error:
                if not self._trials:
                    raise Unverifiable(f"the original does not finish: {error}") from None
                gap = self._gaps.for_time
                break
            except Failed as error:
                text = "no input was found that the original runs, so give your own. It fails"
                self._obstacle = self._obstacle or f"{text} {at_sizes(candidate.sizes)}: {error}"
        if gap is not None:
            gap.append(goal.variant.label or goal.sizes)
        elif goal.region and is_essential:
            self._space.rejected.add(goal.region)
        return None

    def _run(self, goal: _Goal, candidate: Candidate, is_essential: bool) -> None:
        """Run the original at the candidate's sizes, and keep the first feed that it takes as a trial."""
        sizes, variant = candidate.sizes, goal.variant
        objection = self._memory.objection(sizes)
        if objection is not None:
            raise OutOfMemory(objection)
        work = self._memory.work(sizes)
        enforced = self._space.branches.inputs(self._space.branches.broken(sizes))
        for changes in variant.options:
            seconds = None
            if not is_essential:
                seconds = self._budget.granted(work)
                if seconds is None:
                    raise TimedOut
            feed = self._values.feed(candidate, goal.scenario) | changes
            start = time.monotonic()
            try:
                outputs = self._runtime.run(feed | enforced, seconds=seconds)
            except (Failed, OutOfMemory) as error:
                self._budget.record_loss(0.0 if is_essential else time.monotonic() - start)
                if changes is variant.options[-1] or isinstance(error, TimedOut):
                    raise
                continue
            taken = self._runtime.last_seconds
            self._budget.record_loss(time.monotonic() - start - taken)  # A crash makes the model load again.
            self._budget.record(taken, None if self._is_empty(sizes) else work, is_essential=is_essential)
            is_ordinary = variant is _PLAIN and not goal.region
            flags = is_ordinary, variant.is_exact, variant.is_degenerate
            self._trials.append(Trial(sizes, feed, outputs, taken, variant.label, *flags))
            return


def _goal(candidates: Iterator[Candidate], scenario: Scenario) -> list[_Goal]:
    """Return one goal, or none if there is no candidate. Later candidates are only computed when needed."""
    first = next(candidates, None)
    if first is None:
        return []
    return [_Goal(first.sizes, itertools.chain([first], candidates), scenario)]
