"""What ONNX Runtime really computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.feeds import Feed

Shapes = dict[str, tuple[int, ...]]


def graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    pending = [model.graph]
    while pending:
        graph = pending.pop()
        yield graph
        pending += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]


def stripped(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy that declares shapes on its inputs alone."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    for graph in graphs(bare):
        del graph.value_info[:]
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    return bare


def session(model: onnx.ModelProto | Path, optimized: bool = False) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model if isinstance(model, Path) else model.SerializeToString()
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def real_outputs(model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[dict[str, np.ndarray]]:
    names = [output.name for output in model.graph.output]
    run = session(stripped(model)).run
    return [dict(zip(names, run(names, feed))) for feed in feeds]


def real_shapes(model: onnx.ModelProto, feeds: Sequence[Feed]) -> list[Shapes]:
    """For each feed, return the shape of every computed tensor of the main graph."""
    probe = stripped(model)
    outputs = {output.name for output in probe.graph.output}
    nodes = [node for node in probe.graph.node if node.op_type != "Constant"]
    used = outputs | {name for node in nodes for name in node.input}
    # ONNX Runtime leaves some optional outputs unset unless a node reads them.
    names = [name for node in nodes for i, name in enumerate(node.output) if name and (i == 0 or name in used)]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
    run = session(probe).run
    return [{n: v.shape for n, v in zip(names, run(names, feed)) if isinstance(v, np.ndarray)} for feed in feeds]
