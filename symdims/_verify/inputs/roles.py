"""Guess what each input and each input dim is for. A wrong guess costs a run, never a wrong verdict."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto

import onnx_ir as ir

from symdims._algebra.expr import Expr
from symdims._inference.ops.layout import MOVES
from symdims._inference.result import Inference
from symdims._verify.inputs.space import Space


class Axis(Enum):
    BATCH = auto()
    CACHE = auto()
    TOTAL = auto()  # A mask's length: the cache and the new tokens together.
    WIDTH = auto()  # The head size of a cache, where it is a name and the model shows what it has to be.
    PIXELS = auto()
    LENGTH = auto()


class Role(Enum):
    MASK = auto()
    BIAS = auto()  # A mask that is added to the scores.
    POSITIONS = auto()
    LENGTHS = auto()
    TOTAL_LENGTH = auto()
    LAST_POSITION = auto()
    SAMPLE_RATE = auto()
    DATA = auto()


_CACHE = re.compile("past|cache", re.IGNORECASE)
_ENCODER = re.compile(r"(\b|_)enc|encoder", re.IGNORECASE)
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


def axis_kinds(space: Space) -> dict[str, Axis]:
    """The kind of each input dim, judged by the first input that has it; masks are asked last."""
    kinds: dict[str, Axis] = {}
    for value in sorted(space.inputs, key=_is_mask):
        dims = space.inputs[value] or ()
        for axis, dim in enumerate(dims):
            if isinstance(dim, Expr) and dim.atom is not None and dim.atom.name in space.names:
                kind = _axis_kind(value, dim.atom.name, axis, len(dims))
                if kind is Axis.LENGTH and _is_mask(value) and Axis.CACHE in kinds.values():
                    kind = Axis.TOTAL
                if kind is Axis.CACHE and axis == len(dims) - 1 and dim.atom.name in space.suggested:
                    kind = Axis.WIDTH
                kinds.setdefault(dim.atom.name, kind)
    return {name: kinds.get(name, Axis.LENGTH) for name in space.names}


def _axis_kind(value: ir.Value, name: str, axis: int, rank: int) -> Axis:
    if "batch" in name.lower() or (axis == 0 and rank > 1):
        return Axis.BATCH
    if _is_mask(value) or _ENCODER.search(name):  # A cache of the encoder's keys is never empty.
        return Axis.LENGTH
    if _CACHE.search(f"{name} {value.name}") or _is_appended_to(value, axis, rank):
        return Axis.CACHE
    return Axis.PIXELS if rank == 4 and _is_image(value, axis) else Axis.LENGTH


def _is_image(value: ir.Value, axis: int) -> bool:
    assert value.shape is not None
    channels_first = axis >= 2 and isinstance(value.shape[1], int) and not isinstance(value.shape[3], int)
    return channels_first or (axis in (1, 2) and value.shape[3] in (1, 3))


def _is_appended_to(value: ir.Value, axis: int, rank: int) -> bool:
    return any(
        node.op_type == "Concat"
        and index == 0
        and node.inputs[-1] is not value
        and node.attributes.get_int("axis") in (axis, axis - rank)
        for node, index in value.uses()
    )


def _is_mask(value: ir.Value) -> bool:
    return "mask" in (value.name or "").lower()


def keeps_values(node: ir.Node) -> bool:
    """Whether each element of the result is one of the first operand."""
    return node.op_type in _KEEP_VALUES


def role_of(value: ir.Value) -> Role:
    uses = [(node.op_type, index) for node, index in _uses(value, set())]
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    if _is_mask(value):
        return Role.BIAS if is_float and any(op_type == "Add" for op_type, _ in uses) else Role.MASK
    if value.dtype is None or not value.dtype.is_integer():
        return Role.DATA
    by_use = (_OPERANDS[use] for use in uses if use in _OPERANDS)
    by_name = (role for role, pattern in _INTEGER_NAMES.items() if re.search(pattern, (value.name or "").lower()))
    return next(by_use, None) or next(by_name, Role.DATA)


def tables_indexed_by(value: ir.Value, shapes: Inference) -> list[int | Expr]:
    """The length of each table in which the elements of `value` are looked up."""
    lengths = []
    for node, index in _uses(value, _MIX_VALUES):
        position = _LOOKUPS.get((node.op_type, index), len(node.inputs))
        if position < len(node.inputs) and (table := node.inputs[position]) is not None:
            dims, axis = shapes[table].shape or (), node.attributes.get_int("axis", 0)
            if -len(dims) <= axis < len(dims):
                lengths.append(dims[axis])
    return lengths


def _uses(value: ir.Value, also_through: set[str]) -> Iterator[tuple[ir.Node, int]]:
    """The uses of `value` and of its rearranged copies."""
    pending, seen = [value], set()
    while pending:
        for node, index in pending.pop().uses():
            yield node, index
            if node not in seen and (node.op_type in also_through or (node.op_type in _KEEP_VALUES and index == 0)):
                seen.add(node)
                pending += node.outputs
