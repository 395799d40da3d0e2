"""These are the rules of sequences and optionals."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, Expr, ceil_div, total
from symdims._ops import layout
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, FLAG, Trait, form, rule
from symdims._ops.slicing import pieces
from symdims._ops.tensor import UNKNOWN, VARIES, DataType, Info, Tensor, TensorSequence, Unknown

_MAX_ITEMS = 256


def merged(tensors: Iterable[Tensor | None], same: Callable[[Dim, Dim], bool]) -> Tensor | None:
    """Return what `tensors` have in common. None stands for no tensor at all."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not present:
        return None
    if any(tensor.shape is None or len(tensor.shape) != present[0].rank for tensor in present):
        return Tensor(present[0].dtype)

    def common(column: tuple[Dim, ...]) -> Dim | Unknown:
        is_fixed = not any(isinstance(dim, Unknown) for dim in column)
        return column[0] if is_fixed and all(same(column[0], other) for other in column[1:]) else VARIES

    return present[0].with_dims(map(common, zip(*(tensor.dims for tensor in present))))


def _of_items(op: Op, dtype: DataType | None, items: list[Tensor]) -> TensorSequence:
    listed = tuple(items) if len(items) <= _MAX_ITEMS else None
    return TensorSequence(dtype, len(items), merged(items, op.table.equal), listed)


def _as_sequence(info: Info) -> TensorSequence:
    return info if isinstance(info, TensorSequence) else TensorSequence(info.dtype, None, Tensor(info.dtype))


def _any_item(sequence: TensorSequence) -> Tensor:
    """Return what holds of an item whose position is not known."""
    common = sequence.common or Tensor(sequence.dtype)
    if common.shape is None:
        return common
    return common.with_dims(Unknown() if dim is VARIES else dim for dim in common.open_dims)


def _position(sequence: TensorSequence, position: Tensor | None, default: int) -> int | None:
    """Return the index counted from the front, if it and the items are known."""
    index = default if position is None else position.fill
    if sequence.items is None or not isinstance(index, int):
        return None
    if not -len(sequence.items) <= index <= len(sequence.items):
        raise Invalid(f"position {index} is outside a sequence of {len(sequence.items)}")
    return index + len(sequence.items) if index < 0 else index


@rule("SequenceEmpty", known=form(0, dtype=ANY), traits=Trait.NO_MACS)
def sequence_empty(op: Op) -> TensorSequence:
    return _of_items(op, DataType(op.attr("dtype", DataType.FLOAT)), [])


@rule("SequenceConstruct", known=form(ANY), traits=Trait.NO_MACS)
def sequence_construct(op: Op, *items: Tensor) -> TensorSequence:
    return _of_items(op, items[0].dtype, list(items))


@rule("SequenceInsert", known=form(3), traits=Trait.NO_MACS)
def sequence_insert(op: Op, info: Info, item: Tensor, position: Tensor | None) -> TensorSequence:
    old = _as_sequence(info)
    index = _position(old, position, len(old.items or ()))
    if index is not None and old.items is not None:
        return _of_items(op, item.dtype, [*old.items[:index], item, *old.items[index:]])
    length = None if old.length is None else old.length + 1
    return TensorSequence(item.dtype, length, merged([old.common, item], op.table.equal))


@rule("SequenceErase", traits=Trait.NO_MACS)
def sequence_erase(op: Op, info: Info, position: Tensor | None) -> TensorSequence:
    old = _as_sequence(info)
    index = _position(old, position, -1)
    if index is not None and old.items is not None:
        return _of_items(op, old.dtype, [*old.items[:index], *old.items[index + 1 :]])
    return TensorSequence(old.dtype, None if old.length is None else old.length - 1, old.common)


@rule("SequenceAt", traits=Trait.NO_MACS)
def sequence_at(op: Op, info: Info, position: Tensor) -> Tensor:
    sequence = _as_sequence(info)
    index = _position(sequence, position, 0)
    if index is not None and sequence.items is not None:
        return sequence.items[index]
    item = _any_item(sequence)
    if sequence.chunks is not None and isinstance(position.fill, int | Expr) and sequence.length is not None:
        axis, chunk, whole = sequence.chunks
        wraps = op.table.decide(at_least(-1, position.fill))
        if wraps is not None:
            number = position.fill + sequence.length if wraps else position.fill
            op.require_at_least(number, 0)
            op.require_at_least(sequence.length - 1, number)
            return item.with_dims(item.dims_with(axis, op.min(chunk, whole - number * chunk)))
    return item


@rule("SequenceLength", traits=Trait.NO_MACS)
def sequence_length(op: Op, info: Info) -> Tensor:
    return Tensor(DataType.INT64, ()).filled(_as_sequence(info).length)


@rule("SplitToSequence", known=form(axis=ANY, keepdims=FLAG), traits=Trait.NO_MACS)
def split_to_sequence(op: Op, x: Tensor, split: Tensor | None) -> TensorSequence:
    axis = op.axis(x)
    before, length, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    if split is None:
        dims = before + (1,) * op.attr("keepdims", 1) + after
        if isinstance(length, int) and length <= _MAX_ITEMS:
            return _of_items(op, x.dtype, [item.rearranged(dims) for item in pieces(x, axis, [1] * length)])
        return TensorSequence(x.dtype, length, x.with_dims(dims))
    if not split.rank and not op.attr("keepdims", 1):  # ONNX Runtime drops the axis then; the spec keeps it
        return TensorSequence(x.dtype, None, Tensor(x.dtype))
    varying = x.with_dims([*before, VARIES, *after])
    if split.symbolic_ints is None:
        return TensorSequence(x.dtype, split.dims[0] if split.rank else None, varying)
    if split.rank:
        for size in split.symbolic_ints:
            op.require_at_least(size, 0)
        op.equal(length, total(split.symbolic_ints))
        return _of_items(op, x.dtype, pieces(x, axis, split.symbolic_ints))
    (chunk,) = split.symbolic_ints
    op.require_at_least(chunk, 1)
    count = op.table.simplify(ceil_div(length, chunk))
    if isinstance(count, int) and count <= _MAX_ITEMS:
        sizes = [op.min(chunk, length - index * chunk) for index in range(count)]
        return _of_items(op, x.dtype, pieces(x, axis, sizes))
    common = varying
    if op.table.equal(length % chunk, 0):
        common = x.with_dims([*before, chunk, *after])
    return TensorSequence(x.dtype, count, common, chunks=(axis, chunk, length))


@rule("ConcatFromSequence", known=form(1, axis=ANY, new_axis=FLAG), traits=Trait.NO_MACS)
def concat_from_sequence(op: Op, info: Info) -> Tensor:
    sequence = _as_sequence(info)
    if sequence.length is not None:
        op.require_at_least(sequence.length, 1)
    stacks = op.attr("new_axis", 0)
    if sequence.items and not stacks:
        return layout.concat(op, *sequence.items)
    if sequence.items and all(item.shape is not None for item in sequence.items):
        axis = op.axis(sequence.items[0].rank + 1)
        return layout.concat(op, *(x.rearranged([*x.dims[:axis], 1, *x.dims[axis:]]) for x in sequence.items))
    dims: list[Dim | Unknown] = list(_any_item(sequence).dims)
    axis = op.axis(len(dims) + stacks)
    each = 1 if stacks else dims.pop(axis)
    if sequence.chunks is not None and sequence.chunks[0] == axis and not stacks:
        dims.insert(axis, sequence.chunks[2])
    elif sequence.length is None or isinstance(each, Unknown):
        dims.insert(axis, Unknown())
    else:
        dims.insert(axis, sequence.length * each)
    return Tensor(sequence.dtype).with_dims(dims)


@rule("Optional", "OptionalGetElement", traits=Trait.NO_MACS)
def optional(op: Op, content: Info | None) -> Info:
    if content is not None:
        return content
    declared = op.attr("type")
    return declared if isinstance(declared, Tensor) else UNKNOWN


@rule("OptionalHasElement", traits=Trait.NO_MACS)
def optional_has_element(op: Op) -> Tensor:
    return Tensor(DataType.BOOL, ())
