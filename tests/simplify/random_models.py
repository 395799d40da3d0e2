"""Random graphs of layout operators and shape arithmetic, as exporters write them, that run at every size."""

import random

import numpy as np
import onnx
from onnx import helper

SIZES = [{"a": 2, "b": 3}, {"a": 1, "b": 1}, {"a": 5, "b": 1}, {"a": 4, "b": 4}, {"a": 0, "b": 2}, {"a": 3, "b": 0}]


class Builder:
    """Each value is a name and its rank, so no step can rest on a size."""

    def __init__(self, seed, opset):
        self.rng, self.opset = random.Random(seed), opset
        self.nodes, self.count = [], 0
        self.values = [("x", 3), ("y", 2)]

    def add(self, op_type, *inputs, **attributes):
        self.count += 1
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{self.count}"], **attributes))
        return f"v{self.count}"

    def const(self, numbers, dtype=np.int64):
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(numbers, dtype)))

    def with_axes(self, op_type, value, axes):
        return self.add(op_type, value, axes=axes) if self.opset < 13 else self.add(op_type, value, self.const(axes))

    def dim(self, value, axis):
        if self.opset >= 15 and self.rng.random() < 0.4:
            return self.add("Shape", value, start=axis, end=axis + 1)
        return self.with_axes("Unsqueeze", self.add("Gather", self.add("Shape", value), self.const(axis)), [0])

    def dims(self, value, rank):
        return [self.dim(value, axis) for axis in range(rank)]

    def reshaped(self, value, dims):
        allowzero = {"allowzero": 1} if self.opset >= 14 and self.rng.random() < 0.7 else {}
        return self.add("Reshape", value, self.add("Concat", *dims, axis=0), **allowzero), len(dims)

    def transpose(self, value, rank):
        return self.add("Transpose", value, perm=self.rng.sample(range(rank), rank)), rank

    def unsqueeze(self, value, rank):
        return self.with_axes("Unsqueeze", value, [self.rng.randint(0, rank)]), rank + 1

    def merge(self, value, rank):
        dims, axis = self.dims(value, rank), self.rng.randrange(max(rank - 1, 1))
        if rank > 1:
            dims[axis : axis + 2] = [self.rng.choice([self.add("Mul", *dims[axis : axis + 2]), self.const([-1])])]
        return self.reshaped(value, dims)

    def regroup(self, value, rank):
        """Merge the leading axes, perhaps swap the last two, and reshape to the old dims in some order."""
        flat = self.add("Flatten", value, axis=self.rng.randrange(rank))
        flat = self.add("Transpose", flat) if self.rng.random() < 0.6 else flat
        dims, turn = self.dims(value, rank), self.rng.randrange(rank)
        return self.reshaped(flat, dims[turn:] + dims[:turn])

    def expand(self, value, rank):
        other, other_rank = self.rng.choice(self.values)
        lead = self.rng.choice([self.dim(other, self.rng.randrange(other_rank)), self.const([1]), self.const([2])])
        rest = [self.rng.choice([dim, self.const([1])]) for dim in self.dims(value, rank)]
        expanded = self.add("Expand", value, self.add("Concat", lead, *rest, axis=0))
        if self.rng.random() < 0.5:
            partner = self.rng.choice([value, self.add("Sin", expanded)])
            expanded = self.add(self.rng.choice(["Add", "Mul", "Sub"]), expanded, partner)
        return expanded, rank + 1

    def fill(self, value, rank):
        one = onnx.numpy_helper.from_array(np.array([self.rng.choice([0, 1, 2])], np.float32))
        filled = self.add("ConstantOfShape", self.add("Shape", value), value=one)
        return self.add(self.rng.choice(["Add", "Mul", "Sub"]), *self.rng.sample([filled, value], 2)), rank

    def bound(self, value, axis):
        number = self.rng.choice([0, 0, 1, 2, -1, -2, 2**63 - 1])
        if self.rng.random() < 0.5 or number > 2:
            return self.const([number])
        other, rank = self.rng.choice(self.values)
        size = self.dim(value, axis) if self.rng.random() < 0.6 else self.dim(other, self.rng.randrange(rank))
        return self.add(self.rng.choice(["Add", "Sub"]), size, self.const([number]))

    def slice(self, value, rank):
        axis = self.rng.randrange(rank)
        if self.opset < 10:
            start, end = self.rng.choice([0, 1, -1]), self.rng.choice([-1, 2, 2**62])
            return self.add("Slice", value, starts=[start], ends=[end], axes=[axis]), rank
        step = self.const([self.rng.choice([1, 1, 1, 2, -1])])
        start = self.rng.choice([self.const([0]), self.bound(value, axis)])
        return self.add("Slice", value, start, self.bound(value, axis), self.const([axis]), step), rank

    def concat(self, value, rank):
        axis = self.rng.randrange(rank)
        joined = self.add("Concat", value, self.add("Cos", value), axis=axis)
        if self.opset < 13 or self.rng.random() < 0.5:
            return joined, rank
        sizes = self.rng.sample([self.dim(value, axis), self.dim(value, axis), self.const([0])], 3)
        names = [f"{joined}_{index}" for index in range(3)]
        self.nodes.append(helper.make_node("Split", [joined, self.add("Concat", *sizes, axis=0)], names, axis=axis))
        return self.add("Concat", *self.rng.sample(names, 2), axis=axis), rank

    def cast(self, value, rank):
        return self.add("Cast", self.add("Cast", value, to=self.rng.choice([1, 6, 9, 11])), to=1), rank

    def arithmetic(self, value, rank):
        a = self.add("Sub", self.dim(value, self.rng.randrange(rank)), self.const([self.rng.choice([0, 3])]))
        size = self.add(self.rng.choice(["Div", "Mul", "Add"]), a, self.const([2]))
        return self.add("Add", value, self.add("Cast", size, to=1)), rank

    def branch(self, value, rank):
        size = self.add("Gather", self.add("Shape", value), self.const(self.rng.randrange(rank)))
        flag = self.add("Greater", size, self.const(self.rng.choice([-1, 0, 1])))
        branches = {}
        for name in ("then_branch", "else_branch"):
            outer, values = self.nodes, list(self.values)
            self.nodes = []
            result, _ = self.rng.choice([self.transpose, self.regroup, self.slice, self.arithmetic])(value, rank)
            branches[name] = helper.make_graph(self.nodes, name, [], [helper.make_tensor_value_info(result, 1, None)])
            self.nodes, self.values = outer, values
        return self.add("If", flag, **branches), rank


def random_model(seed, opset, steps=7):
    builder = Builder(seed, opset)
    kinds = ["transpose", "unsqueeze", "merge", "regroup", "slice", "concat", "cast", "arithmetic"]
    kinds += ["expand"] * (opset >= 8) + ["fill", "branch"] * (opset >= 9)
    for _ in range(steps):
        value, rank = builder.values[-1] if builder.rng.random() < 0.8 else builder.rng.choice(builder.values)
        builder.values.append(getattr(builder, builder.rng.choice(kinds) if rank < 5 else "merge")(value, rank))
    inputs = [helper.make_tensor_value_info("x", 1, ["a", "b", 2]), helper.make_tensor_value_info("y", 1, ["b", 1])]
    results = dict([builder.values[-1], builder.rng.choice(builder.values[2:])])
    outputs = [helper.make_tensor_value_info(name, 1, [None] * rank) for name, rank in results.items()]
    graph = helper.make_graph(builder.nodes, "random", inputs, outputs)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
