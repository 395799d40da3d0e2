"""One node, run in ONNX Runtime at many sizes and held against all that its rule claims and demands."""

import re

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from symdims._algebra.condition import evaluate
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.result import Inference
from tests.old_runtime import gives_another_shape, is_unsafe, session_or_skip
from tests.support import assert_claims_hold, feed, parse, shapes

_MARKED = {"@": "com.microsoft.", "%": "ai.onnx.ml."}


def model_of(inputs, node, opset=21, **weights):
    """`@` and `%` before an op type stand for com.microsoft and ai.onnx.ml. The last line gives the outputs."""
    node = re.sub("= ([@%])", lambda match: f"= {_MARKED[match[1]]}", node)
    outputs = re.findall(r"\b[a-z]\w*", node.splitlines()[-1].split("=")[0])
    model = parse(f"g ({inputs}) => ({', '.join(outputs)}) {{ {node} }}", opset, **weights)
    domain = model.graph.node[-1].domain
    if domain not in {entry.domain for entry in model.opset_import}:
        model.opset_import.add(domain=domain, version=1)
    if ".TreeEnsemble<" in node:
        model.opset_import[-1].version = 5
    return model


class Case:
    """`exact` is False where a size depends on data. ONNX Runtime crashes if a name in `nonzero` is 0.

    `values` computes inputs that cannot be random from the sizes, and `also` lists further sizes to try.
    """

    def __init__(self, inputs, node, opset=21, *, exact=True, nonzero="", values=None, also=(), **weights):
        self.model = model_of(inputs, node, opset, **weights)
        self.exact, self.nonzero, self.values = exact, nonzero.split(), values or {}
        self.also = also
        formulas = [dim for dims in shapes(self.model).values() for dim in dims or () if isinstance(dim, str)]
        self.names = list(dict.fromkeys(name for formula in formulas for name in re.findall(r"\w*[a-z]\w*", formula)))

    def sizes(self):
        """All equal, all different, and each name in turn out of line."""
        equal = dict.fromkeys(self.names, 4)
        yield from (equal, dict.fromkeys(self.names, 1), {name: 3 + 2 * i for i, name in enumerate(self.names)})
        yield from self.also
        for name in self.names:
            yield from (equal | {name: size} for size in (0, 1, 7) if size or name not in self.nonzero)

    def feed(self, sizes):
        values = {name: value(**sizes) for name, value in self.values.items()}
        return feed(self.model, **sizes, **values)

    def check(self):
        runner, known = session_or_skip(self.model), Inference(ir.from_proto(self.model))
        assert not known.conflicts
        accepted = []
        for sizes in self.sizes():
            arrays = self.feed(sizes)
            if is_unsafe(self.model, arrays):
                continue
            try:
                results = runner.run(None, arrays)
            except Exception:  # ONNX Runtime refuses these sizes, so nothing is claimed of them
                continue
            outputs = {info.name: result for info, result in zip(self.model.graph.output, results)}
            if len(self.model.graph.node) == 1 and gives_another_shape(self.model.graph.node[0], arrays | outputs):
                continue
            accepted.append(arrays)
            assert_demands_hold(known, sizes)
            assert_within_bounds(self.model, sizes, results)
        assert len(accepted) >= 3
        assert_claims_hold(symdims.infer(self.model), accepted, self.exact)
        assert all(known[value].dtype and known[value].shape is not None for value in known.model.graph.outputs)


def assert_demands_hold(known, sizes):
    for fact in known.facts:
        assert evaluate(fact.condition, sizes) is not False, f"{fact.condition} is not enforced at {sizes}"


def assert_within_bounds(model, sizes, results):
    """With numbers for the input dims, the bounds of a size that depends on data are numbers too."""
    known = Inference(ir.from_proto(model), UserAssumptions(dims=sizes, allow_empty=True))
    for value, result in zip(known.model.graph.outputs, results):
        for dim, size in zip(known[value].dims, np.shape(result), strict=True):
            low, high = known.table().bounds(dim)
            assert low <= size <= high, f"{value.name} is {np.shape(result)} at {sizes}"


def table(*cases):
    ids = [case.model.graph.node[-1].op_type for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)
