"""This module makes plausible inputs of given sizes.

Each input's role is guessed from its name and from the operators that read it. A wrong guess costs
a run, and never a wrong verdict.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Expr
from symdims._inference.declared import is_sequence
from symdims._inference.result import Inference
from symdims._ops import MOVES
from symdims._sizes.search import Candidate
from symdims._sizes.solver import Sizes, size_at
from symdims._sizes.wishes import DimKind, Wishes, is_mask
from symdims._verify.inputs.feeds import Feed
from symdims._verify.inputs.input_space import InputSpace, shape_at
from symdims._verify.result import Unverifiable

_MAX_SETTINGS = 4  # A float input of so few elements is a setting, such as a temperature, and not data.
_EMBEDDING_SCALE = 0.25  # One row of a fixed width tends to have small elements, and a model may overflow on others.
_MASKED = -1e4
_SAMPLE_RATES = (16000, 8000)
_SEQUENCE_LENGTH = 3


class Role(Enum):
    MASK = auto()
    BIAS = auto()  # A mask that is added to the scores.
    POSITIONS = auto()
    LENGTHS = auto()
    TOTAL_LENGTH = auto()
    LAST_POSITION = auto()
    SAMPLE_RATE = auto()
    DATA = auto()


_INTEGER_NAMES = {
    Role.LAST_POSITION: "seqlens_k",
    Role.TOTAL_LENGTH: "total.*len",
    Role.LENGTHS: r"len(gth)?s?(\b|_)",
    Role.POSITIONS: r"position|(\b|_)pos(\b|_)",
    Role.SAMPLE_RATE: r"^sr$|sampl.*rate",
}
_OPERANDS = {("GroupQueryAttention", 5): Role.LAST_POSITION, ("GroupQueryAttention", 6): Role.TOTAL_LENGTH}
_KEEP_VALUES = {*MOVES, "Cast"}
_MIX_VALUES = {"Add", "Concat", "Where"}
# By operator and the position of its indices: the position of the table.
_LOOKUPS = {("Gather", 1): 0, ("GatherElements", 1): 0, ("GatherBlockQuantized", 1): 0, ("ScatterElements", 1): 0}
_LOOKUPS |= {("EmbedLayerNormalization", 0): 2, ("EmbedLayerNormalization", 1): 4, ("EmbedLayerNormalization", 8): 3}


def keeps_values(node: ir.Node) -> bool:
    """True if each element of the result is one of the first operand."""
    return node.op_type in _KEEP_VALUES


def role_of(value: ir.Value) -> Role:
    uses = [(node.op_type, index) for node, index in _uses(value, set())]
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    if is_mask(value):
        return Role.BIAS if is_float and any(op_type == "Add" for op_type, _ in uses) else Role.MASK
    if value.dtype is None or not value.dtype.is_integer():
        return Role.DATA
    for use in uses:
        if use in _OPERANDS:
            return _OPERANDS[use]
    for role, pattern in _INTEGER_NAMES.items():
        if re.search(pattern, (value.name or "").lower()):
            return role
    return Role.DATA


def tables_indexed_by(value: ir.Value, shapes: Inference) -> list[int | Expr]:
    """Return the length of each table in which the elements of `value` are looked up."""
    lengths = []
    for node, index in _uses(value, _MIX_VALUES):
        position = _LOOKUPS.get((node.op_type, index), len(node.inputs))
        for table in filter(None, node.inputs[position : position + 1]):
            dims, axis = shapes[table].shape or (), node.attributes.get_int("axis", 0)
            if -len(dims) <= axis < len(dims):
                lengths.append(dims[axis])
    return lengths


def _uses(value: ir.Value, also_through: set[str]) -> Iterator[tuple[ir.Node, int]]:
    """Yield the uses of `value` and of its rearranged copies."""
    pending, seen = [value], set()
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            if node not in seen and (node.op_type in also_through or (node.op_type in _KEEP_VALUES and index == 0)):
                seen.add(node)
                pending += node.outputs


class Scenario(NamedTuple):
    """The sizes and the kind of values for one ordinary run."""

    wishes: Wishes
    padding: Literal["left", "right", None]
    scale: float = 1.0  # Small activations show a wrong epsilon, and large ones a lost clamp.
    positive: bool = False  # Some models take a root or a logarithm of an input.


PADDED = Scenario(Wishes((2, 4), (5, 11, 13, 17), (7, 9), (67, 83, 45, 39)), "right")
UNPADDED = Scenario(Wishes((1,), (1,), (12,), (64, 96, 32, 48)), None, positive=True)
SCENARIOS = (
    PADDED,
    Scenario(Wishes((3, 2), (19, 9, 7, 4), (6, 5), (131, 97, 71, 59)), "left", scale=0.01),
    UNPADDED,
    Scenario(Wishes((5, 3), (3, 2, 4, 6), (0,), (48, 32, 40, 56)), "left", scale=4.0),
    # This one is longer than a local attention window.
    Scenario(Wishes((1, 3), (134, 1, 21, 8), (0,), (160, 128, 80, 64)), "right", scale=0.01),
    Scenario(Wishes((2, 1), (1, 6, 10, 3), (3, 1), (33, 57, 65, 41), spare=2), "left", positive=True),
)


class Values:
    def __init__(self, space: InputSpace) -> None:
        for value, dims in space.inputs.items():
            if dims is None or value.dtype is None:
                raise Unverifiable(f"input {value.name!r} has no declared shape, so give inputs of your own")
        self._space, self._kinds = space, space.search.kinds
        self._roles = {value: role_of(value) for value in space.inputs}
        self._tables = {value: tables_indexed_by(value, space.shapes) for value in space.inputs}
        self._masks = [value for value, role in self._roles.items() if role in (Role.MASK, Role.BIAS)]
        self._flags = [value for value in space.inputs if value.dtype is ir.DataType.BOOL]

    def feed(self, candidate: Candidate, scenario: Scenario) -> Feed:
        sizes, integers = candidate.sizes, candidate.fallback.integers
        rng = np.random.default_rng(SCENARIOS.index(scenario))
        feed: Feed = {}
        for value, dims in self._space.inputs.items():
            assert value.name is not None and value.dtype is not None and dims is not None
            shape = shape_at(dims, sizes)
            arrays = []
            for _ in range(_SEQUENCE_LENGTH if is_sequence(value.type) else 1):
                elements = self._elements(value, shape, sizes, scenario, integers, rng)
                arrays.append(np.array(np.broadcast_to(elements, shape).astype(value.dtype.numpy()), order="C"))
            feed[value.name] = arrays if is_sequence(value.type) else arrays[0]
        return feed

    def _elements(
        self,
        value: ir.Value,
        shape: tuple[int, ...],
        sizes: Sizes,
        scenario: Scenario,
        integers: int | None,
        rng: np.random.Generator,
    ) -> Any:
        """Make up the elements of one input, by its role and dtype. Indices stay inside the tables that they read."""
        assert value.dtype is not None
        role, number = self._roles[value], SCENARIOS.index(scenario)
        if value.dtype is ir.DataType.STRING:
            return rng.choice(["a", "b", "the cat"], shape)
        if value in self._masks and shape:
            mask = _mask(shape, scenario, self._masks.index(value))
            return mask if role is Role.MASK else np.where(mask, 0, _MASKED)
        if value.dtype is ir.DataType.BOOL:
            is_flag = math.prod(shape) == 1
            return (number >> self._flags.index(value) % 3) % 2 == 0 if is_flag else rng.random(shape) < 0.7
        if not value.dtype.is_integer():
            return _floats(shape, scenario, rng, is_fixed=value.shape is not None and value.shape.is_static())
        if role is Role.SAMPLE_RATE:
            return _SAMPLE_RATES[number % 2 if integers is None else integers]
        rows = min(filter(None, (size_at(length, sizes) for length in self._tables[value])), default=None)
        if role is not Role.DATA and integers is None:
            counts = self._counts(role, shape, sizes, rng)
            return counts % rows if rows else counts
        if integers is not None:
            return integers
        if rows or value.dtype.bitwidth == 8:
            end = min(rows or 256, int(value.dtype.max) + 1)
            indices = np.array(rng.integers(0, end, shape))
            if scenario is SCENARIOS[-1]:  # Chance would not find a table that has lost its last rows.
                indices.flat[:1] = end - 1
            return indices
        return rng.integers(0, 2, shape) if len(shape) > 1 else rng.integers(1, 5, shape)

    def _counts(self, role: Role, shape: tuple[int, ...], sizes: Sizes, rng: np.random.Generator) -> Any:
        """Return positions and lengths that agree with the sizes of the other inputs."""
        past = next((sizes[name] for name in self._kinds.named(DimKind.CACHE)), 0)
        length = next((sizes[name] for name in self._kinds.named(DimKind.LENGTH)), 1)
        if role is Role.POSITIONS and len(shape) > 1:
            # Rows differ, as they do under padding, so that a rewrite cannot get by with the first.
            return np.maximum(past + np.arange(shape[-1]) - np.arange(shape[-2])[:, None], 0)
        if role is Role.POSITIONS:
            return past + np.arange(shape[0]) if shape else past
        if role is Role.LENGTHS:
            lengths = rng.integers((length + 1) // 2, length + 1, shape)
            lengths.flat[:1] = length
            return lengths
        return past + length - (role is Role.LAST_POSITION)


def _floats(shape: tuple[int, ...], scenario: Scenario, rng: np.random.Generator, is_fixed: bool) -> NDArray[Any]:
    if is_fixed and math.prod(shape) <= _MAX_SETTINGS and scenario.scale >= 1:
        return rng.uniform(0.5, 1.5, shape)
    is_embedding = is_fixed and len(shape) > 1 and math.prod(shape) == shape[-1]
    scale = scenario.scale * (_EMBEDDING_SCALE if is_embedding else 1)
    return rng.random(shape, np.float32) if scenario.positive else rng.standard_normal(shape, np.float32) * scale


def _mask(shape: tuple[int, ...], scenario: Scenario, number: int) -> NDArray[np.bool_]:
    """Make a mask that is true where a token counts. Rows and masks differ in padding; each row keeps a token."""
    width, rows = shape[-1], math.prod(shape[:-1])
    padded = (np.arange(rows) + number + 1) % 3 * max(width // 4, 1) if scenario.padding else np.zeros(rows, int)
    mask = np.arange(width) < np.maximum(width - padded, 1)[:, None]
    return (mask[:, ::-1] if scenario.padding == "left" else mask).reshape(shape)
