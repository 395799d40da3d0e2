"""Check the dims that the rewritten model declares against the real ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.helper import make_node, make_tensor_value_info

from symdims._algebra.expr import Dim
from symdims._algebra.parser import ParseError, parse
from symdims._graph.protos import bodies
from symdims._graph.walks import defined_values
from symdims._inference.assumptions import Metadata, declared_shapes
from symdims._inference.declared import declared_dim, declared_dims, is_own_name
from symdims._sizes.solver import Sizes, size_at
from symdims._verify.copies import PLAIN_TYPES, PREFIX, BodyKey, Copies, constant_node, strip_shapes
from symdims._verify.inputs.feeds import Feed

_MAX_SHOWN = 40  # Characters of a declared dim.
_COUNTS = ~0  # This identifies the first declaration, which has no name.


class SeenShape(NamedTuple):
    name: str
    declared: Sequence[int | str | None]
    real: list[int]


class DeclaredDims:
    """What the original declares in the same place is not the rewrite's claim, and may be stale."""

    def __init__(self, original: ir.Model, rewritten: Copies) -> None:
        self.path = rewritten.whole.with_name("probed.onnx")  # A bare copy whose last output reports the shapes.
        with rewritten.edited(self.path) as proto:
            self._probe = _ShapeProbe(proto.graph)
            strip_shapes(proto)
        self._inputs = declared_shapes(value for value in rewritten.model.graph.inputs if value.shape)
        self._input_names: dict[str, None] = {}
        for dims in self._inputs.values():
            self._input_names |= dict.fromkeys(dim for dim in dims if isinstance(dim, str))
        self._inherited: dict[tuple[str | None, int], set[tuple[int, int | str | None]]] = {}  # By name and rank.
        for value in defined_values(original.graph):
            old_dims = declared_dims(value)
            if old_dims is not None:
                self._inherited.setdefault((value.name, len(old_dims)), set()).update(enumerate(old_dims))
        self._plain_names = Metadata.read(rewritten.model).formulas
        self._formula = cache(self._read_formula)

    def first_false(self, feed: Feed, report: NDArray[Any]) -> str | None:
        """Describe the first false declaration, given the last output of the copy at `path`."""
        seen = []
        for name, dims in self._inputs.items():
            if isinstance(feed.get(name), np.ndarray):
                seen.append(SeenShape(name, dims, list(feed[name].shape)))
        seen += self._probe.read(report)
        sizes = self._meanings(seen)
        for shape in seen:
            if not self._holds(shape, sizes):
                declared = ", ".join(map(_shown, shape.declared))
                return f"{shape.name!r} is declared as [{declared}] but is {shape.real}"
        return None

    def bodies_not_run(self, reports: Sequence[NDArray[Any]]) -> set[BodyKey]:
        """Return the branches and loop bodies that ran for none of these reports."""
        keys = self._probe.keys
        ran = {key for report in reports for key, count in zip(keys, report[1:]) if count}
        return set(keys) - ran

    def _meanings(self, seen: Sequence[SeenShape]) -> Sizes:
        """Return the size that each declared dim stands for in a run.

        A name means the size of the first axis that bears it, and a formula what it computes.
        """
        first_sizes: Sizes = {}
        for shape in seen:
            for dim, size in zip(shape.declared, shape.real):
                if isinstance(dim, str):
                    first_sizes.setdefault(dim, size)
        sizes = dict(first_sizes)
        for text in first_sizes:
            formula = self._formula(text)
            computed = None if formula is None else size_at(formula, first_sizes)
            if computed is not None:
                sizes[text] = computed
        return sizes

    def _holds(self, shape: SeenShape, sizes: Sizes) -> bool:
        key = (shape.name, len(shape.declared))
        if len(shape.declared) != len(shape.real):
            return key in self._inherited
        for axis, (dim, size) in enumerate(zip(shape.declared, shape.real)):
            claimed = sizes[dim] if isinstance(dim, str) else dim
            if claimed not in (None, size) and (axis, dim) not in self._inherited.get(key, ()):
                return False
        return True

    def _read_formula(self, text: str) -> Dim | None:
        text = self._plain_names.get(text, text)
        if is_own_name(text, self._input_names):
            return None
        try:
            return parse(text, [name for name in self._input_names if name != text])
        except (ParseError, ZeroDivisionError):
            return None


def _shown(dim: int | str | None) -> str:
    text = "?" if dim is None else str(dim)
    return text if len(text) <= _MAX_SHOWN else text[:_MAX_SHOWN] + "..."


class _ShapeProbe:
    """Adds one output: for each value with a declared shape, a negative number that identifies it, then its dims.

    An If passes on the list of the branch that ran, and a Loop that of its last iteration.
    Each list starts with `_COUNTS`, and then says how often each graph has run, in any iteration.
    """

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.keys: list[BodyKey] = []  # These are in the order of the counts.
        self._declarations: list[tuple[str, Sequence[int | str | None]]] = [("", ())]
        self._count = 0
        self._graph_count = len(bodies(graph))
        self._used = {name for body in bodies(graph) for node in body.node for name in node.input}
        graph.output.append(self._instrument(graph, ()))

    def read(self, report: NDArray[Any]) -> list[SeenShape]:
        seen = []
        for number in report.tolist():
            if number < 0:
                name, declared = self._declarations[~number]
                seen.append(SeenShape(name, declared, []))
            else:
                seen[-1].real.append(number)
        return [shape for shape in seen if shape.name]

    def _instrument(self, graph: onnx.GraphProto, key: BodyKey, earlier: str = "") -> onnx.ValueInfoProto:
        """`earlier` is the list of a Loop's previous iteration."""
        nodes = list(graph.node)
        counts = self._constant(graph, [int(place == len(self.keys)) for place in range(self._graph_count)])
        self.keys.append(key)
        parts = []
        carried = graph.input[2:] if earlier else []
        for info in [*carried, *self._declared(graph)]:
            tensor = info.type.tensor_type
            if tensor.HasField("shape") and tensor.elem_type in PLAIN_TYPES:
                parts += [self._constant(graph, [~len(self._declarations)]), self._add(graph, "Shape", info.name)]
                dims = ir.serde.deserialize_tensor_shape(tensor.shape).dims
                self._declarations.append((info.name, tuple(map(declared_dim, dims))))
        inner = []
        for node in nodes:
            if node.op_type in ("If", "Loop") and not node.domain:
                inner.append(self._through(node, graph))
        for report in filter(None, [earlier, *inner]):
            places = self._constant(graph, range(1, 1 + self._graph_count))
            counts = self._add(graph, "Add", counts, self._add(graph, "Gather", report, places))
        report = self._add(graph, "Concat", self._constant(graph, [_COUNTS]), counts, *parts, *inner, axis=0)
        return make_tensor_value_info(report, onnx.TensorProto.INT64, None)

    def _declared(self, graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
        """Return the declared shapes that can be checked.

        A kernel need not produce an optional result that nothing reads.
        """
        produced: set[str] = set()
        for node in graph.node:
            produced.update(node.output[:1], self._used.intersection(node.output))
        return [*graph.output, *(info for info in graph.value_info if info.name and info.name in produced)]

    def _through(self, node: onnx.NodeProto, graph: onnx.GraphProto) -> str:
        """Give an If or a Loop of `graph` a further output, and return its name."""
        report = self._name()
        keyed = [(each.g, (each.name, *node.output)) for each in node.attribute if each.HasField("g")]
        if node.op_type == "If":
            for branch, key in keyed:
                branch.output.append(self._instrument(branch, key))
            node.output.append(report)
            return report
        # The list is a further carried value, and those come before the scan outputs.
        ((body, key),) = keyed
        carried, earlier = len(body.input) - 2, self._name()
        body.output.insert(1 + carried, self._instrument(body, key, earlier))
        body.input.append(make_tensor_value_info(earlier, onnx.TensorProto.INT64, None))
        start = self._constant(graph, [_COUNTS] + [0] * self._graph_count)
        node.input.extend([""] * (2 + carried - len(node.input)) + [start])
        node.output.extend([""] * (carried - len(node.output)))
        node.output.insert(carried, report)
        return report

    def _constant(self, graph: onnx.GraphProto, numbers: Sequence[int]) -> str:
        name = self._name()
        graph.node.insert(0, constant_node(name, numbers))  # It must stand before a Loop that reads it.
        return name

    def _add(self, graph: onnx.GraphProto, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self._name()
        graph.node.append(make_node(op_type, inputs, [name], **attributes))
        return name

    def _name(self) -> str:
        self._count += 1
        return f"{PREFIX}{self._count}"
