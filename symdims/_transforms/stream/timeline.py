"""The terms in which streaming describes tensors and nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._errors import SymdimsError
from symdims._ops.axis_maps import Factor
from symdims._rewriter.plan import Operand
from symdims._transforms.mask_proof import PaddingMask

if TYPE_CHECKING:
    from symdims._transforms.stream.step import StepBuilder


class Clock(NamedTuple):
    """Two formulas of the streamed dim give a tensor's rate and its delay.

    Behind a Conv with a kernel of 5 and pads of 2, the clock is `Clock(seq, Max(seq - 2, 0))`.
    """

    length: Dim  # The positions that the tensor has if the input ends after `seq` positions.
    ready: Dim  # Those that are final by then if more input follows. It holds for any `seq >= 1`.


class TimeAxis(NamedTuple):
    """An axis that runs along the streamed dim. It may be a part of one, as in `[batch*seq, 8]`."""

    factor: Factor
    ready: Dim

    @property
    def clock(self) -> Clock:
        return Clock(self.factor.size, self.ready)


@dataclass(frozen=True)
class Timeline:
    """This says how a tensor depends on the streamed dim.

    With one axis, no position changes once its clock has made it final. Attention's scores and masks
    have two. With none, the tensor sums up all input so far, as its last position does.
    """

    axes: tuple[TimeAxis, ...]
    # It depends on positions and on no streamed input, so any part of it is computed without a state.
    is_positional: bool = False
    # At the positions that this mask hides, the step's numbers may differ from the original's.
    padding: PaddingMask | None = None


class Span(NamedTuple):
    """The positions that `clock` makes final in this call, of which there may be none."""

    clock: Clock
    with_past: bool = False  # All earlier positions are included.


Spans: TypeAlias = tuple[Span, ...]  # There is one for each axis of a timeline.


class Recipe(NamedTuple):
    """A rule's answer has a timeline for each result of the node, and the way to compute them.

    `build` is called once, with the span of the result's own clock. Only a result that is positional
    or has two time axes is asked for other spans too.
    """

    timelines: Sequence[Timeline]
    build: Callable[[StepBuilder, Spans], Sequence[Operand]]


class NotStreamable(SymdimsError):
    """A node looks at the future or at the total length, or is not proved not to."""

    def __init__(self, node: ir.Node, reason: str) -> None:
        name = node.name
        if not name or name.startswith("symdims/"):  # A simplification keeps the name of the result.
            name = node.outputs[0].name
        super().__init__(f"{node.op_type} {name!r} {reason}")
        self.node = node
