"""Free the batch of an export that was fixed at 1: symdims, and what users are told to do without it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import symdims
from benchmarks import runtime
from benchmarks.models import Model
from benchmarks.results import Score
from benchmarks.scoring import Reference, attempt
from benchmarks.tools import Loader, Tool


def score_freeing(model: Model, tools: Mapping[str, Tool]) -> Iterator[Score]:
    """Each row of a result must be what the original gives for that row."""
    original, feeds = model.load(), model.feeds()
    outputs = []
    for feed in feeds:
        rows = [{name: row[None] for name, row in zip(feed, each)} for each in zip(*feed.values())]
        alone = Reference.of(original, rows).outputs
        outputs.append({name: np.concatenate([each[name] for each in alone]) for name in alone[0]})
    reference = Reference(feeds, outputs, quantized=False)
    for name, tool in tools.items():
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder) / "result.onnx"
            error = attempt(tool, original, model.name, output).error
            broken = "" if error else reference.fault(output)
        figures = {"right": int(not error and not broken), "failed": int(bool(error)), "broken": int(bool(broken))}
        yield Score(name, model.name, model.group, dict(figures), error or broken)


def _symdims(model: onnx.ModelProto, _: str) -> onnx.ModelProto:
    return symdims.optimize(model, dynamic_axes={value.name: {0: "batch"} for value in model.graph.input})


def _rename(model: onnx.ModelProto, _: str) -> onnx.ModelProto:
    bare = runtime.stripped(model)
    for value in bare.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return bare


def _rename_and_reshape(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """A constant target that starts with 1 starts with -1 instead, or with 0 if it has a -1 already."""
    model = _rename(model, name)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in stored and stored[node.input[1]].dims:
            target = numpy_helper.to_array(stored[node.input[1]]).copy()
            if target[:1].tolist() == [1]:
                target[0] = 0 if -1 in target else -1
                node.input[1] = f"{node.output[0]}/target"
                graph.initializer.append(numpy_helper.from_array(target, node.input[1]))
                del node.attribute[:]  # allowzero
    return model


def _onnxslim() -> Tool:
    import onnxslim

    def run(model: onnx.ModelProto, _: str) -> onnx.ModelProto:
        rest = {x.name: [str(dim.dim_value) for dim in x.type.tensor_type.shape.dim[1:]] for x in model.graph.input}
        result: onnx.ModelProto = onnxslim.slim(model, input_shapes=[f"{n}:-1,{','.join(d)}" for n, d in rest.items()])
        return result

    return run


TOOLS: dict[str, Loader] = {
    "symdims": lambda: _symdims,
    "rename the input dim": lambda: _rename,
    "rename, and -1 in each Reshape": lambda: _rename_and_reshape,
    "onnxslim": _onnxslim,
}
