"""Inputs to time a model on: the user's, or made up at the sizes of everyday use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from symdims._algebra.expr import symbol
from symdims._inference.solving import Solver
from symdims._verify.inputs.feeds import Feed, bad_feed
from symdims._verify.inputs.memory import Memory
from symdims._verify.inputs.roles import Axis, Role, axis_kinds, role_of
from symdims._verify.inputs.scenarios import FALLBACKS, SCENARIOS, Fallback, Scenario, Ties, wished_sizes
from symdims._verify.inputs.space import Sizes, Space
from symdims._verify.inputs.trials import given_sizes
from symdims._verify.inputs.values import Values
from symdims._verify.result import Unverifiable, at_sizes
from symdims._verify.runtime import Failed, Runtime

_TOKENS, _PIXELS, _SAMPLES, _PADDED_BATCH = 128, 224, 16000, 8
_WHOLE = Scenario((1,), (_TOKENS,), (0,), (_PIXELS,), None)
_ONE_STEP = _WHOLE._replace(lengths=(1, _TOKENS), cache=(_TOKENS,))  # A second length is an encoder's.
_PADDED_VALUES, _FULL_VALUES = (
    next(each for each in SCENARIOS if each.padding == padding) for padding in ("right", None)
)


class Workload(NamedTuple):
    sizes: Sizes
    feed: Feed
    padding: float = 0.0  # The share of a made-up mask that is 0.


def given_workloads(space: Space, runtime: Runtime, feeds: list[Feed]) -> list[Workload]:
    """`runtime` holds the original."""
    workloads = [Workload(sizes, feed) for sizes, feed in zip(given_sizes(space, feeds), feeds)]
    for number, workload in enumerate(workloads):
        try:
            runtime.time(workload.feed, 0)
        except Failed as error:
            cause = space.objection(workload.sizes) or f"the original fails: {error}"
            raise bad_feed(number, len(feeds), cause) from None
    return workloads


class Everyday:
    """One input of 128 tokens, 224 pixels a side or 16000 samples. With a cache, also one step after 128 tokens."""

    def __init__(self, space: Space, wanted: Mapping[str, int], *, padded: bool) -> None:
        """`wanted` has sizes that the user prefers. A model that skips padding is timed on a `padded` batch."""
        self._space, self._padded = space, padded
        self._wanted = {name: size for name, size in wanted.items() if name in space.names}
        self._kinds = axis_kinds(space)
        self._obstacle = ""  # The first.
        self._values = Values(space, self._kinds)
        self._solver = Solver(space.names, [*space.assumed, *space.demanded])

    def workloads(self, runtime: Runtime) -> list[Workload]:
        """`runtime` holds the original."""
        found = (self._first_that_runs(scenario, runtime) for scenario in self._scenarios())
        distinct = {tuple(each.sizes.items()): each for each in found if each is not None}
        if not distinct:
            raise Unverifiable(f"{self._obstacle or 'no valid sizes were found'}; give --inputs")
        return list(distinct.values())

    def _first_that_runs(self, scenario: Scenario, runtime: Runtime) -> Workload | None:
        """Sizes that are out of proportion to the model are the last resort."""
        modest, generous = (Memory(self._space.shapes, modest=each) for each in (True, False))
        put_off: list[tuple[Sizes, int | None]] = []
        for memory, options in ((modest, self._options(scenario)), (generous, put_off)):
            for sizes, integers in options:
                if objection := memory.objection(sizes):
                    if memory is modest:
                        put_off.append((sizes, integers))
                    else:
                        self._obstacle = self._obstacle or f"{at_sizes(sizes)}, {objection}"
                    continue
                feed = self._values.feed(sizes, _PADDED_VALUES if self._padded else _FULL_VALUES, integers)
                try:
                    runtime.time(feed, 0)
                    return Workload(sizes, feed, self._padding(feed))
                except Failed as error:
                    self._obstacle = self._obstacle or f"the original fails {at_sizes(sizes)}: {error}"
            del put_off[1:]  # Each attempt is costly.
        return None

    def _scenarios(self) -> list[Scenario]:
        scenarios = [_WHOLE, _ONE_STEP] if Axis.CACHE in self._kinds.values() else [_WHOLE]
        return [each._replace(batch=(_PADDED_BATCH,)) if self._padded else each for each in scenarios]

    def _options(self, scenario: Scenario) -> Iterator[tuple[Sizes, int | None]]:
        tried = []
        for fallback in FALLBACKS:
            if (sizes := self._sizes(scenario, fallback)) is not None and (sizes, fallback.integers) not in tried:
                tried.append((sizes, fallback.integers))
                yield tried[-1]

    def _sizes(self, scenario: Scenario, fallback: Fallback) -> Sizes | None:
        wishes = wished_sizes(self._space, self._kinds, scenario, fallback)
        if fallback.ties is Ties.NONE:
            wishes |= dict.fromkeys(self._waveforms(), _SAMPLES)
        wishes |= self._wanted
        sizes = self._solver.solve(wishes) or self._solver.solve({name: min(size, 1) for name, size in wishes.items()})
        if sizes is None:
            return None
        # A pin or a limit may have moved a length. It comes as near as it can, and the mask follows.
        masks = [name for name, kind in self._kinds.items() if kind is Axis.TOTAL and name not in self._wanted]
        for name in (name for name in sizes if sizes[name] < wishes[name] and name not in masks):
            rest = self._solver.given({other: sizes[other] for other in sizes if other not in (name, *masks)})
            sizes[name] = (rest and rest.nearest(name, wishes[name], -1)) or sizes[name]
        firsts = {kind: name for name, kind in reversed(self._kinds.items())}
        total = sum(sizes[firsts[kind]] for kind in (Axis.CACHE, Axis.LENGTH) if kind in firsts)
        rest = self._solver.given({name: size for name, size in sizes.items() if name not in masks})
        followers = None if rest is None else rest.solve(dict.fromkeys(masks, total))
        return None if followers is None else sizes | followers

    def _waveforms(self) -> Iterator[str]:
        for value, dims in self._space.inputs.items():
            if dims and len(dims) <= 2 and value.dtype and value.dtype.is_floating_point():
                if role_of(value) is Role.DATA:
                    yield from (n for n, kind in self._kinds.items() if kind is Axis.LENGTH and symbol(n) == dims[-1])

    def _padding(self, feed: Feed) -> float:
        masks = (feed[value.name or ""] for value in self._space.inputs if role_of(value) is Role.MASK)
        return max((float(np.mean(mask == 0)) for mask in masks if self._padded and np.size(mask)), default=0.0)
