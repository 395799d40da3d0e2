"""Numbers that fit any size, so that no shape gives them away, and yet were likely computed from the exported one."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import equals
from symdims._dynamic.findings import MAX_SIZES, SMALL
from symdims._dynamic.sketch import Refused, labels_of, title
from symdims._dynamic.targets import INDEXING
from symdims._dynamic.walk import Walk
from symdims._inference.axes import AxisMap
from symdims._rewriting.site import operand, producer

_COMPARISONS = ("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Clip", "Where")
_KEEP_SCALE = (*_ARITHMETIC, "Abs", "Neg", "Floor", "Ceil", "Sqrt", "Cast", "Concat", "Slice", "Split", "Gather")
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "CumSum", "MatMul", "Gemm", "Einsum")
_SEARCHES = ("ArgMax", "ArgMin", "TopK", "NonZero")
_TAKE_LENGTH = {"TopK": 1, "Trilu": 1, "RNN": 4, "GRU": 4, "LSTM": 4}
_MOST_BINS = 8  # of an adaptive pool


def _suspected(constant: ir.Value, node: ir.Node) -> Refused:
    return Refused(f"{title(constant)} of {title(node)} may have been computed from the exported size")


class Suspects:
    """A length is harmless as a factor of features, but not beside positions, or beside a sum over them."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._counts: set[ir.Value] = set()  # positions along a free axis, and sums over one
        self._scaled: dict[ir.Value, Refused] = {}  # values that have met a constant that spells a length
        self._repeated: dict[ir.Value, tuple[int, Refused]] = {}  # to a fixed size that equals a length
        self._computed: set[ir.Value] = set(walk.old.editor.model.graph.inputs)

    def check(self, node: ir.Node, *, has_range: bool) -> None:
        walk, inputs = self._walk, [x for x in node.inputs if x is not None]
        axes = walk.old.editor.inferred.axis_map(node)
        read = inputs[:1] if node.op_type in INDEXING else inputs
        counts = has_range or not self._counts.isdisjoint(read)
        scaled = next((self._scaled[x] for x in read if x in self._scaled), None)
        if node.op_type in (*_ARITHMETIC, *_COMPARISONS):
            scaled = self._check_numbers(node, counts) or scaled
        if node.op_type in INDEXING:
            self._check_indices(node)
        if any(walk.found.is_free(dim) for x in (*inputs, *node.outputs) for dim in walk.dims(x)):
            self._check_lengths(node, [_TAKE_LENGTH.get(node.op_type, 0)] if axes else range(len(node.inputs)))
            self._check_window(node)
        if node.op_type in _KEEP_SCALE or (axes is not None and axes.terms.moves):
            self._counts.update(node.outputs if counts else ())
            self._scaled.update(dict.fromkeys(node.outputs, scaled) if scaled else {})
        elif node.op_type in (*_SUMS, *_SEARCHES, "Range") and self._mixes_free_axis(node, axes):
            if scaled and node.op_type in _SUMS:
                raise scaled
            self._counts.add(node.outputs[-1])
        self._follow_repeats(node, inputs)
        if not self._computed.isdisjoint(inputs):
            self._computed.update(node.outputs)

    def check_output(self, value: ir.Value) -> None:
        if value in self._repeated:
            raise self._repeated[value][1]

    def _follow_repeats(self, node: ir.Node, inputs: list[ir.Value]) -> None:
        """Unless a free axis settles it, nothing tells a fixed number of repeats from one for each position."""
        walk, found = self._walk, next((self._repeated[x] for x in inputs if x in self._repeated), None)
        if node.op_type in ("Expand", "Tile"):
            before, after = walk.old_dims(inputs[0]), walk.dims(node.outputs[0])
            for own, dim in zip((1,) * (len(after) - len(before)) + before, after):
                if own == 1 and isinstance(dim, int) and dim > SMALL and dim in walk.found.lengths:
                    found = dim, _suspected(inputs[1], node)
        self._repeated.update((y, found) for y in node.outputs if found and found[0] in walk.dims(y))

    def _mixes_free_axis(self, node: ir.Node, axes: AxisMap | None) -> bool:
        walk = self._walk
        dims = walk.dims(node.outputs[0]) if node.op_type == "Range" else walk.operand_dims(node, 0)
        labels = labels_of(axes.terms.inputs if axes else (), 0, len(dims))
        return any(
            walk.found.is_free(dim) and not (axes and label in axes.outputs[0]) for dim, label in zip(dims, labels)
        )

    def _check_numbers(self, node: ir.Node, counts: bool) -> Refused | None:
        """Returns the refusal that is due if the result is summed over a free axis, or indexes one."""
        walk, due = self._walk, None
        for index, x in enumerate(node.inputs):
            if x is None or (node, index) in walk.found.constants or not walk.old[x].is_small:
                continue
            if (array := walk.array(x)) is None:
                continue
            numbers = set(array.ravel().tolist())
            is_extent = (
                array.size <= MAX_SIZES and len(numbers) > 1 and numbers <= walk.found.lengths
            )  # [width, height]
            if (is_extent and not self._computed.isdisjoint(node.inputs)) or (counts and walk.found.spells_size(array)):
                raise _suspected(x, node)
            is_offset = array.dtype.kind == "i" and not numbers.isdisjoint(walk.found.lengths - {1})
            if is_offset or (node.op_type in ("Mul", "Div") and walk.found.spells_size(array)):
                due = _suspected(x, node)
        return due

    def _check_indices(self, node: ir.Node) -> None:
        walk, indices = self._walk, operand(node, 1)
        dims = walk.operand_dims(node, 0)
        first = node.attributes.get_int("axis", node.attributes.get_int("batch_dims", 0)) % max(len(dims), 1)
        depth = walk.old_dims(indices)[-1] if node.op_type.endswith("ND") and walk.old_dims(indices) else 1
        if not any(map(walk.found.is_free, dims[first : first + depth] if isinstance(depth, int) else dims)):
            return
        if indices in self._scaled:
            raise self._scaled[indices]
        if indices not in self._computed and indices not in self._counts and walk.array(indices) is None:
            raise _suspected(indices, node)

    def _check_lengths(self, node: ir.Node, indices: Iterable[int]) -> None:
        """Such as a TopK of all positions, or the lengths of a recurrence."""
        walk, offsets = self._walk, (-1, 0, 1) if node.op_type == "Trilu" else (0,)
        near = {size + more for size in walk.found.lengths for more in offsets}
        for x in (node.inputs[index] for index in indices if 0 < index < len(node.inputs)):
            if x is not None and walk.old[x].ints and (array := walk.array(x)) is not None and array.ndim < 2:
                if any(number > 1 and number in near for number in np.abs(array).ravel().tolist()):
                    raise _suspected(x, node)

    def _check_window(self, node: ir.Node) -> None:
        walk, attributes = self._walk, node.attributes
        if "output_shape" in attributes:
            raise Refused(f"{title(node)} spells the size of its result")
        kernel = attributes.get_ints("kernel_shape") or ()
        if not (strides := attributes.get_ints("strides") or [1] * len(kernel)) or "Transpose" in node.op_type:
            return
        source, rank = operand(node, 0), len(strides)
        pads = list(attributes.get_ints("pads") or [0] * 2 * rank)
        extra = [after - before for before, after in zip(pads, pads[rank:])]
        pad = producer(source, "Pad")
        amounts = None if pad is None else pad.attributes.get_ints("pads") or walk[operand(pad, 1)].ints
        if amounts and len(amounts) == 2 * (rank + 2):
            extra = [own + amounts[rank + 4 + axis] - amounts[2 + axis] for axis, own in enumerate(extra)]
        for axis, (dim, stride) in enumerate(zip(walk.dims(source)[2:], strides)):
            if not walk.found.is_free(dim) or not isinstance(size := walk.found.size(dim), int):
                continue
            if stride > 1 and extra[axis] > 0:  # "same" padding, worked out for this remainder
                walk.assume(equals(dim % stride, size % stride))
            width = kernel[axis] if "Pool" in node.op_type and not any(pads) else 0
            is_adaptive = width >= stride > SMALL and size <= _MOST_BINS * width and (size - width) % stride == 0
            if width == size or is_adaptive:
                raise Refused(f"the window of {title(node)} may have been computed from the exported size")
