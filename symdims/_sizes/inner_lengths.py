"""This module says how long each axis inside a model must be for its nodes to do real work.

A Softmax over one key gives 1 whatever its input is, and the outer taps of a Conv read only
padding if its input is short. A run at such sizes cannot show that these nodes are wrong.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, sort_key
from symdims._graph.walks import given_inputs
from symdims._inference.result import Inference
from symdims._ops import ELEMENTWISE, MOVES, RESHAPES
from symdims._sizes.solver import names_in

SEVERAL = 3
_MAX_PAIRED = 16  # A Concat of a thousand inputs would have half a million pairs.
_COMBINE_NOTHING = {*ELEMENTWISE, *RESHAPES, "Shape", "Size", "Identity", "Expand", "If"}
_ONLY_COPY = {*MOVES, "Concat", "Pad", "ScatterND", "ScatterElements"}
_WEIGHT_POSITIONS = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "FusedConv": 1, "QLinearConv": 3}
_AROUND_PADDING = {*RESHAPES, "Pad", "Concat", "Transpose", "Cast", "QuantizeLinear", "DequantizeLinear"}


class InnerLength(NamedTuple):
    """This axis of a node's operand or result has a length that is a formula of input dims."""

    dim: Expr
    wanted: int  # A thorough run has at least this length.
    needed: int  # Below this length the node is trivial. It is 0 if the node is parallel along the axis.


class InnerLengths:
    def __init__(self, shapes: Inference) -> None:
        self.nodes: dict[InnerLength, list[ir.Node]] = {}
        self.pairs: dict[tuple[Dim, Dim], None] = {}  # A node could mistake one of these for the other.
        self._names = set(shapes.input_dims)
        self._visit(shapes, shapes.model.graph, None)

    def _visit(self, shapes: Inference, graph: ir.Graph, call: ir.Node | None) -> None:
        """Collect the inner lengths of a graph and its subgraphs.

        The nodes in the body of a function are filed under the node that calls it.
        """
        for node in graph:
            body = shapes.inside(node)
            if body is not None:
                self._visit(body, shapes.model.functions[node.op_identifier()].graph, call or node)
                continue
            for subgraph in shapes.live_subgraphs(node):
                self._visit(shapes, subgraph, call)
            self._add(shapes, node, call or node)

    def _add(self, shapes: Inference, node: ir.Node, owner: ir.Node) -> None:
        dims: set[Dim] = set()
        for value in [*given_inputs(node), *node.outputs]:
            shape = shapes[value].shape or ()
            if any(map(self._is_formula, shape)):
                dims.update(dim for dim in shape if isinstance(dim, int) or self._is_formula(dim))
        if not dims:
            return
        ordered = sorted(dims, key=sort_key)
        self.pairs.update(dict.fromkeys(itertools.combinations(ordered[:_MAX_PAIRED], 2)))
        lengths = [(dim, 2, 0) for dim in ordered]
        only_copies = node.op_type in _ONLY_COPY
        for dim in _mixed_dims(shapes, node):
            lengths.append((dim, 2 if only_copies else SEVERAL, 2))
        for dim, extent, stride in _windows(shapes, node):
            lengths.append((dim, extent + stride - 1, extent))
        for dim, wanted, needed in lengths:
            if isinstance(dim, Expr) and self._is_formula(dim):
                self.nodes.setdefault(InnerLength(dim, wanted, needed), []).append(owner)

    def _is_formula(self, dim: Dim) -> bool:
        return isinstance(dim, Expr) and names_in(dim) <= self._names


def _mixed_dims(shapes: Inference, node: ir.Node) -> Iterator[Dim]:
    """Yield the operands' dims that the node mixes or sums along. Without an axis map, that is all."""
    if node.op_type in _COMBINE_NOTHING:
        return
    axis_map = shapes.axis_map(node)
    table = shapes.table(node.graph)
    for position, value in enumerate(node.inputs):
        if value is None:
            continue
        dims = Counter(map(table.simplify, shapes[value].shape or ()))
        if axis_map is not None:
            for label, factor in axis_map.inputs[position].items():
                if any(label in result for result in axis_map.outputs):
                    dims[factor.size] -= 1
        yield from dims.elements()


def _windows(shapes: Inference, node: ir.Node) -> Iterator[tuple[Dim, int, int]]:
    """Yield the length, the window's extent and the stride for each axis of a Conv or a pool."""
    kernel: tuple[Dim, ...] = ()
    if node.op_type.endswith("Pool"):
        kernel = tuple(node.attributes.get_ints("kernel_shape", ()))
    position = _WEIGHT_POSITIONS.get(node.op_type, len(node.inputs))
    for weight in filter(None, node.inputs[position : position + 1]):
        kernel = (shapes[weight].shape or ())[2:]
    if not kernel:
        return
    swept = node.outputs[0] if node.op_type == "ConvTranspose" else node.inputs[0]
    if swept is None:
        return
    lengths = (shapes[swept].shape or ())[2:]
    dilations = node.attributes.get_ints("dilations") or itertools.repeat(1)
    strides = node.attributes.get_ints("strides") or itertools.repeat(1)
    for length, size, dilation, stride in zip(lengths, kernel, dilations, strides):
        if isinstance(size, int) and size > 1:
            yield _unpadded(shapes, swept, length), (size - 1) * dilation + 1, stride


def _unpadded(shapes: Inference, value: ir.Value, length: Dim) -> Dim:
    """Return `length` without the padding that earlier nodes have added, as for a causal Conv."""
    node = value.producer()
    while node is not None and node.op_type in _AROUND_PADDING:
        operands = given_inputs(node)
        node = None
        for operand in operands:
            for dim in shapes[operand].shape or ():
                padding = length - dim
                if isinstance(dim, Expr) and isinstance(padding, int) and padding >= 0:
                    length, node = dim, operand.producer()
    return length
