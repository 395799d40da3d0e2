"""The numbers that must not be declared as numbers.

A subgraph that never runs may hold a node that could not, as in `Squeeze(x) if x.shape[1] == 1 else x`. ONNX Runtime
refuses to load the model if it can tell. So the sizes that would tell it are written as text, which it does not read.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from symdims._graphs import subgraphs
from symdims._inference.result import Inference


def numbers_as_text(inferred: Inference, withheld: list[ir.Value]) -> dict[ir.Value, set[int]]:
    """Those of `withheld` and of each such node's inputs, and those that ONNX Runtime could derive them from."""
    as_text: defaultdict[ir.Value, set[int]] = defaultdict(set)
    read = [value for node in inferred.failing_in_branches for value in node.inputs]
    pending = [(value, _numbers(inferred, value)) for value in (*read, *withheld)]
    while pending:
        value, numbers = pending.pop()
        if value is None or not (numbers := numbers - as_text[value]):
            continue
        as_text[value] |= numbers
        if (node := value.producer()) is not None:
            sources = [*node.inputs, *(output for graph in subgraphs(node) for output in graph.outputs)]
            found = [_numbers(inferred, source) for source in sources]
            is_passed_on = numbers <= set().union(*found)
            pending += [(source, own & numbers if is_passed_on else own) for source, own in zip(sources, found)]
    return as_text


def _numbers(inferred: Inference, value: ir.Value | None) -> set[int]:
    dims = () if value is None else map(inferred.table(value.graph).simplify, inferred[value].shape or ())
    return {dim for dim in dims if isinstance(dim, int)}
