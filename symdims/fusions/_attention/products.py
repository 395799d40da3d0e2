"""MatMul and Einsum in one form: a label for each axis of the operands and of the result."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._ops.registry import kind
from symdims._rewriter.context import RewriteContext, operand

Labels: TypeAlias = tuple[str | int, ...]  # axes that only broadcast are numbered from the end


class Labelled(NamedTuple):
    value: ir.Value
    labels: Labels


class Product(NamedTuple):
    node: ir.Node
    operands: tuple[Labelled, Labelled]
    result: Labelled
    summed: str | int


def as_product(context: RewriteContext, node: ir.Node | None) -> Product | None:
    """`node`, if it is a batch of matrix products."""
    if node is None or kind(node) not in ("MatMul", "Einsum") or len(node.inputs) != 2:
        return None
    equation = "...ik,...kj->...ij" if node.op_type == "MatMul" else node.attributes.get_string("equation", "")
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    values = (operand(node, 0), operand(node, 1), node.outputs[0])
    labelled = [_labelled(context, value, term) for value, term in zip(values, terms)]
    if len(labelled) != 3 or None in labelled:
        return None
    left, right, result = (each for each in labelled if each is not None)
    summed = [label for label in left.labels if label not in result.labels]
    if len(summed) != 1 or summed != [label for label in right.labels if label not in result.labels]:
        return None
    return Product(node, (left, right), result, summed[0])


def _labelled(context: RewriteContext, value: ir.Value, term: str) -> Labelled | None:
    if (shape := context[value].shape) is None:
        return None
    before, dots, after = term.partition("...")
    hidden = len(shape) - len(before + after) if dots else 0
    labels: Labels = (*before, *range(-hidden, 0), *after)
    return Labelled(value, labels) if len(set(labels)) == len(labels) == len(shape) else None
