"""These rules give a node the form that its operator had in an older opset, down to opset 11.

Most versions of an operator only add element types, attributes or inputs. A node that uses none of
them needs no rule, and one that does is refused by the check against the older schema.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import is_used
from symdims._ops.elementwise import is_inactive
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, operand, optional_operand
from symdims._rewriter.matching import attributes_of
from symdims._rewriter.plan import END, Declined, Operand, Planned, ints, new
from symdims._rewriter.size_planner import sizes_of
from symdims._transforms.operands import dims_of
from symdims._transforms.opset.schemas import default_of, schema_of

LOWEST_OPSET = 11

# A rule gets the node's context and the older opset. It returns the node's outputs, or None if the node may stay.
FormRule: TypeAlias = Callable[[RewriteContext, int], "Sequence[Operand] | None"]
_RULES: dict[str, list[tuple[int, FormRule]]] = {}

# A later opset added these values of an attribute.
_NEW_VALUES = {
    "Pad": ("mode", {"wrap": 19}),
    "Resize": ("coordinate_transformation_mode", {"half_pixel_symmetric": 19}),
    "ScatterElements": ("reduction", {"max": 18, "min": 18}),
    "ScatterND": ("reduction", {"max": 18, "min": 18}),
}


def older_form(context: RewriteContext, target: int) -> Sequence[Operand] | None:
    """Return the node's outputs as opset `target` computes them, unless the node can be changed in place."""
    node = context.node
    if schema_of(node, context.opset) is None:
        return None
    name, first_opsets = _NEW_VALUES.get(node.op_type, ("", {}))
    value = node.attributes.get_string(name, "")
    if first_opsets.get(value, 0) > target:
        raise Declined(f"its {name} {value!r} needs opset {first_opsets[value]}")
    _drop_idle_parts(node, context.opset, target)
    for since, rule in _RULES.get(node.op_type, ()):
        if target < since <= context.opset:
            return rule(context, target)
    return None


def _changed_in(since: int, *ops: str) -> Callable[[FormRule], FormRule]:
    """Register a rule for operators whose form changed in opset `since`."""

    def register(rule: FormRule) -> FormRule:
        for op in ops:
            _RULES.setdefault(op, []).append((since, rule))
        return rule

    return register


def _drop_idle_parts(node: ir.Node, old: int, target: int) -> None:
    """Remove omitted last inputs, and each attribute that has its default value and is unknown to `target`."""
    schema, older = schema_of(node, old), schema_of(node, target)
    if schema is None or older is None:
        return
    while len(node.inputs) > older.min_input and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    for name, attribute in list(node.attributes.items()):
        is_default = attribute.value == default_of(schema, name)
        if name == "dilations":  # The schema cannot state its default, which depends on the rank.
            is_default = set(attribute.as_ints()) <= {1}
        if is_default and name not in older.attributes:
            del node.attributes[name]


def _rebuilt(node: ir.Node, *inputs: Operand | None, **changes: Any) -> Planned:
    """Plan the node on other inputs, and with other attributes. None removes an attribute."""
    planned = new(node.op_type, *inputs, outputs=len(node.outputs), **(attributes_of(node) | changes))
    return dataclasses.replace(planned, clone_of=node)


def _constant_input(context: RewriteContext, index: int, name: str) -> list[int] | None:
    """Return the integers of an optional input, which must be constant."""
    value = optional_operand(context.node, index)
    if value is None:
        return None
    numbers = context[value].ints
    if numbers is None:
        raise Declined(f"its {name} are only known at run time, and must be constant there")
    return list(numbers)


def _input_rank(context: RewriteContext) -> int:
    return len(dims_of(context, operand(context.node, 0)))


@_changed_in(13, "ReduceSum")
@_changed_in(18, "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@_changed_in(18, "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
def _reduce(context: RewriteContext, target: int) -> Sequence[Operand]:
    """The axes become an attribute."""
    node = context.node
    x = operand(node, 0)
    axes = _constant_input(context, 1, "axes") or None
    if axes or not node.attributes.get_int("noop_with_empty_axes"):
        return [_rebuilt(node, x, axes=axes, noop_with_empty_axes=None)]
    # Without axes, only the element-wise part remains. A reduction over a new axis of size 1 has that too.
    widened = new("Unsqueeze", x, axes=[0])
    return [_rebuilt(node, widened, axes=[0], keepdims=0, noop_with_empty_axes=None)]


@_changed_in(13, "Squeeze", "Unsqueeze")
def _squeeze(context: RewriteContext, target: int) -> Sequence[Operand]:
    """The axes become an attribute."""
    node = context.node
    x = operand(node, 0)
    axes = _constant_input(context, 1, "axes")
    if axes != []:
        return [_rebuilt(node, x, axes=axes)]
    if context.same_dims(x, node.outputs[0]):
        return [x]
    raise Declined("its list of axes is empty")


@_changed_in(18, "Split")
@_changed_in(13, "Split")
def _split(context: RewriteContext, target: int) -> Sequence[Operand] | None:
    """`num_outputs` allows a shorter last part, which needs explicit sizes. Before opset 13 they are an attribute."""
    node = context.node
    x = operand(node, 0)
    axis = node.attributes.get_int("axis", 0)
    count = len(node.outputs)
    given = optional_operand(node, 1)
    sizes: Operand
    if given is not None:
        if target >= 13:
            return None
        numbers = context[given].ints
        sizes = given
    elif "num_outputs" in node.attributes:
        parts = [(context[output].shape or {axis: None})[axis] for output in node.outputs]
        if all(part is not None and part == parts[0] for part in parts):
            return _rebuilt(node, x, num_outputs=None).outputs
        numbers = None
        if all(isinstance(part, int) for part in parts):
            numbers = tuple(part for part in parts if isinstance(part, int))
        length = sizes_of(x, [axis])
        part = new("Div", new("Add", length, ints([count - 1])), ints([count]))
        rest = new("Sub", length, new("Mul", part, ints([count - 1])))
        sizes = new("Concat", *[part] * (count - 1), rest, axis=0)
    else:
        return None
    if numbers is not None:
        return _rebuilt(node, x, num_outputs=None, split=list(numbers)).outputs
    if target >= 13:
        return _rebuilt(node, x, sizes, num_outputs=None).outputs
    slices = []
    start: Operand = ints([0])
    for index in range(count):
        end = new("Add", start, new("Gather", sizes, ints([index])))
        slices.append(new("Slice", x, start, end, ints([axis])))
        start = end
    return slices


@_changed_in(15, "Shape")
def _shape(context: RewriteContext, target: int) -> Sequence[Operand] | None:
    """A Slice does the work of `start` and `end`, and clamps them in the same way."""
    node = context.node
    if not node.attributes:
        return None
    start = node.attributes.get_int("start", 0)
    end = node.attributes.get_int("end", END)
    return [new("Slice", new("Shape", node.inputs[0]), starts=[start], ends=[end], axes=[0])]


@_changed_in(14, "Reshape")
def _reshape(context: RewriteContext, target: int) -> Sequence[Operand] | None:
    """Write a Reshape without `allowzero`.

    A 0 in the target then copies the input's dim, so that dim has to be 0 too.
    """
    node = context.node
    if "allowzero" not in node.attributes:
        return None
    x, shape = operand(node, 0), operand(node, 1)
    if _rule_out_harmful_zeros(context, x, shape):
        return [new("Reshape", x, shape)]
    return [new("Reshape", with_zeros_of(x, shape), shape)]


def with_zeros_of(x: ir.Value, shape: ir.Value) -> Planned:
    """Give `x` a 0 wherever `shape` has one, so that a Reshape without `allowzero` copies that 0."""
    # If the shape holds a 0, the row is empty, and the Expand puts a 0 on that axis. Otherwise it only adds axes.
    row = new("Reshape", x, ints([-1]))
    zero_or_one = new("Cast", new("Cast", shape, to=int(DataType.BOOL)), to=int(DataType.INT64))
    return new("Expand", row, zero_or_one)


def _rule_out_harmful_zeros(context: RewriteContext, x: ir.Value, shape: ir.Value) -> bool:
    """Return whether the target is 0 only where the input's dim is. If need be, assume that inputs are not empty."""
    entries = context[shape].symbolic_ints
    if entries is None:
        return False
    dims = context[x].shape or ()
    table = context.table
    conditions = []
    for axis, entry in enumerate(entries):
        if table.differ(entry, 0) or (axis < len(dims) and table.equal(entry, dims[axis])):
            continue
        condition = context.scope.nonempty_condition(entry)
        if condition is None or not context.inferred.has_walked(context.node.graph):
            return False
        conditions.append(condition)
    for condition in conditions:
        context.scope.assume(condition, context.node)
    return True


@_changed_in(13, "Softmax", "LogSoftmax", "Hardmax")
def _softmax(context: RewriteContext, target: int) -> Sequence[Operand]:
    """They used to work on all axes from `axis` on, which is the same only for the last one."""
    node = context.node
    x = operand(node, 0)
    axis = node.attributes.get_int("axis", -1)
    if axis == -1 and context[x].shape is None:
        return [_rebuilt(node, x, axis=-1)]
    last = _input_rank(context) - 1
    if axis in (-1, last):
        return [_rebuilt(node, x, axis=last)]
    swap = list(range(last + 1))
    swap[last], swap[axis] = swap[axis], last
    result = _rebuilt(node, new("Transpose", x, perm=swap), axis=last)
    return [new("Transpose", result, perm=swap)]


@_changed_in(18, "Pad")
def _pad(context: RewriteContext, target: int) -> Sequence[Operand] | None:
    """The amounts are listed for all axes."""
    node = context.node
    axes = _constant_input(context, 3, "axes")
    if axes is None:
        return None
    rank = _input_rank(context)
    places = np.full((2, rank), 2 * len(axes))  # This is the place of the 0 that is appended below.
    places[:, axes] = np.arange(2 * len(axes)).reshape(2, -1)
    amounts = new("Gather", new("Concat", node.inputs[1], ints([0]), axis=0), places.ravel().astype(np.int64))
    return [_rebuilt(node, node.inputs[0], amounts, node.inputs[2])]


@_changed_in(18, "Resize")
@_changed_in(13, "Resize")
def _resize(context: RewriteContext, target: int) -> Sequence[Operand]:
    """Scales and sizes are listed for all axes. Before opset 13, an unused input is empty and not omitted."""
    node = context.node
    x = operand(node, 0)
    roi: Operand | None = optional_operand(node, 1)
    scales: Operand | None = _unless_empty(context, 2)
    sizes: Operand | None = _unless_empty(context, 3)
    axes = node.attributes.get_ints("axes")
    if axes:
        if node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize":
            raise Declined("it crops along some axes only, which needs opset 18")
        rank = _input_rank(context)
        places = np.arange(rank, dtype=np.int64)
        places[list(axes)] = rank + np.arange(len(axes))
        roi = None
        if scales is not None:
            scales = new("Gather", new("Concat", np.ones(rank, np.float32), scales, axis=0), places)
        if sizes is not None:
            sizes = new("Gather", new("Concat", new("Shape", x), sizes, axis=0), places)
    if target < 13 and roi is None:
        roi = np.zeros(0, np.float32)
    if target < 13 and scales is None:
        scales = np.zeros(0, np.float32)
    return [_rebuilt(node, x, roi, scales, sizes, axes=None)]


def _unless_empty(context: RewriteContext, index: int) -> ir.Value | None:
    value = optional_operand(context.node, index)
    if value is None or context[value].static == (0,):
        return None
    dims = context[value].shape
    if dims is not None and len(dims) != 1:
        raise Declined("its scales or sizes are no list")
    return value


@_changed_in(19, "AveragePool")
def _average_pool(context: RewriteContext, target: int) -> None:
    """The older kernel of ONNX Runtime fails where automatic padding comes out negative."""
    attributes = context.node.attributes
    if not attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
        return
    lengths = dims_of(context, operand(context.node, 0))[2:]
    kernel = attributes.get_ints("kernel_shape", ())
    for length, taps, stride in zip(lengths, kernel, attributes.get_ints("strides", ())):
        longest_rest = stride  # So many elements may be left where the last window starts.
        if isinstance(length, int) and stride > 0:
            longest_rest = (length - 1) % stride + 1
        if longest_rest > taps:
            raise Declined("its automatic padding may be negative, which needs opset 19")


@_changed_in(12, "Dropout")
def _dropout(context: RewriteContext, target: int) -> Sequence[Operand]:
    """The old Dropout has no training mode, and leaves its mask undefined."""
    if not context.decode(is_inactive) or any(map(is_used, context.node.outputs[1:])):
        raise Declined("its training mode and its mask need opset 12")
    return [operand(context.node, 0)]


@_changed_in(12, "Constant")
def _constant(context: RewriteContext, target: int) -> Sequence[Operand] | None:
    """Numbers become a tensor."""
    node = context.node
    if "value" in node.attributes or "sparse_value" in node.attributes:
        return None
    return [new("Constant", value=ir.convenience.get_const_tensor(node.outputs[0]))]


@_changed_in(16, "RoiAlign")
def _roi_align(context: RewriteContext, target: int) -> Sequence[Operand]:
    """The old operator does not shift by half a pixel, as the new one does by default."""
    node = context.node
    if node.attributes.get_string("coordinate_transformation_mode") != "output_half_pixel":
        raise Declined("its mode 'half_pixel' needs opset 16")
    return [_rebuilt(node, *node.inputs, coordinate_transformation_mode=None)]


@_changed_in(20, "GridSample")
def _grid_sample(context: RewriteContext, target: int) -> Sequence[Operand]:
    """It only took images, and its modes had other names."""
    node = context.node
    if _input_rank(context) != 4:
        raise Declined("it takes only images of rank 4 before opset 20")
    mode = node.attributes.get_string("mode", "linear")
    return [_rebuilt(node, *node.inputs, mode={"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode))]


@_changed_in(20, "DFT")
def _dft(context: RewriteContext, target: int) -> Sequence[Operand]:
    """The axis becomes an attribute, which has another default."""
    node = context.node
    (axis,) = _constant_input(context, 2, "axes") or [-2]
    return [_rebuilt(node, *node.inputs[:2], axis=axis % _input_rank(context))]


@_changed_in(21, "QuantizeLinear", "DequantizeLinear")
@_changed_in(13, "QuantizeLinear", "DequantizeLinear")
def _quantize(context: RewriteContext, target: int) -> Sequence[Operand] | None:
    """The zero point states the type, and there is one scale for the whole tensor before opset 13."""
    node = context.node
    changes: dict[str, None] = {}
    if node.op_type == "QuantizeLinear" and optional_operand(node, 2) is not None:
        changes["output_dtype"] = None
    if target < 13:
        if context[operand(node, 1)].static not in ((), (1,)):
            raise Declined("a scale for each channel needs opset 13")
        changes["axis"] = None
    return [_rebuilt(node, *node.inputs, **changes)]


@_changed_in(18, "OptionalHasElement", "OptionalGetElement")
def _optional(context: RewriteContext, target: int) -> None:
    """They used to take nothing but an optional."""
    x = optional_operand(context.node, 0)
    source = x and x.producer()
    if not x or not (isinstance(x.type, ir.OptionalType) or (source and source.op_type == "Optional")):
        raise Declined("its input is not known to be an optional, as it must be before opset 18")
