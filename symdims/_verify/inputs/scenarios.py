"""The sizes to try, and what to fall back on if the original rejects them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple

from symdims._algebra.expr import symbol
from symdims._verify.inputs.roles import Axis
from symdims._verify.inputs.space import Sizes, Space


class Scenario(NamedTuple):
    """One run. The dims of a kind take its sizes in turn."""

    batch: tuple[int, ...]
    lengths: tuple[int, ...]
    cache: tuple[int, ...]
    pixels: tuple[int, ...]
    padding: Literal["left", "right", None]
    scale: float = 1.0  # Small activations show a wrong epsilon, and large ones a lost clamp.
    positive: bool = False  # For the models that take a root or a logarithm of an input.
    spare: int = 0  # By how much a mask is longer than it needs to be.


SCENARIOS = (
    Scenario((2, 4), (5, 11, 13, 17), (7, 9), (67, 83, 45, 39), "right"),
    Scenario((3, 2), (19, 9, 7, 4), (6, 5), (131, 97, 71, 59), "left", scale=0.01),
    Scenario((1,), (1,), (12,), (64, 96, 32, 48), None, positive=True),
    Scenario((5, 3), (3, 2, 4, 6), (0,), (48, 32, 40, 56), "left", scale=4.0),
    Scenario((1, 3), (134, 1, 21, 8), (0,), (160, 128, 80, 64), "right", scale=0.01),  # Longer than a local window.
    Scenario((2, 1), (1, 6, 10, 3), (3, 1), (33, 57, 65, 41), "left", positive=True, spare=2),
)


class Ties(Enum):
    """Which dims are given one size, in case the model needs that and the facts do not say so."""

    NONE = auto()
    KIND = auto()
    INNER = auto()  # Every dim but an input's last is a batch, as in a recurrent state.
    ALL = auto()


class Fallback(NamedTuple):
    ties: Ties = Ties.NONE
    length: int | None = None  # A customary size for every length and image side.
    single: bool = False  # Batch 1.
    integers: int | None = None  # The value of every integer that has no known role.


_CUSTOMARY = (16, 64, 224, 256, 512, 384, 640, 1024, 16000)
FALLBACKS = (
    Fallback(),
    *(Fallback(ties) for ties in (Ties.KIND, Ties.INNER)),
    *(Fallback(Ties.KIND, integers=integers) for integers in (1, 0)),
    Fallback(Ties.KIND, single=True),
    Fallback(Ties.ALL),
    *(Fallback(ties, length) for length in _CUSTOMARY for ties in (Ties.KIND, Ties.INNER)),
    *(Fallback(Ties.INNER, length, single=True) for length in (1, *_CUSTOMARY)),
)


def wished_sizes(space: Space, kinds: Mapping[str, Axis], scenario: Scenario, fallback: Fallback) -> Sizes:
    last = {dims[-1] for dims in space.inputs.values() if dims}
    options = {Axis.BATCH: (1,) if fallback.single else scenario.batch, Axis.CACHE: scenario.cache}
    options[Axis.PIXELS] = (fallback.length,) if fallback.length else scenario.pixels
    options[Axis.LENGTH] = (fallback.length,) if fallback.length else scenario.lengths
    spare = scenario.spare if fallback.ties is Ties.NONE else 0
    options[Axis.TOTAL] = (options[Axis.CACHE][0] + options[Axis.LENGTH][0] + spare,)
    seen: Counter[Axis] = Counter()
    wishes = {}
    for name, kind in kinds.items():
        if kind is Axis.WIDTH:
            wishes[name] = space.suggested[name]
            continue
        if fallback.ties is Ties.ALL:
            kind = Axis.LENGTH
        elif fallback.ties is Ties.INNER and kind is Axis.LENGTH and symbol(name) not in last:
            kind = Axis.BATCH
        wishes[name] = options[kind][seen[kind] % len(options[kind])]
        seen[kind] += fallback.ties is Ties.NONE
    return wishes
