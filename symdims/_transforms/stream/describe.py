"""Write down what the caller of a streamed model must know."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from symdims._algebra.condition import at_least, show_condition
from symdims._algebra.parser import names_in_conditions
from symdims._inference.facts import Basis
from symdims._ops.axis_maps import locate
from symdims._sizes.constraints import simplest_constraints
from symdims._transforms.records.stream import StreamRecord
from symdims._transforms.stream.attention import padding_token
from symdims._transforms.stream.reach import Reach
from symdims._transforms.stream.step import State

_LONG = 2**20 * 3**2 * 5**2 * 7  # This length is far from the start, and usual strides divide it.


def record_of(reach: Reach, states: Sequence[State], *, looks_ahead: bool) -> StreamRecord:
    padding = None
    padded = {}
    for value in reach.outputs:
        timeline = reach.timelines.get(value)
        if timeline is None or timeline.padding is None:
            continue
        mask = timeline.padding
        source, number = padding_token(reach, mask.value) or (mask.value, mask.padding)
        padding = (source.name or "", number)
        rows = reach.rows.get(value)
        place = rows and locate(reach.facts.dims(value), rows)
        padded[value.name or ""] = place[0] if place else None
    return StreamRecord(
        dim=reach.name,
        inputs={value.name or "": axis for value, axis in reach.inputs.items()},
        output_axes={value.name or "": axis for value, axis in reach.outputs.items()},
        state=tuple(state.name for state in states),
        looks_ahead=looks_ahead,
        look_ahead=look_ahead(reach),
        constraints=tuple(constraints_on_total(reach)),
        padding=padding,
        padded_outputs=padded,
    )


def look_ahead(reach: Reach) -> int:
    """Return how many more input positions it takes until all outputs for the input so far are final."""
    clocks = [axis.clock for value in reach.outputs if value in reach.timelines for axis in reach.timelines[value].axes]

    def is_enough(more: int) -> bool:
        waiting = [reach.at(length, _LONG) - reach.at(ready, _LONG + more) for length, ready in clocks]
        return all(reach.facts.table.at_least(0, each) for each in waiting)

    return bisect.bisect_left(range(_LONG), True, key=is_enough)


def constraints_on_total(reach: Reach) -> list[str]:
    """Return what the original demands of the dim, and what was assumed of it."""
    inferred = reach.facts.inferred
    texts = [each.condition for each in simplest_constraints(inferred.facts, inferred.input_dims)]
    texts += [text for basis, text in inferred.metadata.assumptions if basis is Basis.USER]
    trivial = show_condition((at_least(reach.dim, 1),))
    return [text for text in dict.fromkeys(texts) if speaks_of(reach, text) and text != trivial]


def speaks_of(reach: Reach, condition: str) -> bool:
    """Return whether a condition names the streamed dim."""
    return reach.name in (names_in_conditions(condition, reach.facts.inferred.input_dims) or ())
