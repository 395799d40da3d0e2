"""Refuse the constants that fit any size, and yet may have been computed from the exported one.

No shape gives such a constant away. So the burden of proof lies on the constant: wherever it
stands, a simple function of the sizes is refused unless the graph shows that it is something else.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.condition import equals
from symdims._algebra.expr import Dim, exact_quotient
from symdims._dynamic.formulas import SMALL
from symdims._dynamic.idioms import Idioms
from symdims._dynamic.sketch import Refused, read_by, title
from symdims._dynamic.targets import INDEXING
from symdims._dynamic.walk import Walk
from symdims._graphs import all_nodes
from symdims._rewriting.site import operand, producer

# These operands, as the schemas call them, are no quantities, or are judged by the axis they act on.
_STRUCTURAL = ("axes", "axis", "shape", "starts", "ends", "steps", "split", "pads", "repeats", "sizes", "indices")
_QUANTITY_ATTRIBUTES = ("min", "max", "scale", "spatial_scale", "value")
_COPIES = ("Constant", "Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze")
_REGROUPING = ("Reshape", "Flatten", "Concat", "Split", "Slice", "Pad", "Shape", "DepthToSpace", "SpaceToDepth")
_WINDOWS = ("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool")
_QUANTIZED = ("Quantize", "Dequantize", "QLinear")
_MAX_ELEMENTS = 4096  # A larger constant holds weights.
_MAX_BINS = 8  # An adaptive pool seldom has more.
_MAX_KERNEL = 7  # A padded kernel up to this size may equal a feature map's size by chance.


def _refusal(culprit: ir.Value | None, node: ir.Node) -> Refused:
    what = title(culprit) if culprit else "an attribute"
    return Refused(f"{what} of {title(node)} may have been computed from the exported size")


class BakedSizeCheck:
    """One pass over the original's nodes, after a walk has given every tensor its free dims."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._found = walk, walk.found
        self._graph = walk.old.editor.model.graph
        self._idioms = Idioms(walk.old)
        self._data = {value for value in self._graph.inputs if not value.is_initializer()}
        self._measured: set[ir.Value] = set()  # The model computes these from a Shape.
        self._earlier_dims = {dim for value in self._data for dim in walk.dims(value)}

    def run(self) -> None:
        """Raise `Refused` at the first constant that the graph does not account for."""
        walk = self._walk
        for node in all_nodes(self._graph):
            inputs = read_by(node)
            if node.op_type in ("Shape", "Size"):
                self._measured.update(node.outputs)
            elif not self._data.isdisjoint(inputs):
                self._data.update(node.outputs)
            elif not self._measured.isdisjoint(inputs):
                self._measured.update(node.outputs)
            # Arithmetic on sizes is judged where its result is used, and a rebuilt Range is gone.
            is_rebuilt = all(tuple(use) in self._found.constants for use in node.outputs[0].uses())
            is_size = node.outputs[0] not in self._data and walk[node.outputs[0]].symbolic_ints is not None
            if is_size or (node.op_type == "Range" and is_rebuilt):
                continue
            if node.op_type not in _COPIES:
                self._check_quantities(node)
            if node in walk.twins and node.inputs and node.inputs[0] is not None:
                self._check_new_axes(node)
                self._check_padding(node)
            if node.op_type in _WINDOWS and "SAME" not in node.attributes.get_string("auto_pad", ""):
                self._check_window(node)
            self._earlier_dims.update(walk.dims(node.outputs[0]))
        for value in self._graph.outputs:
            array = self._constant(value)
            has_length = any(map(self._found.is_length, walk.dims(value)))
            if value not in self._data and (has_length or (array is not None and self._found.spells_size(array))):
                raise Refused(
                    f"the output {value.name!r} is a constant that may have been computed from the exported size"
                )

    def _constant(self, value: ir.Value | None) -> NDArray[Any] | None:
        """Return the contents of a small constant that the model does not compute from a Shape."""
        if value is None or value in self._measured:
            return None
        static = self._walk.old[value].static
        return self._walk.array(value) if static is not None and np.prod(static) <= _MAX_ELEMENTS else None

    def _check_quantities(self, node: ir.Node) -> None:
        """Check the numbers that the node computes with, such as the 12 of `scores / 12`."""
        for index, value in enumerate(node.inputs):
            array = self._constant(value)
            if array is not None and self._is_quantity(node, index, array):
                self._check_numbers(node, value, array)
        if node.op_type in INDEXING and any(map(self._found.is_free, self._walk.dims(operand(node, 0)))):
            indices = operand(node, 1)
            follows_sizes = indices in self._measured or any(map(self._found.is_free, self._walk.dims(indices)))
            if indices not in self._data and not follows_sizes and self._walk.array(indices) is None:
                raise _refusal(indices, node)
        for name, attribute in node.attributes.items():
            if name in _QUANTITY_ATTRIBUTES or (name in ("alpha", "beta") and node.op_type in ("Gemm", "FusedMatMul")):
                is_tensor = attribute.type is ir.AttributeType.TENSOR
                self._check_numbers(node, None, attribute.value.numpy() if is_tensor else np.array(attribute.value))

    def _is_quantity(self, node: ir.Node, index: int, array: NDArray[Any]) -> bool:
        walk, op = self._walk, node.op_type
        if (node, index) in self._found.constants or op in ("ConstantOfShape", "Dropout") or op.startswith(_QUANTIZED):
            return False
        if op == "TopK":
            return any(
                self._found.is_free(a - b) for a, b in zip(walk.dims(operand(node, 0)), walk.dims(node.outputs[0]))
            )
        if op in ("Resize", "Upsample") and array.dtype.kind == "f" and index:
            return not np.isin(array, [0.25, 0.5, *range(9)]).all()
        if node.domain or not onnx.defs.has(op, walk.old.opset):
            return True
        formals = onnx.defs.get_schema(op, walk.old.opset).inputs
        return formals[min(index, len(formals) - 1)].name not in _STRUCTURAL

    def _check_numbers(self, node: ir.Node, value: ir.Value | None, array: NDArray[Any]) -> None:
        if not self._found.spells_size(array):
            return
        meaning = self._idioms.meaning(node, array)
        if meaning is None:
            raise _refusal(value, node)
        self._walk.guess(f"{array.flat[0]:g} in {node.op_type} is {meaning}, and was not computed from a size")

    def _check_new_axes(self, node: ir.Node) -> None:
        """Check the fixed axes that the node takes from a constant, as in `x.expand(1, 12, 4)`."""
        walk, op = self._walk, node.op_type
        axes = walk.old.editor.inferred.axis_map(node)
        data = [value for value in node.inputs if value in self._data]
        before, after = walk.dims(operand(node, 0)), walk.dims(node.outputs[0])
        new_dims: Counter[Dim] = Counter(after)
        if op == "Split" and len(node.outputs) > SMALL and len(node.inputs) == 1 and before != after:
            is_free = self._found.is_free(before[node.attributes.get_int("axis", 0)])
            new_dims = Counter([len(node.outputs) if is_free else 1])
        elif op == "Tile":
            new_dims = Counter(exact_quotient(dim, own) or 1 for own, dim in zip(before, after))
        elif (
            not data
            or op in _REGROUPING
            or op == "TopK"
            or self._idioms.is_angle(node)
            or (axes and axes.terms.macs != 0)
            or (op == "Gather" and node.inputs[1] in data)
        ):
            return
        else:
            for value in data:
                new_dims &= Counter(after) - Counter(walk.dims(value))
        for dim in new_dims:
            is_returned = any(dim in walk.dims(value) for value in self._graph.outputs)
            is_feature = dim in self._earlier_dims and not is_returned
            is_new_count = op in ("Expand", "Tile") and is_returned and dim not in self._earlier_dims
            is_formula = (
                is_new_count and isinstance(dim, int) and dim > SMALL and self._found.spells_size(np.array(dim))
            )
            if is_formula or (self._found.is_length(dim) and not is_feature):
                raise _refusal(next((value for value in node.inputs if value not in data), None), node)

    def _check_padding(self, node: ir.Node) -> None:
        """Check a Pad or a Concat with filler, which may have made the length up to a round one."""
        walk, users = self._walk, node.successors()
        if node.op_type == "Pad" and self._measured.isdisjoint(node.inputs[1:2]):
            culprit = node.inputs[1] if len(node.inputs) > 1 else None
        elif node.op_type == "Concat" and any(self._is_filler(node, value) for value in node.inputs):
            culprit = next(value for value in node.inputs if self._is_filler(node, value))
        else:
            return
        if users and all(user.op_type in _WINDOWS for user in users):
            return
        # A shift is cut back at once, and a skip connection is padded to a length that the model has.
        results = [user.outputs[0] for user in users if user.op_type == "Slice"] or node.outputs
        for value in results:
            for dim in filter(self._found.is_free, walk.dims(value)):
                if not any(walk.table.equal(dim, earlier) for earlier in self._earlier_dims):
                    raise _refusal(culprit, node)

    def _is_filler(self, concat: ir.Node, value: ir.Value | None) -> bool:
        assert value is not None
        tensor, axis = self._walk[value], concat.attributes.get_int("axis", 1)
        array = self._walk.array(value)
        fill = array.flat[0] if array is not None and np.unique(array).size == 1 else tensor.fill
        if fill is None or tensor.shape is None or self._found.is_free(tensor.shape[axis]):
            return False
        return fill == 0 or tensor.shape[axis] != 1

    def _check_window(self, node: ir.Node) -> None:
        """Check the kernel and the padding of a convolution or a pool."""
        walk, source = self._walk, operand(node, 0)
        dims = walk.dims(source)[2:]
        kernel = node.attributes.get_ints("kernel_shape") or walk.dims(operand(node, 1))[2:]
        strides = node.attributes.get_ints("strides", [1] * len(dims))
        dilations = node.attributes.get_ints("dilations", [1] * len(dims))
        pads = node.attributes.get_ints("pads", [0] * 2 * len(dims))
        adjuster = producer(source, "Pad", "Concat", "Slice")
        for axis, (dim, width, stride) in enumerate(zip(dims, kernel, strides)):
            size = self._found.size(dim)
            if not self._found.is_free(dim) or not isinstance(size, int) or not isinstance(width, int):
                continue
            front, back = pads[axis], pads[axis + len(dims)]
            added = self._added_by(adjuster, axis + 2)
            total = front + back + max(added, 0)
            reach = dilations[axis] * (width - 1)

            is_global = width == size - added > 1 and (not total or width > _MAX_KERNEL)
            is_binned = width >= stride > SMALL and size <= _MAX_BINS * width and (size - width) % stride == 0
            if is_global or (is_binned and not total and "Pool" in node.op_type):
                raise Refused(f"the window of {title(node)} may have been computed from the exported size")

            is_symmetric = front == back and added <= 0
            if front > reach or (not is_symmetric and not reach - stride < total <= reach + (stride > 1)):
                raise Refused(f"the padding of {title(node)} may have been computed from the exported size")
            if stride > 1 and (added or front != back or (total and reach < stride)):
                walk.assume(equals(dim % stride, size % stride))  # The padding was worked out for this remainder.

    def _added_by(self, node: ir.Node | None, axis: int) -> int:
        """Return the fixed number of positions that a Pad, Concat or Slice adds to an axis."""
        if node is None or (node.op_type != "Concat" and not self._measured.isdisjoint(node.inputs[1:3])):
            return 0
        for value in node.inputs:
            if value in self._data and self._walk.dims(value):
                added: Dim = self._found.size(self._walk.dims(node.outputs[0])[axis] - self._walk.dims(value)[axis])
                is_padding = node.op_type != "Concat" or any(self._is_filler(node, x) for x in node.inputs)
                return added if isinstance(added, int) and is_padding else 0
        return 0
