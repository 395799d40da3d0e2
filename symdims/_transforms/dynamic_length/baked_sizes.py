"""Refuse the constants that fit any size, and yet may have been computed from the exported one.

No shape gives such a constant away. So the burden of proof lies on the constant: wherever it
stands, a simple function of the sizes is refused unless the graph shows that it is something else.
"""

from __future__ import annotations

from collections import Counter
from typing import NoReturn

import numpy as np
import onnx
import onnx_ir as ir

from symdims._algebra.condition import equals
from symdims._algebra.expr import Dim, exact_quotient
from symdims._graph.walks import SIZE_READERS, all_nodes, computed_from, reachable, read_by, sources_of
from symdims._ops import ELEMENTWISE
from symdims._rewriter.context import operand, optional_operand, producer
from symdims._rewriter.matching import axis_of
from symdims._transforms.dynamic.building import CannotFree, describe
from symdims._transforms.dynamic.known_layers import KnownLayers, is_angle
from symdims._transforms.dynamic_length.demands import OPEN_END
from symdims._transforms.dynamic_length.fixed_axes import constants_on_fixed_axes, takes_equal_parts
from symdims._transforms.dynamic_length.formulas import SMALL, Array
from symdims._transforms.dynamic_length.size_operands import INDEXING
from symdims._transforms.dynamic_length.walk import LengthWalk

# These operands, as the schemas call them, are no quantities, or are judged by the axis they act on.
_STRUCTURAL = ("axes", "axis", "shape", "starts", "ends", "steps", "split", "pads", "repeats", "sizes", "indices")
_WITHOUT_QUANTITIES = ("ConstantOfShape", "Dropout", "Quantize", "Dequantize", "QLinear")
_QUANTITY_ATTRIBUTES = ("min", "max", "scale", "spatial_scale", "value")
_COPIES = ("Constant", "Identity", "Cast", "CastLike", "Reshape", "Squeeze", "Unsqueeze")
_REGROUPING = ("Reshape", "Flatten", "Concat", "Split", "Pad", "Shape", "DepthToSpace", "SpaceToDepth")
_WINDOWS = ("Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool")
_MAX_ELEMENTS = 4096  # A larger constant holds weights.
_MAX_BOX = 5  # Positions up to this one pick the coordinates and the score of a box.
_MAX_BINS = 8  # An adaptive pool seldom has more.
_MAX_KERNEL = 7  # A padded kernel up to this size may equal a feature map's size by chance.
_REASON = "may have been computed from the exported size"


def _refuse(culprit: ir.Value | None, node: ir.Node, part: str = "an attribute") -> NoReturn:
    raise CannotFree(f"{describe(culprit) if culprit else part} of {describe(node)} {_REASON}")


class BakedSizeCheck:
    """Goes once over the original's nodes, after a walk has given every tensor its free dims."""

    def __init__(self, walk: LengthWalk) -> None:
        self._walk, self._found, self._dims = walk, walk.found, walk.dims
        self._layers = KnownLayers(walk.old)
        inputs = [value for value in walk.original.inputs if not value.is_initializer()]
        nodes = all_nodes(walk.original)
        self._data = computed_from(nodes, inputs)
        self._measured: set[ir.Value] = set()  # The model computes these from a Shape.
        self._earlier_dims = {dim for value in inputs for dim in walk.dims(value)}
        self._output_dims = {dim for value in walk.original.outputs for dim in walk.dims(value)}
        for node in nodes:
            reads_size = node.op_type in SIZE_READERS or not self._measured.isdisjoint(read_by(node))
            if reads_size and self._data.isdisjoint(node.outputs):
                self._measured.update(node.outputs)

    def run(self) -> None:
        """Raise `CannotFree` at the first constant that the graph does not account for."""
        walk, found = self._walk, self._found
        for node in all_nodes(walk.original):
            op, result = node.op_type, node.outputs[0]
            if result not in self._data and walk[result].symbolic_ints is not None:
                # Arithmetic on sizes is judged where its result is used, unless that becomes a float.
                if any(
                    user.op_type == "Cast" and not walk[user.outputs[0]].symbolic_ints for user in node.successors()
                ):
                    self._refuse_lengths(node)
                    self._refuse_arithmetic_on_lengths(result)
                continue
            if op in ("Slice", "Gather") and result not in self._data and result not in self._measured:
                if node not in found.results and not found.has_free(self._dims(result)):
                    self._refuse_lengths(node)  # It reads a table up to the length, or at it.
            if op == "Range" and found.constants.keys() >= set(result.uses()):
                continue  # It has been rebuilt.
            if op not in _COPIES:
                self._check_quantities(node)
            if result in self._data:
                self._check_fixed_axes(node)
            if node in walk.twins and optional_operand(node, 0):
                self._check_new_axes(node)
                self._check_padding(node)
            if op in _WINDOWS and "SAME" not in node.attributes.get_string("auto_pad", ""):
                self._check_window(node)
            self._earlier_dims.update(self._dims(result))
        for value in walk.original.outputs:
            if value not in self._data and (self._is_formula(value) or any(map(found.is_length, self._dims(value)))):
                raise CannotFree(f"the output {value.name!r} is a constant that {_REASON}")
            self._refuse_arithmetic_on_lengths(value)

    def _is_formula(self, value: ir.Value) -> bool:
        """Return True for a small constant that spells a size, and that the model does not compute from a Shape."""
        static = self._walk.old[value].static
        if value in self._measured or static is None or np.prod(static) > _MAX_ELEMENTS:
            return False
        array = self._walk.array(value)
        return array is not None and self._found.spells_size(array)

    def _refuse_lengths(self, node: ir.Node) -> None:
        """Refuse a single integer among the operands that is exactly a length."""
        for value in filter(None, node.inputs):
            numbers = self._walk[value].ints or ()
            if value not in self._measured and len(numbers) == 1 and self._found.is_length(abs(numbers[0])):
                _refuse(value, node)

    def _refuse_arithmetic_on_lengths(self, value: ir.Value) -> None:
        """Refuse integers that come from a length written as a constant, although they no longer spell it."""
        if value in self._data or value in self._measured or self._walk[value].symbolic_ints is None:
            return
        for source in reachable([value], sources_of):
            node = source.producer()
            if node is not None and node.op_type in ELEMENTWISE:
                self._refuse_lengths(node)

    def _check_quantities(self, node: ir.Node) -> None:
        """Check the numbers that the node computes with, such as the 12 of `scores / 12`."""
        walk, found = self._walk, self._found
        for index, value in enumerate(node.inputs):
            if value and self._is_formula(value) and self._is_quantity(node, index):
                self._require_meaning(node, value, np.asarray(walk.array(value)))
            elif value and node.op_type in ELEMENTWISE:
                self._refuse_arithmetic_on_lengths(value)
        if node.op_type in INDEXING and found.has_free(self._dims(operand(node, 0))):
            indices = operand(node, 1)
            varies = indices in self._data or indices in self._measured or found.has_free(self._dims(indices))
            if not varies and walk.array(indices) is None:  # Known indices were judged by their position.
                _refuse(indices, node)
        for name, attribute in node.attributes.items():
            if name in _QUANTITY_ATTRIBUTES or (name in ("alpha", "beta") and node.op_type in ("Gemm", "FusedMatMul")):
                array = np.asarray(attribute.value)
                if found.spells_size(array):
                    self._require_meaning(node, None, array)

    def _is_quantity(self, node: ir.Node, index: int) -> bool:
        walk, op = self._walk, node.op_type
        if (node, index) in self._found.constants or op.startswith(_WITHOUT_QUANTITIES):
            return False
        if op == "TopK":  # Its count matters if it shortens a free axis.
            pairs = zip(self._dims(operand(node, 0)), self._dims(node.outputs[0]))
            return self._found.has_free(before - after for before, after in pairs)
        array = np.asarray(walk.array(operand(node, index)))
        if op in ("Resize", "Upsample") and array.dtype.kind == "f" and index:
            return not np.isin(array, [0.25, 0.5, *range(9)]).all()
        if node.domain or not onnx.defs.has(op, walk.old.opset):
            return True
        formals = onnx.defs.get_schema(op, walk.old.opset).inputs
        return formals[min(index, len(formals) - 1)].name not in _STRUCTURAL

    def _require_meaning(self, node: ir.Node, value: ir.Value | None, array: Array) -> None:
        """Refuse a number that spells a size, unless a known layer calls for it."""
        meaning = self._layers.meaning(node, array)
        if meaning is None:
            _refuse(value, node)
        self._walk.guesses.append(f"{array.flat[0]:g} in {node.op_type} is {meaning}, and was not computed from a size")

    def _check_fixed_axes(self, node: ir.Node) -> None:
        """Check the positions and counts on the axes that are not free, such as the 12 of `features[..., :12]`."""
        walk, found = self._walk, self._found
        for source, number, axis in constants_on_fixed_axes(walk, node):
            size = self._dims(operand(node, 0))[axis]
            is_beside_length = number > _MAX_BOX and (found.is_length(number - 1) or found.is_length(number + 1))
            is_clamped = node.op_type == "Slice" and isinstance(size, int) and size < number < OPEN_END
            is_past_end = is_clamped and found.is_size_formula(number)
            if source in self._measured or not (found.is_length(number) or is_beside_length or is_past_end):
                continue
            if node.op_type == "Pad":  # A shortcut is padded to the channels that the other branch has.
                is_explained = any(self._adds_to_data(user, node.outputs[0]) for user in node.successors())
            else:
                is_explained = not is_past_end and takes_equal_parts(walk, node)
            if not is_explained:
                _refuse(source, node)
            walk.guesses.append(f"{number} in {node.op_type} counts features, and was not computed from a size")

    def _adds_to_data(self, node: ir.Node, value: ir.Value) -> bool:
        """Return whether the node adds `value` to other data of the same dims."""
        others = self._data.intersection(node.inputs) - {value}
        return node.op_type == "Add" and self._dims(value) in map(self._dims, others)

    def _check_new_axes(self, node: ir.Node) -> None:
        """Check the fixed axes that the node takes from a constant, as in `x.expand(1, 12, 4)`."""
        for dim in self._new_dims(node):
            is_returned, is_known = dim in self._output_dims, dim in self._earlier_dims
            # A dim that the data had before, and that no output has, is the size of some features.
            is_length = self._found.is_length(dim) and (is_returned or not is_known)
            is_mask = self._found.has_free(self._dims(node.outputs[0])) and not is_returned  # It is repeated for heads.
            is_repeat_count = node.op_type in ("Expand", "Tile") and not is_known and not is_mask
            if is_length or (is_repeat_count and self._found.is_size_formula(dim)):
                constants = [value for value in node.inputs if value and value not in self._data]
                spelling = [value for value in constants if dim in (self._walk[value].ints or ())]
                _refuse(next(iter(spelling + constants), None), node)

    def _new_dims(self, node: ir.Node) -> list[Dim]:
        """Return the counts that come neither from the node's data nor from a layer's weights."""
        op = node.op_type
        before, after = self._dims(operand(node, 0)), self._dims(node.outputs[0])
        if op == "Split" and len(node.outputs) > SMALL and len(node.inputs) == 1 and before != after:
            return [len(node.outputs)] if self._found.is_free(before[axis_of(node)]) else []
        if op == "Tile":
            return [times for times in map(exact_quotient, after, before) if times is not None]
        data = self._data.intersection(node.inputs)
        axes = self._walk.old.inferred.axis_map(node)
        is_layer = (axes and axes.spec.macs != 0) or (op == "Gather" and node.inputs[1] in data) or is_angle(node)
        cuts_features = op in ("Slice", "TopK") and self._found.has_free(before)
        if not data or is_layer or cuts_features or op in _REGROUPING:
            return []
        given: Counter[Dim] = Counter()
        for value in data:
            given |= Counter(self._dims(value))
        return list(Counter(after) - given)

    def _check_padding(self, node: ir.Node) -> None:
        """Check a Pad or a Concat with filler, which may have made the length up to a round one."""
        if node.op_type == "Pad":
            culprit = optional_operand(node, 1)
            is_padding = culprit not in self._measured
        else:
            culprit = self._filler(node)
            is_padding = culprit is not None
        users = node.successors()
        if not is_padding or (users and all(user.op_type in _WINDOWS for user in users)):
            return
        # A shift is cut back at once, and a skip connection is padded to a length that the model has.
        results = [user.outputs[0] for user in users if user.op_type == "Slice"] or node.outputs
        for value in results:
            for dim in filter(self._found.is_free, self._dims(value)):
                if not any(self._walk.table.equal(dim, earlier) for earlier in self._earlier_dims):
                    _refuse(culprit, node)

    def _filler(self, node: ir.Node) -> ir.Value | None:
        """Return the operand of a Concat that is zeros, or one number at several positions."""
        for value in filter(None, node.inputs if node.op_type == "Concat" else ()):
            tensor, array = self._walk[value], self._walk.array(value)
            fill = array.flat[0] if array is not None and np.unique(array).size == 1 else tensor.fill
            if fill is not None and tensor.shape:
                length = tensor.shape[axis_of(node)]
                if not self._found.is_free(length) and (fill == 0 or length != 1):
                    return value
        return None

    def _check_window(self, node: ir.Node) -> None:
        """Check the kernel and the padding of a convolution or a pool."""
        attributes, source = node.attributes, operand(node, 0)
        dims = self._dims(source)[2:]
        kernel = attributes.get_ints("kernel_shape") or self._dims(operand(node, 1))[2:]
        strides = attributes.get_ints("strides", [1] * len(dims))
        dilations = attributes.get_ints("dilations", [1] * len(dims))
        pads = attributes.get_ints("pads", [0] * 2 * len(dims))
        for axis, (dim, width, stride) in enumerate(zip(dims, kernel, strides)):
            size = self._found.size(dim)
            if not self._found.is_free(dim) or not isinstance(size, int) or not isinstance(width, int):
                continue
            front, back = pads[axis :: len(dims)]
            added = self._added_to(source, axis + 2)
            total = front + back + max(added, 0)
            reach = dilations[axis] * (width - 1)

            is_global = width == size - added > 1 and (not total or width > _MAX_KERNEL)
            is_binned = width >= stride > SMALL and size <= _MAX_BINS * width and (size - width) % stride == 0
            if is_global or (is_binned and not total and "Pool" in node.op_type):
                _refuse(None, node, "the window")

            is_symmetric = front == back and added <= 0
            is_needed = reach - stride < total <= reach + (stride > 1)
            if front > reach or not (is_symmetric or is_needed):
                _refuse(None, node, "the padding")
            if stride > 1 and (added or front != back or (total and reach < stride)):
                self._walk.assume(equals(dim % stride, size % stride))  # It was worked out for this remainder.

    def _added_to(self, value: ir.Value, axis: int) -> int:
        """Return the fixed number of positions that a Pad, a Slice or filler has just added to an axis."""
        node = producer(value, "Pad", "Concat", "Slice")
        if node is None:
            return 0
        is_fixed = self._filler(node) if node.op_type == "Concat" else self._measured.isdisjoint(node.inputs[1:3])
        for source in filter(None, node.inputs):
            if is_fixed and source in self._data and self._dims(source):
                added = self._found.size(self._dims(value)[axis] - self._dims(source)[axis])
                return added if isinstance(added, int) else 0
        return 0
