from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from symdims._graph.walks import all_nodes, defined_values
from symdims._inference.annotate import with_dims
from symdims._inference.declared import is_sequence
from symdims._inference.names import NamePool, declared_dim
from symdims._report.records import Report
from symdims.passes._result import PassResult, ReportingPass


class NameDimsPass(ReportingPass):
    """Give each unknown dim a name that no other dim has. Infers nothing, so run it after a shape inference.

    Left unknown are dims that one name would be false for: those of a sequence's tensors, and those inside a
    function that is called from several places.
    """

    def call(self, model: ir.Model) -> PassResult:
        pool = NamePool(model)
        count = 0
        for graph in (model.graph, *_called_at_most_once(model)):
            for value in defined_values(graph):
                if value.shape is None or is_sequence(value.type):
                    continue
                dims = [declared_dim(dim) for dim in value.shape.dims]
                if None in dims:
                    count += dims.count(None)
                    stem = f"{value.name}_dim" if value.is_graph_input() else "unknown"
                    value.shape = with_dims(value.shape, tuple(pool.fresh(stem) if d is None else d for d in dims))
        return PassResult(model, bool(count), Report(dims_named=count))


def _called_at_most_once(model: ir.Model) -> Iterator[ir.Graph]:
    calls: Counter[ir.OperatorIdentifier] = Counter()
    pending = [model.graph] if model.functions else []
    while pending:
        for node in all_nodes(pending.pop()):
            callee = node.op_identifier()
            if callee in model.functions and calls[callee] < 2:
                calls[callee] += 1
                pending.append(model.functions[callee].graph)
    return (function.graph for callee, function in model.functions.items() if calls[callee] < 2)
