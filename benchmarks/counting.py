"""Count a model's nodes and attention blocks."""

from __future__ import annotations

from collections import Counter, defaultdict

import onnx

from benchmarks.runtime import graphs

_FUSED_ATTENTION = {"Attention", "GroupQueryAttention", "MultiHeadAttention", "QAttention"}
_AFTER_SOFTMAX = {"Cast", "Div", "Dropout", "Identity", "Mul", "Reshape", "Unsqueeze", "Where"}


def operators(model: onnx.ModelProto) -> Counter[str]:
    """Count the nodes of all graphs and functions. A Constant is as free as an initializer, and is left out."""
    bodies = [graph.node for graph in graphs(model)] + [function.node for function in model.functions]
    return Counter(node.op_type for nodes in bodies for node in nodes if node.op_type != "Constant")


def fused_attention(counts: Counter[str]) -> int:
    return sum(counts[op_type] for op_type in _FUSED_ATTENTION)


def attention_blocks(model: onnx.ModelProto) -> int:
    """Count the Softmax nodes whose result a MatMul or Einsum multiplies with a tensor that depends on the inputs."""
    readers: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
    varying = {info.name for info in model.graph.input} - {tensor.name for tensor in model.graph.initializer}
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node)
        if varying.intersection(node.input):
            varying.update(node.output)

    def weighs_values(name: str) -> bool:
        return any(
            (reader.op_type in ("Einsum", "MatMul") and varying.issuperset(reader.input))
            or (reader.op_type in _AFTER_SOFTMAX and weighs_values(reader.output[0]))
            for reader in readers[name]
        )

    return sum(node.op_type == "Softmax" and weighs_values(node.output[0]) for node in model.graph.node)
