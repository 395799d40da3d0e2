"""Choose which tensor a state or the once model holds, and in which layout.

Keys and values are held before grouped heads are repeated, as `[batch, heads, positions, size]`.
Attention kernels read that layout as it is, and a caller can reorder the batch for a beam search.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, product
from symdims._graph.walks import reachable
from symdims._ops import REPEATS, RESHAPES
from symdims._ops.axis_maps import Factor, locate
from symdims._rewriter.context import GraphFacts, operand, producer
from symdims._rewriter.matching import known_rank
from symdims._rewriter.permutations import inverse_perm
from symdims._rewriter.plan import Operand, new
from symdims._transforms.stream.reach import Reach
from symdims._transforms.stream.sizes import SizeBuilder

_REARRANGES = (*RESHAPES, "Transpose")
_FUSED = ("Attention", "MultiHeadAttention")
_MULTIPLIES = ("MatMul", "Einsum", *_FUSED)


class Stored(NamedTuple):
    """To be stored, a tensor is reshaped to its parts and then transposed by `perm`.

    Keys of `[4*batch, 8, seq]` have the groups `[[batch, 4], [8], [None]]`, where None stands for the
    positions, and the perm `[0, 1, 3, 2]`.
    """

    stem: str  # The stored tensor is named after this.
    groups: Sequence[Sequence[Dim | None]]  # The parts of each axis of the tensor.
    perm: Sequence[int]

    @property
    def axis(self) -> int:
        """This is the axis of the positions in the stored layout."""
        parts = [part for group in self.groups for part in group]
        return self.perm.index(parts.index(None))

    def parts(self, length: Dim) -> list[Dim]:
        return [part for group in self.groups for part in _with_length(group, length)]

    def dims(self, length: Dim) -> list[Dim]:
        parts = self.parts(length)
        return [parts[axis] for axis in self.perm]

    def arrange(self, sizes: SizeBuilder, x: Operand, length: Dim) -> Operand:
        if any(len(group) != 1 for group in self.groups):
            x = sizes.reshape(x, self.parts(length))
        return new("Transpose", x, perm=list(self.perm))

    def restore(self, sizes: SizeBuilder, x: Operand, length: Dim) -> Operand:
        x = new("Transpose", x, perm=inverse_perm(self.perm))
        if all(len(group) == 1 for group in self.groups):
            return x
        return sizes.reshape(x, [product(_with_length(group, length)) for group in self.groups])


def _with_length(group: Iterable[Dim | None], length: Dim) -> list[Dim]:
    """Return the parts of an axis, with `length` where None marks the streamed one."""
    return [length if part is None else part for part in group]


def is_recomputed(facts: GraphFacts, value: ir.Value) -> bool:
    """Return whether each step computes `value` from its node's first input, which is held in its place."""
    node = producer(value, *REPEATS, *_REARRANGES, "Cast", "Mul", "Div")
    if node is None or node.op_type in REPEATS:
        return node is not None
    source = operand(node, 0)
    if node.op_type in ("Mul", "Div"):  # A fused attention applies the scale itself.
        is_scale = isinstance(facts[operand(node, 1)].fill, float) and facts.same_dims(source, value)
        return is_scale and producer(source, *REPEATS, *_REARRANGES) is not None
    return _is_input_mask(facts, value) or (node.op_type != "Cast" and _is_repeated(source))


def _is_repeated(value: ir.Value) -> bool:
    return producer(_sources(value, *_REARRANGES)[-1], *REPEATS) is not None


def _sources(value: ir.Value, *ops: str) -> list[ir.Value]:
    """Return `value` and the first inputs that lead to it, as long as these operators compute them."""
    chain = [value]
    while node := producer(chain[-1], *ops):
        chain.append(operand(node, 0))
    return chain


def source_input(value: ir.Value) -> ir.Value | None:
    """Return the input of the model that `value` only rearranges or casts, if there is one."""
    source = _sources(value, *_REARRANGES, "Cast")[-1]
    return source if source.is_graph_input() else None


def _is_input_mask(facts: GraphFacts, value: ir.Value) -> bool:
    source = source_input(value)
    return source is not None and known_rank(facts[source]) <= 2


def own_layout(reach: Reach, value: ir.Value, stem: str) -> Stored:
    """Keep the order of a tensor's axes, and give its positions and its batch an axis each."""
    (time,) = reach.timelines[value].axes
    dims = reach.facts.dims(value)
    parts = _split(dims, time.factor, reach.rows.get(value))
    return Stored(stem, _grouped(parts, len(dims)), range(len(parts)))


def cache_layout(reach: Reach, value: ir.Value) -> Stored:
    """Return the layout in which a state holds all earlier positions of `value`."""
    (time,) = reach.timelines[value].axes
    stem = value.name if value.is_graph_input() else role_in_attention(value)
    return heads_first(reach.facts.dims(value), time.factor, reach.rows.get(value), stem or "history")


def heads_first(dims: Sequence[Dim], positions: Factor, rows: Factor | None, stem: str) -> Stored:
    """Order the axes as `[batch, heads, positions, size]`, as far as the tensor has them."""
    parts = _split(dims, positions, rows)
    for part in parts[:0:-1]:
        if part.size == 1 and part.role is None and len(parts) > 4:
            parts.remove(part)
    roles = [part.role for part in parts]
    leading = []
    if "batch" in roles:
        leading.append(roles.index("batch"))
    elif parts[0].size == 1 and roles[0] is None:
        leading.append(0)
    others = [axis for axis, role in enumerate(roles) if role is None and axis not in leading]
    perm = [*leading, *others[:-1], roles.index("positions"), *others[-1:]]
    return Stored(stem, _grouped(parts, len(dims)), perm)


def role_in_attention(value: ir.Value) -> str | None:
    """Return "key" if the next MatMul on `value` leads to a Softmax, and "value" if it does not."""

    def readers(node: ir.Node) -> Sequence[ir.Node]:
        return () if node.op_type in (*_MULTIPLIES, "Softmax", "Shape") else node.successors()

    for node in reachable(value.consumers(), readers):
        if node.op_type == "Softmax":
            return None
        if node.op_type in _FUSED:
            roles = zip(("key", "value"), node.inputs[1:])
            return next((role for role, read in roles if _leads_to(value, read)), None)
        if node.op_type in _MULTIPLIES:
            later = reachable(node.successors(), readers)
            return "key" if any(each.op_type == "Softmax" for each in later) else "value"
    return None


def _leads_to(value: ir.Value, result: ir.Value | None) -> bool:
    return result is not None and value in _sources(result, *REPEATS, *_REARRANGES, "Mul", "Div")


class _Part(NamedTuple):
    axis: int
    size: Dim
    role: str | None = None


def _split(dims: Sequence[Dim], positions: Factor, rows: Factor | None) -> list[_Part]:
    """Split the axes so that the positions and the batch each have one of their own."""
    parts = [_Part(axis, dim) for axis, dim in enumerate(dims)]
    for role, factor in (("positions", positions), ("batch", rows)):
        place = factor and locate([part.size for part in parts], factor)
        if factor is None or place is None or parts[place[0]].role is not None:
            continue
        index, outer, inner = place
        axis = parts[index].axis
        pieces = [_Part(axis, outer), _Part(axis, factor.size, role), _Part(axis, inner)]
        parts[index : index + 1] = [part for part in pieces if part.role or part.size != 1]
    return parts


def _grouped(parts: Sequence[_Part], rank: int) -> list[list[Dim | None]]:
    groups: list[list[Dim | None]] = [[] for _ in range(rank)]
    for part in parts:
        groups[part.axis].append(None if part.role == "positions" else part.size)
    return groups
