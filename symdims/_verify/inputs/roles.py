"""This module guesses what each input is for. A wrong guess costs a run, and never a wrong verdict."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto

import onnx_ir as ir

from symdims._algebra.expr import Expr
from symdims._inference.ops.layout import MOVES
from symdims._inference.result import Inference
from symdims._sizes.wishes import is_mask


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
    """Whether each element of the result is one of the first operand."""
    return node.op_type in _KEEP_VALUES


def role_of(value: ir.Value) -> Role:
    uses = [(node.op_type, index) for node, index in _uses(value, set())]
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    if is_mask(value):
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
