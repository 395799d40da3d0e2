"""A trial is an input on which the original runs, with its outputs. This module makes those of given feeds."""

from __future__ import annotations

import math
import re
import time
from typing import Any, NamedTuple

from symdims._algebra.condition import show_condition
from symdims._errors import SymdimsError
from symdims._sizes.solver import Sizes
from symdims._verify.copies import Copies
from symdims._verify.inputs.budget import Memory
from symdims._verify.inputs.feeds import UNKNOWN, Feed, bad_feed, lacks_numpy_type
from symdims._verify.inputs.input_space import BranchAssumptions, InputSpace
from symdims._verify.result import Unverifiable
from symdims._verify.runtime import Failed, Runtime

_CUSTOM_OP = re.compile(r"(\S+?)\(-?\d+\) is not a registered function/op")


class Trial(NamedTuple):
    sizes: Sizes
    feed: Feed
    expected: list[Any]
    seconds: float = 0.0  # The original took this long.
    label: str = ""  # This says what is special about its values, if anything.
    is_ordinary: bool = True  # It is not at an edge, a threshold or 0, where a model may well give noise.
    is_exact: bool = False  # Its inputs lie on a threshold, so disturbing them would be no mere rounding.
    is_degenerate: bool = False  # All is ties and cancellation, so only a NaN, an infinity or a shape shows a fault.
    has_given_outputs: bool = False  # `expected` is not the original's: it is the user's, or `UNKNOWN`.
    is_given: bool = False  # It is one of the user's own feeds.

    @property
    def has_reference(self) -> bool:
        return any(output is not UNKNOWN for output in self.expected)

    @property
    def has_full_reference(self) -> bool:
        return all(output is not UNKNOWN for output in self.expected)


def load_original(space: InputSpace, original: Copies, runtime: Runtime) -> float:
    """Return the seconds that loading took."""
    for value in (*space.inputs, *space.shapes.model.graph.outputs):
        if value.dtype is not None and lacks_numpy_type(value):
            raise Unverifiable(f"{value.name!r} is {value.dtype.numpy()}, which ONNX Runtime cannot pass to Python")
    path = original.variant("enforcing", space.branches.enforcing) if space.branches.conditions else original.bare
    start = time.monotonic()
    try:
        runtime.open(path)
    except Failed as error:
        custom = _CUSTOM_OP.search(str(error))
        if custom:
            raise Unverifiable(f"ONNX Runtime does not have the custom op {custom[1]}") from None
        raise Unverifiable(f"ONNX Runtime cannot load the original: {error}") from None
    return time.monotonic() - start


def given_sizes(space: InputSpace, feeds: list[Feed]) -> list[Sizes]:
    sizes = []
    for number, feed in enumerate(feeds):
        try:
            sizes.append(space.sizes_of(feed))
        except SymdimsError as error:
            raise bad_feed(number, len(feeds), str(error)) from None
    return sizes


def given_trials(space: InputSpace, memory: Memory, runtime: Runtime, feeds: list[Feed]) -> list[Trial]:
    trials = []
    for number, (feed, sizes) in enumerate(zip(feeds, given_sizes(space, feeds))):
        objection = memory.objection(sizes)
        if objection:
            raise Unverifiable(objection)
        try:
            enforced = space.branches.inputs(space.branches.broken(sizes))
            trials.append(Trial(sizes, feed, runtime.run(feed | enforced, seconds=math.inf), is_given=True))
        except Failed as error:
            cause = space.objection(sizes) or _cause(space.branches, runtime, feed, sizes, error)
            raise bad_feed(number, len(feeds), cause) from None
    return trials


def _cause(branches: BranchAssumptions, runtime: Runtime, feed: Feed, sizes: Sizes, error: Failed) -> str:
    """Say why a feed failed. The original fails by itself, or for the first assumption without which it would run."""
    broken = branches.broken(sizes)
    while broken:
        condition = broken.pop()
        try:
            runtime.run(feed | branches.inputs(broken), seconds=math.inf)
            return f"the rewritten model assumes {show_condition(condition)} in a branch that is taken"
        except Failed as remaining:
            error = remaining
    return f"the original fails: {error}"
