"""Find the values from which others are computed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from symdims._graph.walks import all_nodes, given_inputs, reachable, subgraphs

# By operator: the operand of which only the shape or the type is read.
_FORM_ONLY = {"Shape": 0, "Size": 0, "EyeLike": 0, "RandomNormalLike": 0, "RandomUniformLike": 0, "CastLike": 1}
# By operator: the first operand whose elements can make a result of any size.
_SIZING = dict.fromkeys(["ConstantOfShape", "Range"], 0)
_SIZING |= dict.fromkeys(["AffineGrid", "CenterCropPad", "Expand", "OneHot", "Pad", "Resize", "Tile", "Upsample"], 1)


def sources(value: ir.Value) -> list[ir.Value]:
    """Return the values from which `value` is computed directly, across the borders of subgraphs too."""
    node = value.producer()
    if node is None:
        return []
    found = given_inputs(node)
    for body in subgraphs(node):
        results = list(body.outputs)
        if node.op_type == "If":  # Each result is that of a branch.
            index = value.index() or 0
            results = results[index : index + 1]
        found += results
    return found


def element_sources(value: ir.Value) -> list[ir.Value]:
    """Return the sources whose elements are read."""
    found = sources(value)
    node = value.producer()
    if node is not None and node.op_type in _FORM_ONLY:
        index = _FORM_ONLY[node.op_type]
        del found[index : index + 1]
    return found


def sizing(graph: ir.Graph) -> set[str | None]:
    """Return the names of the values whose elements may decide how much memory a run takes."""
    operands: list[ir.Value | None] = []
    for node in all_nodes(graph):
        if node.op_type == "Loop":
            operands += node.inputs[:1]
        elif node.op_type in _SIZING:
            operands += node.inputs[_SIZING[node.op_type] :]
    return {value.name for value in ancestors(filter(None, operands), step=element_sources)}


def ancestors(
    values: Iterable[ir.Value],
    through: Callable[[ir.Value], bool] = lambda _: True,
    step: Callable[[ir.Value], list[ir.Value]] = sources,
) -> Iterator[ir.Value]:
    """Yield `values` and all that feeds them, nearest first. The walk stops at an ancestor that `through` refuses."""
    starts = dict.fromkeys(values)
    return reachable(starts, lambda value: step(value) if value in starts or through(value) else ())
