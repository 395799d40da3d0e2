"""These are the public passes. Those that change nodes also inline functions, and annotate the model."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from typing_extensions import Unpack

from symdims._files.collector import pausing_collector
from symdims._graph import validation
from symdims._graph.walks import all_nodes, defined_values
from symdims._inference.annotate import annotate, with_dims
from symdims._inference.annotations import Annotations
from symdims._inference.declared import NamePool, declared_dim, is_sequence
from symdims._options import InferOptions, OptimizeOptions, SimplifyOptions, options_of, takes
from symdims._ort.hazards import hidden_shapes
from symdims._pipeline import ALL_STAGES, annotations_of, infer_for_rewriting, infer_for_writing, rewrite
from symdims._report.describe import count_nodes, describe, with_rewrites
from symdims._report.hints import pack_hints
from symdims._report.records import Report
from symdims._rewriter.options import Options
from symdims._rewriter.worklist import Stage
from symdims._simplify import LAST_SIMPLIFICATIONS, SIMPLIFICATIONS
from symdims.fusions._rules import FUSIONS


@dataclass
class PassResult(ir.passes.PassResult):
    """This is onnx-ir's result, with a report of what the pass found and did."""

    report: Report


class _ReportingPass(ir.passes.InPlacePass):
    """This tells type checkers that the result has a report."""

    @pausing_collector
    def __call__(self, model_or_result: ir.Model | ir.passes.PassResult, /) -> PassResult:
        result = super().__call__(model_or_result)
        assert isinstance(result, PassResult)
        return result


class InferShapesPass(_ReportingPass):
    """Write the dtype and dims of every value, and change no node. The arguments are those of `symdims.infer`."""

    @takes(InferOptions)
    def __init__(self, **options: Unpack[InferOptions]) -> None:
        self._options = options_of(**options)

    def call(self, model: ir.Model) -> PassResult:
        inferred, is_changed = infer_for_writing(model, self._options)
        annotations = annotations_of(inferred, self._options)
        report = describe(annotations, count_nodes(model))
        return PassResult(model, annotate(annotations) or is_changed, report)


class _RewritingPass(_ReportingPass):
    """A subclass names the stages to run."""

    _stages: Sequence[Stage]
    _options: Options

    def call(self, model: ir.Model) -> PassResult:
        validation.check(model)
        nodes = count_nodes(model)
        with infer_for_rewriting(model, self._options) as (inferred, is_changed):
            report = describe(Annotations(inferred, hidden_shapes(inferred)), nodes)
            after, log, modified = rewrite(inferred, self._options, self._stages)
        target = self._options.target.name if FUSIONS in self._stages else None
        report = with_rewrites(report, after, log, target)
        if self._stages is ALL_STAGES and not self._options.pack:
            report = dataclasses.replace(report, hints=tuple(pack_hints(after.inferred, self._options)))
        return PassResult(model, modified or is_changed, report)


class SimplifyShapesPass(_RewritingPass):
    """Remove shape arithmetic and needless layout operators. The arguments are those of `symdims.optimize`."""

    _stages = (*SIMPLIFICATIONS, *LAST_SIMPLIFICATIONS)

    @takes(SimplifyOptions)
    def __init__(self, **options: Unpack[SimplifyOptions]) -> None:
        self._options = options_of(**options)


class FusePass(_RewritingPass):
    """Fuse norms, activations, rotary embeddings and attention. The arguments are those of `symdims.optimize`."""

    _stages: Sequence[Stage] = (FUSIONS,)

    @takes(OptimizeOptions)
    def __init__(self, **options: Unpack[OptimizeOptions]) -> None:
        self._options = options_of(**options)


class OptimizePass(FusePass):
    """Simplify and fuse: `symdims.optimize` as a pass."""

    _stages = ALL_STAGES


class NameDimsPass(_ReportingPass):
    """Give each unknown dim a name that no other dim has. It infers nothing, so run it after inference.

    A dim stays unknown if one name would be false for it: in the tensors of a sequence, and inside a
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
                    named = tuple(pool.fresh(stem) if dim is None else dim for dim in dims)
                    value.shape = with_dims(value.shape, named)
        return PassResult(model, bool(count), Report(dims_named=count))


def _called_at_most_once(model: ir.Model) -> Iterator[ir.Graph]:
    """Return the bodies of the functions that run at most once, counting calls from other functions."""
    calls: Counter[ir.OperatorIdentifier] = Counter()
    pending = [model.graph]
    while pending:
        for node in all_nodes(pending.pop()):
            callee = node.op_identifier()
            if callee in model.functions and calls[callee] < 2:
                calls[callee] += 1
                pending.append(model.functions[callee].graph)
    return (function.graph for callee, function in model.functions.items() if calls[callee] < 2)
