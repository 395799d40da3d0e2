"""Collect inputs on which the original runs, with its outputs."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._verify.copies import Copies
from symdims._verify.feeds import Feed, bad_feed
from symdims._verify.memory import Memory
from symdims._verify.plans import FALLBACKS, PLANS, Fallback, Plan, wished_sizes
from symdims._verify.result import Unverifiable, at_sizes
from symdims._verify.roles import axis_kinds
from symdims._verify.runtime import Failed, Runtime, TimedOut
from symdims._verify.solving import Solver
from symdims._verify.space import Sizes, Space
from symdims._verify.values import Values

_MAX_FRUITLESS_PLANS = 3
_ENOUGH_SECONDS = 30  # A slower model only gets the first plans.
_CUSTOM_OP = re.compile(r"(\S+?)\(-?\d+\) is not a registered function/op")


class Trial(NamedTuple):
    sizes: Sizes
    feed: Feed
    expected: list[Any]


def collect_trials(space: Space, original: Copies, runtime: Runtime, given: list[Feed] | None) -> list[Trial]:
    graph = space.shapes.model.graph
    for value in (*space.inputs, *graph.outputs):
        if value.dtype is not None and value.dtype >= ir.DataType.BFLOAT16:  # The types that NumPy lacks.
            raise Unverifiable(f"{value.name!r} is {value.dtype.numpy()}, which ONNX Runtime cannot pass to Python")
    memory = Memory(space.shapes, modest=given is None)
    path = original.bare()
    try:
        runtime.open(path)
    except Failed as error:
        if custom := _CUSTOM_OP.search(str(error)):
            raise Unverifiable(f"ONNX Runtime does not have the custom op {custom[1]}") from None
        raise Unverifiable(f"ONNX Runtime cannot load the original: {error}") from None
    trials = _Search(space, memory).trials(runtime) if given is None else _given_trials(space, memory, runtime, given)
    if not original.random:
        return trials
    # Failed attempts have drawn numbers that the rewritten model will not draw, so start afresh.
    runs = runtime.run_all(path, [trial.feed for trial in trials])
    if any(isinstance(run, Failed) for run in runs):
        raise Unverifiable("whether the original runs depends on a random op")
    return [trial._replace(expected=run) for trial, run in zip(trials, runs) if isinstance(run, list)]


def given_sizes(space: Space, feeds: list[Feed]) -> list[Sizes]:
    sizes = []
    for number, feed in enumerate(feeds):
        try:
            sizes.append(space.sizes_of(feed))
        except SymdimsError as error:
            raise bad_feed(number, len(feeds), str(error)) from None
    return sizes


def _given_trials(space: Space, memory: Memory, runtime: Runtime, feeds: list[Feed]) -> list[Trial]:
    trials = []
    for number, (feed, sizes) in enumerate(zip(feeds, given_sizes(space, feeds))):
        if objection := memory.objection(sizes):
            raise Unverifiable(objection)
        try:
            trials.append(Trial(sizes, feed, runtime.run(feed)))
        except TimedOut as error:
            raise Unverifiable(f"the original does not finish {at_sizes(sizes)}: {error}") from None
        except Failed as error:
            raise bad_feed(number, len(feeds), f"the original fails: {error}") from None
    return trials


class _Search:
    """For each plan, the first variation of it that the original runs."""

    def __init__(self, space: Space, memory: Memory) -> None:
        self._space = space
        self._kinds = axis_kinds(space)
        self._values = Values(space, self._kinds)
        self._memory = memory
        self._solver = Solver(space.names, [*space.assumed, *space.demanded])
        self._obstacle: str | None = None  # The first, which concerns the most ordinary sizes.
        if not any(self._solver.solve(wished_sizes(space, self._kinds, plan, Fallback())) for plan in PLANS):
            self._solver = Solver(space.names, space.assumed)  # ONNX Runtime then says what is wrong, if anything.

    def trials(self, runtime: Runtime) -> list[Trial]:
        trials: list[Trial] = []
        deadline = time.monotonic() + _ENOUGH_SECONDS
        for number, plan in enumerate(PLANS):
            if (trials and time.monotonic() > deadline) or (not trials and number >= _MAX_FRUITLESS_PLANS):
                break
            try:
                if trial := self._first_that_runs(plan, runtime):
                    trials.append(trial)
            except TimedOut as error:
                self._obstacle = f"the original does not finish: {error}"
                break
        if not trials:
            raise Unverifiable(self._obstacle or "no sizes were found that satisfy the assumptions")
        return trials

    def _first_that_runs(self, plan: Plan, runtime: Runtime) -> Trial | None:
        for sizes, integers in self._variations(plan):
            if objection := self._memory.objection(sizes):
                self._obstacle = self._obstacle or objection
                continue
            feed = self._values.feed(sizes, plan, integers)
            try:
                return Trial(sizes, feed, runtime.run(feed))
            except TimedOut:
                raise
            except Failed as error:
                self._obstacle = self._obstacle or (
                    f"no input was found that the original runs, so give your own. It fails {at_sizes(sizes)}: {error}"
                )
        return None

    def _variations(self, plan: Plan) -> Iterator[tuple[Sizes, int | None]]:
        solved: dict[tuple[int, ...], Sizes | None] = {}
        tried = set()
        for fallback in FALLBACKS:
            wishes = wished_sizes(self._space, self._kinds, plan, fallback)
            if (key := tuple(wishes.values())) not in solved:
                solved[key] = self._solver.solve(wishes)
            if (sizes := solved[key]) is not None and (attempt := (*sizes.values(), fallback.integers)) not in tried:
                tried.add(attempt)
                yield sizes, fallback.integers
