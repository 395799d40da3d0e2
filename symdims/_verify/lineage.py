"""Which values feed which."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from symdims._graphs import all_nodes, subgraphs

# By operator: the operand of which only the shape or the type is read.
_FORM_ONLY = {"Shape": 0, "Size": 0, "EyeLike": 0, "RandomNormalLike": 0, "RandomUniformLike": 0, "CastLike": 1}
# By operator: the first operand whose elements can make a result of any size.
_SIZING = dict.fromkeys(["ConstantOfShape", "Range"], 0)
_SIZING |= dict.fromkeys(["AffineGrid", "CenterCropPad", "Expand", "OneHot", "Pad", "Resize", "Tile", "Upsample"], 1)


def sources(value: ir.Value) -> list[ir.Value]:
    """The values from which `value` is computed directly, across the borders of subgraphs too."""
    node = value.producer()
    if node is None:
        return []
    found = [each for each in node.inputs if each is not None]
    for body in subgraphs(node):
        results = list(body.outputs)
        found += results[value.index() or 0 :][:1] if node.op_type == "If" else results
    return found


def element_sources(value: ir.Value) -> list[ir.Value]:
    """The sources whose elements are read."""
    found = sources(value)
    if (node := value.producer()) is not None and (index := _FORM_ONLY.get(node.op_type)) is not None:
        del found[index : index + 1]
    return found


def sizing(graph: ir.Graph) -> set[str | None]:
    """The names of the values whose elements may decide how much memory a run takes."""
    operands: list[ir.Value | None] = []
    for node in all_nodes(graph):
        operands += (
            node.inputs[:1] if node.op_type == "Loop" else node.inputs[_SIZING.get(node.op_type, len(node.inputs)) :]
        )
    return {value.name for value in ancestors(filter(None, operands), step=element_sources)}


def ancestors(
    values: Iterable[ir.Value],
    through: Callable[[ir.Value], bool] = lambda _: True,
    step: Callable[[ir.Value], list[ir.Value]] = sources,
) -> Iterator[ir.Value]:
    """`values` and all that feeds them, nearest first. What feeds an ancestor only counts if `through` accepts it."""
    found = list(dict.fromkeys(values))
    starts, seen = len(found), set(found)
    for position, value in enumerate(found):
        yield value
        if position < starts or through(value):
            fresh = [source for source in dict.fromkeys(step(value)) if source not in seen]
            seen.update(fresh)
            found += fresh
