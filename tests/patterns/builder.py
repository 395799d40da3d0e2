"""What a pattern is written with: a graph under construction, which also knows how to draw its inputs."""

import re
from dataclasses import dataclass, field
from functools import partial
from random import Random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support import evaluate

END = 2**63 - 1
FEEDS = 7
PATTERNS = []


def pattern(makes="", drops="", weight=1):
    """Register `function(g)`, which returns its outputs. The rewrite has fired if it made, or dropped, such a node."""

    def register(function):
        function.makes, function.drops = makes.split(), drops.split()
        PATTERNS.extend([function] * weight)
        PATTERNS.sort(key=lambda each: each.__module__)  # a seed must not depend on the order of imports
        return function

    return register


class UnfitError(Exception):
    """The opset lacks an operator, or the model has nothing that a disturbance could change."""


def _operator(op_type, reflected=False):
    def apply(self, other):
        swap = self.g.chance(0.5) if op_type in ("Add", "Mul") else reflected
        return self.g.op(op_type, *((other, self) if swap else (self, other)))

    return apply


@dataclass
class Value:
    g: "Graph"
    name: str

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __matmul__ = _operator("MatMul")


@dataclass
class Input:
    dims: list  # numbers, names and formulas
    dtype: type
    draw: object = None  # of a numpy generator and a shape; without it, ordinary data
    loose: set = field(default_factory=set)  # axes that are 1 in some feeds


class Graph:
    """`g.Relu(x)` adds a node. Python floats become constants of `g.dtype`, and integers and lists of int64."""

    def __init__(self, seed, opset, dtype, oddness):
        self.seed, self.opset, self.dtype = seed, opset, dtype
        self.oddness = oddness  # how often `mostly` leaves the usual choice
        self.random = Random(seed)
        self.graph = onnx.GraphProto(name="g")
        self.functions = []
        self.inputs = {}
        self.fixed = {}  # dims that have one size in all feeds
        self.first_sizes = {}  # dims that have a given size in feed 0
        self.padding = {}  # the name of each mask of [batch, length], and its value at a padded position
        self.doubles_in_loop = False  # whether a tensor doubles in each iteration, so that sizes must stay small
        self.is_traceable = True  # False if sizes that are folded into constants no longer show a length
        self.size_tests = set()  # outputs that only tell whether a size is 0
        self.is_idle = lambda sizes, feed: False  # whether an If around the whole model then gives constants
        self.loudest = 150.0  # the largest spread of ordinary data
        self.names = 0

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self.op, op_type)

    def pick(self, *options):
        if not options:
            raise UnfitError
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def mostly(self, usual, *odd):
        return self.pick(*odd) if self.chance(self.oddness) else usual

    def name(self, stem):
        self.names += 1
        return f"{stem.lower()}{self.names}"

    def input(self, *dims, dtype=None, draw=None):
        name, dtype = self.name("x"), dtype or self.dtype
        self.inputs[name] = Input(list(dims), dtype, draw)
        self.graph.input.append(helper.make_tensor_value_info(name, type_code(dtype), dims))
        return Value(self, name)

    def const(self, value, dtype=None):
        array = np.asarray(value, dtype or (self.dtype if type(value) is float else None))
        name = self.name("c")
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return Value(self, name)

    def weight(self, *shape):
        return self.const(np.random.default_rng(self.random.getrandbits(32)).uniform(-1, 1, shape), self.dtype)

    def op(self, op_type, *inputs, outputs=1, domain="", **keywords):
        """A keyword becomes an attribute or an input, whichever the opset has. None leaves it out."""
        inputs, keywords = list(inputs), {key: value for key, value in keywords.items() if value is not None}
        if not domain:
            schema = schema_of(op_type, self.opset)
            slots = [each.name for each in schema.inputs]
            for key in [key for key in keywords if key not in schema.attributes]:
                if key not in slots:
                    raise UnfitError
                inputs += [None] * (slots.index(key) + 1 - len(inputs))
                inputs[slots.index(key)] = keywords.pop(key)
            if any(isinstance(value, Value) for value in keywords.values()):
                raise UnfitError
        names = ["" if x is None else (x if isinstance(x, Value) else self.const(x)).name for x in inputs]
        results = [Value(self, self.name(op_type)) for _ in range(outputs)]
        self.graph.node.append(helper.make_node(op_type, names, [r.name for r in results], domain=domain, **keywords))
        return results if outputs > 1 else results[0]

    def cast(self, x, dtype):
        return self.Cast(x, to=type_code(dtype))

    def size(self, x, axis):
        """The size of an axis, as a vector of one element."""
        if self.opset >= 15 and self.chance(0.5):
            return self.Shape(x, start=axis, end=axis + 1 or None)
        return self.Unsqueeze(self.Gather(self.Shape(x), axis), axes=[0])

    def vector(self, *sizes):
        return self.Concat(*[[n] if isinstance(n, int) else n for n in sizes], axis=0)

    def cut(self, x, start, end, axis=-1, step=None):
        start, end = ([n] if isinstance(n, int) else n for n in (start, end))
        return self.Slice(x, starts=start, ends=end, axes=[axis], steps=step and [step])

    def branch(self, function, dtype=None):
        """The nodes that `function()` adds, as a branch of an If."""
        start = len(self.graph.node)
        result = helper.make_tensor_value_info(self.Identity(function()).name, type_code(dtype or self.dtype), None)
        body = helper.make_graph(self.graph.node[start:], self.name("branch"), [], [result])
        del self.graph.node[start:]
        return body

    def opsets(self):
        return [helper.make_opsetid(*each) for each in [("", self.opset), ("com.microsoft", 1), ("local", 1)]]

    def model(self):
        return helper.make_model(self.graph, opset_imports=self.opsets(), functions=self.functions, ir_version=10)

    def sizes(self, index):
        """Feed 0 has ordinary sizes. Later ones have more and more of 1 and 0."""
        choices = [[2, 3, 4], [2, 3, 4, 6], [1, 2, 5], [1, 1, 3], [0, 1, 2, 3], [0, 2, 3], [0, 0, 1, 2]][index]
        names = sorted({n for x in self.inputs.values() for dim in x.dims for n in re.findall("[a-z]+", str(dim))})
        sizes = {name: Random(f"{self.seed} {index} {name}").choice(choices) for name in names} | self.fixed
        return sizes | self.first_sizes if index == 0 else sizes

    def feeds(self):
        return [self.feed(index) for index in range(FEEDS)]

    def feed(self, index):
        sizes, feed = self.sizes(index), {}
        spread = {1: self.loudest, 2: 1e-4 if self.dtype == np.float16 else 1e-3}.get(index, 1.0)
        for name, x in self.inputs.items():
            rng = np.random.default_rng(Random(f"{self.seed} {index} {name}").getrandbits(32))
            shape = [dim if isinstance(dim, int) else evaluate(dim, sizes) for dim in x.dims]
            shape = [1 if axis in x.loose and index % 2 else n for axis, n in enumerate(shape)]
            if x.draw:
                data = x.draw(rng, shape)
            elif np.dtype(x.dtype).kind == "f":
                data = rng.normal(size=shape) * spread
            else:
                data = rng.integers(0, 2, shape) if x.dtype is bool else rng.integers(-9, 10, shape)
            feed[name] = np.asarray(data).astype(x.dtype)
        return feed


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def schema_of(op_type, opset):
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        raise UnfitError from None


def among(*values):
    """Draws each element from `values`."""
    return lambda rng, shape: rng.choice(values, shape)
