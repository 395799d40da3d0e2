"""Collect inputs on which the original runs, with its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from symdims._errors import SymdimsError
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


class Trial(NamedTuple):
    sizes: Sizes
    feed: Feed
    expected: list[Any]


def given_sizes(space: Space, feeds: list[Feed]) -> list[Sizes]:
    sizes = []
    for number, feed in enumerate(feeds):
        try:
            sizes.append(space.sizes_of(feed))
        except SymdimsError as error:
            raise bad_feed(number, len(feeds), str(error)) from None
    return sizes


def given_trials(space: Space, runtime: Runtime, feeds: list[Feed]) -> list[Trial]:
    memory = Memory(space.shapes, modest=False)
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


class Search:
    """For each plan, the first variation of it that the original runs."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._kinds = axis_kinds(space)
        self._values = Values(space, self._kinds)
        self._memory = Memory(space.shapes, modest=True)
        self._solver = Solver(space.names, [*space.assumed, *space.demanded])
        self._obstacle: str | None = None  # The first, which concerns the most ordinary sizes.
        if not any(self._solver.solve(wished_sizes(space, self._kinds, plan, Fallback())) for plan in PLANS):
            self._solver = Solver(space.names, space.assumed)  # ONNX Runtime then says what is wrong, if anything.

    def trials(self, runtime: Runtime) -> list[Trial]:
        trials: list[Trial] = []
        for number, plan in enumerate(PLANS):
            if not trials and number == _MAX_FRUITLESS_PLANS:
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
