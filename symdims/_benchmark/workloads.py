"""This module finds inputs to time a model on: the user's, or made-up ones at typical sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from symdims._sizes.search import Candidate
from symdims._sizes.solver import Sizes
from symdims._sizes.wishes import TYPICAL, TYPICAL_STEP, DimKind
from symdims._verify.inputs.budget import Memory
from symdims._verify.inputs.feeds import Feed, bad_feed
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.trials import given_sizes
from symdims._verify.inputs.values import PADDED, UNPADDED, Role, Values, role_of
from symdims._verify.result import Unverifiable, at_sizes
from symdims._verify.runtime import Failed, Runtime

_PADDED_BATCH = 8


class Workload(NamedTuple):
    sizes: Sizes
    feed: Feed
    padding: float = 0.0  # This share of a made-up mask is 0.


def given_workloads(space: InputSpace, runtime: Runtime, feeds: list[Feed]) -> list[Workload]:
    """Check the user's feeds on the original, which `runtime` holds."""
    workloads = [Workload(sizes, feed) for sizes, feed in zip(given_sizes(space, feeds), feeds)]
    for number, workload in enumerate(workloads):
        try:
            runtime.time(workload.feed, 0)
        except Failed as error:
            cause = space.objection(workload.sizes) or f"the original fails: {error}"
            raise bad_feed(number, len(feeds), cause) from None
    return workloads


def typical_workloads(
    space: InputSpace, runtime: Runtime, wanted: Mapping[str, int], *, padded: bool
) -> list[Workload]:
    """Make one whole input, and for a model with a cache also one step. `runtime` holds the original.

    `wanted` has sizes that the user prefers. A model that skips padding is timed on a `padded` batch.
    """
    uses = [TYPICAL]
    if space.search.kinds.named(DimKind.CACHE):
        uses.append(TYPICAL_STEP)
    values = Values(space)
    obstacles: list[str] = []
    workloads: list[Workload] = []
    for wishes in uses:
        if padded:
            wishes = wishes._replace(batch=(_PADDED_BATCH,))
        for candidate in _that_fit(space, space.search.typical(wishes, wanted), obstacles):
            feed = values.feed(candidate, PADDED if padded else UNPADDED)
            try:
                runtime.time(feed, 0)
            except Failed as error:
                obstacles.append(f"the original fails {at_sizes(candidate.sizes)}: {error}")
                continue
            if all(each.sizes != candidate.sizes for each in workloads):
                workloads.append(Workload(candidate.sizes, feed, _padding(space, feed) if padded else 0.0))
            break
    if not workloads:
        obstacles.append("no valid sizes were found")
        raise Unverifiable(f"{obstacles[0]}; give --inputs")
    return workloads


def _that_fit(space: InputSpace, candidates: Iterator[Candidate], obstacles: list[str]) -> Iterator[Candidate]:
    """Sizes that are out of proportion to the model come last. Only the first is tried, since that is costly."""
    modest = Memory(space.shapes, modest=True)
    large = []
    for candidate in candidates:
        if modest.objection(candidate.sizes) is None:
            yield candidate
        else:
            large.append(candidate)
    for candidate in large[:1]:
        objection = Memory(space.shapes, modest=False).objection(candidate.sizes)
        if objection is None:
            yield candidate
        else:
            obstacles.append(f"{at_sizes(candidate.sizes)}, {objection}")


def _padding(space: InputSpace, feed: Feed) -> float:
    masks = [feed[value.name or ""] for value in space.inputs if role_of(value) is Role.MASK]
    return max((float(np.mean(mask == 0)) for mask in masks if np.size(mask)), default=0.0)
