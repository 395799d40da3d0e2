"""Seeded random graphs with dynamic dims.

A graph grows one recipe at a time. ONNX Runtime runs it after each, and a recipe stays only if some feeds still
run. The others are kept for the tests to try, since a graph that refuses some sizes makes demands. Some kill an older
ONNX Runtime, so a graph is grown in a `Worker`.
"""

import random
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.patterns.runtime import failed, runner
from tests.support import NEWEST_OPSET

INPUTS = {"x": ("a", "b"), "y": ("b", "c"), "image": ("n", 2, "a", "c"), "z": ("n", "b", 4), "v": ("c",)}
SIZES = (0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9)
OPSETS = (11, 12, 13, 15, 17, 18, 19, 21, 21, 23)
MAX_SIZE, MAX_ELEMENTS, MIN_RUNNING = 40, 4000, 3
RECIPES = []


class Unfit(Exception):
    """The graph has no value for this recipe, or cannot run it."""


def recipe(weight=1):
    def register(function):
        RECIPES.extend([function] * weight)
        return function

    return register


def random_feed(rng, sizes):
    numbers = np.random.default_rng(rng.getrandbits(32))
    shapes = {name: [sizes.get(dim, dim) for dim in dims] for name, dims in INPUTS.items()}
    arrays = {name: numbers.integers(-1, 3, shape).astype(np.float32) for name, shape in shapes.items()}
    return arrays | {"k": np.array(rng.randint(-2, 5)), "flag": np.array(rng.random() < 0.5)}


def value_info(name, example):
    if isinstance(example, list):
        return helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(example.dtype), None)


class RandomGraph:
    def __init__(self, seed, steps=9):
        self.rng = rng = random.Random(seed)
        self.opset = min(rng.choice(OPSETS), NEWEST_OPSET)
        self.sizes = [{dim: rng.choice(SIZES) for dim in "abcn"} for _ in range(10)]
        self.sizes += [dict.fromkeys("abcn", size) | {"n": min(size, 2)} for size in (0, 1, 2, 6)]
        self.feeds = [random_feed(rng, sizes) for sizes in self.sizes]
        self.runs = [dict(feed) for feed in self.feeds]  # every value, for each feed that still runs
        self.nodes, self.functions, self.pool = [], [], list(self.feeds[0])
        self.depth = self.serial = 0
        self.grow(steps)

    def grow(self, steps):
        for _ in range(steps):
            before = len(self.nodes), len(self.functions), list(self.pool), self.runs
            try:
                self.keep(self.rng.choice(RECIPES)(self))
            except Unfit:
                del self.nodes[before[0] :], self.functions[before[1] :]
                self.pool, self.runs = before[2:]

    def keep(self, names):
        """Run the graph, and offer these new values to later recipes."""
        names = [names] if isinstance(names, str) else names
        run = runner(f"the graph up to {names}", self.model([onnx.ValueInfoProto(name=name) for name in names]))
        runs = []
        for index, values in enumerate(self.runs):
            results = run(f"feed {index}", {name: values[name] for name in self.feeds[0]})
            if not failed(results):
                runs.append(values | dict(zip(names, results)))
        arrays = [values[name] for values in runs for name in names if isinstance(values[name], np.ndarray)]
        if len(runs) < MIN_RUNNING or any(np.prod(np.maximum(a.shape, 1)) > MAX_ELEMENTS for a in arrays):
            raise Unfit
        self.runs, self.pool = runs, self.pool + names

    def model(self, outputs=None):
        """By default, the outputs are the tensors that no node of the main graph reads."""
        if outputs is None:
            read = {name for node in self.nodes for name in node.input} | set(self.feeds[0])
            unread = [name for name in self.pool if name not in read] or self.pool[-1:]
            outputs = [value_info(name, self.example(name)) for name in unread]
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in INPUTS.items()]
        inputs += [helper.make_tensor_value_info("k", TensorProto.INT64, ())]
        inputs += [helper.make_tensor_value_info("flag", TensorProto.BOOL, ())]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs)
        return helper.make_model(graph, ir_version=10, opset_imports=self.imports(), functions=self.functions)

    def imports(self):
        return [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]

    def name(self):
        self.serial += 1
        return f"t{self.serial}"

    def add(self, op_type, *inputs, outputs=None, **attributes):
        """Add a node. An input that is no name becomes a constant; None leaves an input or attribute out."""
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in inputs]
        results = [self.name() for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results if outputs else results[0]

    def constant(self, value):
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        return self.add("Constant", value=onnx.numpy_helper.from_array(array))

    def with_axes(self, op_type, x, axes, since=13, **attributes):
        if self.opset < since or axes is None:
            return self.add(op_type, x, axes=axes or None, **attributes)
        return self.add(op_type, x, axes, **attributes)

    def example(self, name):
        return self.runs[-1][name]

    def rank(self, name):
        return self.example(name).ndim

    def axis(self, name):
        if not self.rank(name):
            raise Unfit
        return self.rng.randrange(-self.rank(name), self.rank(name))

    def choose(self, *options):
        return self.rng.choice(options)

    def pick(self, accepts):
        """Mostly a recent value, so that chains form."""
        names = [name for name in self.pool if all(accepts(values[name]) for values in self.runs)]
        if not names:
            raise Unfit
        return self.rng.choice(names[-2:] if self.rng.random() < 0.6 else names)

    def tensor(self, dtype=None, ranks=range(5)):
        dtype = dtype or self.choose(np.float32, np.float32, np.float32, np.int64)
        return self.pick(lambda x: isinstance(x, np.ndarray) and x.dtype == dtype and x.ndim in ranks)

    def like(self, name):
        example = self.example(name)
        return self.tensor(example.dtype, [example.ndim])

    def number(self, constants=(0, 1, 2, 3, -1)):
        """A small int64 scalar: a constant, a size, or an earlier result."""
        kind = self.rng.random()
        if kind < 0.25:
            return self.constant(self.choose(*constants))
        if kind < 0.6:
            x = self.tensor(ranks=range(1, 5))
            if all(max(values[x].shape) <= MAX_SIZE for values in self.runs):
                return self.add("Gather", self.add("Shape", x), self.axis(x))
        return self.pick(lambda x: isinstance(x, np.ndarray) and x.dtype == np.int64 and is_small_scalar(x))

    def vector(self, *entries):
        """Of numbers and names of scalars."""
        parts = [self.with_axes("Unsqueeze", x, [0]) if isinstance(x, str) else [x] for x in entries]
        return self.add("Concat", *parts, axis=0)

    def numbers(self, count, constants=(0, 1, 2, 3, -1)):
        return self.vector(
            *(self.choose(*constants) if self.rng.random() < 0.5 else self.number(constants) for _ in range(count))
        )

    @contextmanager
    def nested(self):
        """Yields a list that receives the nodes added meanwhile, which then leave the main graph."""
        if self.depth == 2:
            raise Unfit
        start, pool, runs, nodes = len(self.nodes), self.pool, self.runs, []
        self.depth += 1
        try:
            yield nodes
        finally:
            self.depth -= 1
        nodes += self.nodes[start:]
        del self.nodes[start:]
        self.pool, self.runs = pool, runs

    def result(self, name):
        """A copy of `name` to return from a subgraph."""
        return value_info(self.add("Identity", name), self.example(name))

    def stand_in(self, node_output):
        """Let a value of the main graph play a subgraph's input while the subgraph grows."""
        self.keep(node_output)
        return value_info(node_output, self.example(node_output))


def is_small_scalar(array):
    return array.shape == () and -MAX_SIZE <= array <= MAX_SIZE


@recipe(6)
def arithmetic(g):
    op_type = g.choose("Add", "Sub", "Sub", "Mul", "Div", "Div", "Mod", "Min", "Max", "Neg", "Abs", "Sign", "Pow")
    a = g.number() if g.rng.random() < 0.8 else g.tensor(np.int64)
    if op_type in ("Neg", "Abs", "Sign"):
        return g.add(op_type, a)
    if op_type == "Pow":
        return g.add("Pow", a, g.choose(0, 1, 2, 2.0, 3))
    if op_type in ("Div", "Mod"):
        divisor = g.choose(2, 3, 4, -2, -3, g.add("Add", g.add("Abs", g.number()), 1))
        return g.add(op_type, a, divisor, fmod=g.choose(0, 1) if op_type == "Mod" else None)
    return g.add(op_type, a, g.number((1, 2, 3, 5, -1, -4)))


def condition(g):
    if g.rng.random() < 0.2:
        return g.tensor(np.bool_, [0])
    flag = g.add(g.choose("Equal", "Less", "Greater", "LessOrEqual"), g.number(), g.number())
    if g.rng.random() < 0.3:
        return g.add(g.choose("And", "Or", "Xor"), flag, g.add("Not", condition(g)))
    return flag


@recipe(2)
def comparison(g):
    flag = condition(g)
    return g.choose(g.add("Where", flag, g.number(), g.number()), g.add("Cast", flag, to=TensorProto.INT64))


@recipe(2)
def through_float(g):
    to, dtype = g.choose((TensorProto.FLOAT, np.float32), (TensorProto.DOUBLE, np.float64))
    value = g.add("Cast", g.number(), to=to)
    for _ in range(g.choose(1, 1, 2, 3)):
        op_type = g.choose("Mul", "Div", "Div", "Add", "Sub", "Max", "Floor", "Ceil", "Neg", "Round", "Sqrt", "Pow")
        if op_type in ("Floor", "Ceil", "Neg", "Round", "Sqrt"):
            value = g.add(op_type, value)
        elif g.rng.random() < 0.3:
            value = g.add(op_type, value, g.add("Cast", g.number(), to=to))
        else:
            value = g.add(op_type, value, dtype(g.choose(0.5, 2, 3, 0.7, 1.5, 0.1, 7, -2, 1 / 3)))
    if g.rng.random() < 0.2:
        return g.add(
            "Range",
            dtype(g.choose(0, 0.5, 6)),
            g.add("Min", g.add("Max", value, dtype(-9)), dtype(30)),
            dtype(g.choose(1, 0.5, 0.3, -1, 3)),
        )
    return g.add("Cast", value, to=TensorProto.INT64)


@recipe()
def through_narrow_integer(g):
    value = g.add("Mul", g.number(), g.choose(1, 1, -1, 50, 2**15, 2**31, 2**40, 2**61))
    to = g.choose(
        TensorProto.INT8,
        TensorProto.UINT8,
        TensorProto.INT32,
        TensorProto.UINT32,
        TensorProto.UINT64,
        TensorProto.BOOL,
        TensorProto.FLOAT16,
        TensorProto.INT16,
    )
    value = g.add("Cast", value, to=to)
    if g.rng.random() < 0.4:
        value = g.add(g.choose("Add", "Sub", "Mul", "Max"), value, g.add("Cast", g.number(), to=to))
    return g.add("Cast", value, to=TensorProto.INT64)


@recipe(2)
def shape_of(g):
    x = g.tensor()
    if g.opset >= 15 and g.rng.random() < 0.5:
        return g.add("Shape", x, start=g.choose(None, 1, -1, -7), end=g.choose(None, 2, -1, 9))
    return g.choose(g.add("Shape", x), g.add("Size", x), g.numbers(g.choose(1, 2, 4)))


@recipe(2)
def filled(g):
    if g.rng.random() < 0.5:
        return g.add("Range", g.number(), g.number(), g.choose(1, 1, 2, 3, -1, -2, g.number()))
    value = onnx.numpy_helper.from_array(g.choose(np.float32, np.int64)([g.choose(0, 1, 3)]))
    return g.add("ConstantOfShape", g.numbers(g.choose(1, 2, 3)), value=value)


@recipe(4)
def slice_(g):
    x = g.tensor()
    bounds = (0, 1, 2, 5, -1, -2, -5, 2**63 - 1, -(2**63), 2**31 - 1, -(2**63) + 1)
    return g.add("Slice", x, g.numbers(1, bounds), g.numbers(1, bounds), [g.axis(x)], [g.choose(1, 1, 1, 2, 3, -1, -2)])


@recipe(4)
def reshape(g):
    x = g.tensor()
    own = [g.add("Gather", g.add("Shape", x), axis) for axis in range(g.rank(x))]
    entries = [g.choose(dim, dim, dim, 0, g.number()) for dim in own]
    change = g.choose("shuffle", "merge", "split", "none")
    if change == "shuffle":
        g.rng.shuffle(entries)
    elif change == "merge" and len(own) > 1:
        entries[-2:] = [g.add("Mul", *own[-2:])]
    elif change == "split" and own:
        entries[-1:] = [g.add("Div", own[-1], 2), 2]
    if not entries or g.rng.random() < 0.5:
        start = g.rng.randint(0, len(entries))
        entries[start : start + g.choose(0, 1, 2)] = [-1]
    return g.add("Reshape", x, g.vector(*entries), allowzero=g.choose(0, 0, 1) if g.opset >= 14 else None)


@recipe(2)
def pad(g):
    x = g.tensor(ranks=range(1, 5))
    amounts = [0] * 2 * g.rank(x)
    for _ in range(2):
        amounts[g.rng.randrange(len(amounts))] = g.choose(1, 2, -1, g.number())
    return g.add("Pad", x, g.vector(*amounts), mode=g.choose("constant", "constant", "reflect", "edge"))


def window_attributes(g, dilated=True):
    auto_pad = g.choose(None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID")
    return {
        "kernel_shape": [g.choose(1, 2, 3) for _ in range(2)],
        "strides": [g.choose(1, 2, 3) for _ in range(2)],
        "dilations": [g.choose(1, 1, 2) for _ in range(2)] if dilated else None,
        "pads": None if auto_pad else [g.choose(0, 0, 1) for _ in range(4)],
        "auto_pad": auto_pad,
    }


@recipe(2)
def conv(g):
    op_type, attributes = g.choose("Conv", "Conv", "ConvTranspose"), window_attributes(g)
    if op_type == "ConvTranspose":
        attributes["output_padding"] = [g.rng.randrange(stride) for stride in attributes["strides"]]
    weight = np.ones((2, 2, *attributes["kernel_shape"]), np.float32)
    return g.add(op_type, g.tensor(np.float32, [4]), weight, **attributes)


@recipe(2)
def pool(g):
    op_type, x = g.choose("MaxPool", "AveragePool", "LpPool"), g.tensor(np.float32, [4])
    if g.rng.random() < 0.15:
        return g.add(f"Global{op_type}", x)
    attributes = window_attributes(g, dilated=op_type == "MaxPool" or g.opset >= 19)
    return g.add(op_type, x, ceil_mode=g.choose(None, 1), **attributes)


@recipe(2)
def resize(g):
    x, nothing = g.tensor(np.float32, [4]), np.zeros(0, np.float32)
    if g.rng.random() < 0.5:
        return g.add("Resize", x, nothing, [1.0, 1.0, *(g.choose(1, 2, 0.5, 1.5, 0.7, 1 / 3) for _ in range(2))])
    sizes = g.add("Concat", g.add("Slice", g.add("Shape", x), [0], [2]), g.numbers(2), axis=0)
    return g.add("Resize", x, nothing, nothing if g.opset < 13 else None, sizes)


@recipe(4)
def broadcast(g):
    x = g.tensor()
    other = g.tensor(g.example(x).dtype)
    kind = g.choose("Add", "Mul", "Max", "Where", "Expand", "Expand", "MatMul")
    if kind == "Where":
        return g.add("Where", g.add("Less", x, other), x, g.tensor(g.example(x).dtype))
    if kind == "Expand":
        return g.add("Expand", x, g.choose(g.add("Shape", other), g.numbers(g.choose(1, 2, 3), (1, 1, 2))))
    return g.add(kind, x, other)


@recipe(3)
def layout(g):
    x = g.tensor()
    kind = g.choose("Transpose", "Unsqueeze", "Squeeze", "Flatten", "Tile", "Concat", "Concat", "Blocks")
    if kind == "Transpose":
        return g.add(kind, x, perm=g.rng.sample(range(g.rank(x)), g.rank(x)) or None)
    if kind in ("Unsqueeze", "Squeeze"):
        return g.with_axes(kind, x, g.choose([g.axis(x)], [0], None))
    if kind == "Tile":
        return g.add(kind, x, g.vector(*(g.choose(1, 2) for _ in range(g.rank(x) - 1)), g.number()))
    if kind == "Blocks":
        return g.add(g.choose("SpaceToDepth", "DepthToSpace"), g.tensor(np.float32, [4]), blocksize=2)
    return g.add(kind, x, *[g.like(x)] * (kind == "Concat"), axis=g.axis(x))


@recipe()
def split(g):
    x = g.tensor()
    axis, count = g.axis(x), g.choose(2, 3)
    if g.opset < 13 or g.rng.random() < 0.5:
        return g.add("Split", x, axis=axis, outputs=count, num_outputs=count if g.opset >= 18 else None)
    first = g.number()
    rest = g.choose(g.add("Sub", g.add("Gather", g.add("Shape", x), axis), first), g.number())
    return g.add("Split", x, g.vector(first, rest), axis=axis, outputs=2)


@recipe(2)
def reduce(g):
    x = g.tensor()
    kind = g.choose("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin", "ReduceMean", "ArgMax", "CumSum")
    if kind == "CumSum":
        return g.add(kind, x, g.axis(x), exclusive=g.choose(0, 1), reverse=g.choose(0, 1))
    if kind == "ArgMax":
        return g.add(kind, x, axis=g.axis(x), keepdims=g.choose(0, 1))
    axes = g.choose(None, [g.axis(x)])
    return g.with_axes(kind, x, axes, 13 if kind == "ReduceSum" else 18, keepdims=g.choose(0, 1))


@recipe(2)
def gather(g):
    x = g.tensor(ranks=range(1, 5))
    indices = g.choose(g.number(), g.tensor(np.int64, range(3)), g.add("Range", 0, g.number(), 1))
    kind = g.choose("Gather", "Gather", "GatherElements", "GatherND", "ScatterND")
    if kind == "GatherND":
        return g.add(kind, x, g.with_axes("Unsqueeze", indices, [-1]))
    if kind == "ScatterND":
        index = g.choose(0, 1, -1)
        return g.add(kind, x, [[index]], g.add("Gather", g.like(x), [0]))
    return g.add(kind, x, indices, axis=g.axis(x))


@recipe(2)
def data_dependent(g):
    x = g.tensor()
    kind = g.choose("NonZero", "NonZero", "TopK", "Compress", "Unique")
    if kind == "TopK":
        return g.add(kind, x, g.numbers(1), axis=g.axis(x), outputs=2)
    if kind == "Compress":
        return g.add(kind, x, g.add("Cast", g.tensor(ranks=[1]), to=TensorProto.BOOL), axis=g.choose(None, g.axis(x)))
    return g.add(kind, x)


@recipe(2)
def sequence(g):
    x = g.tensor(np.float32, range(1, 5))
    kind = g.choose("SplitToSequence", "SequenceConstruct", "use", "use", "use")
    if kind == "SplitToSequence":
        return g.add(
            kind,
            x,
            g.choose(None, 2, g.numbers(2), g.add("Add", g.add("Abs", g.number()), 1)),
            axis=g.axis(x),
            keepdims=g.choose(0, 1),
        )
    if kind == "SequenceConstruct":
        return g.add(kind, x, g.like(x))
    items = g.pick(lambda value: isinstance(value, list))
    return g.choose(
        lambda: g.add("SequenceAt", items, g.number()),
        lambda: g.add("SequenceLength", items),
        lambda: g.add("SequenceInsert", items, x, g.choose(None, g.number())),
        lambda: g.add("SequenceErase", items, g.choose(None, g.number())),
        lambda: g.add("ConcatFromSequence", items, axis=g.choose(0, 1, -1), new_axis=g.choose(0, 1)),
    )()


@recipe(2)
def if_(g):
    flag, branches, first = condition(g), [], None
    for _ in range(2):
        with g.nested() as nodes:
            g.grow(g.choose(0, 1, 2, 3))
            name = (
                g.tensor() if first is None else g.tensor(first.dtype, g.choose([first.ndim], [first.ndim], range(5)))
            )
            first, output = g.example(name), g.result(name)
        branches.append(helper.make_graph(nodes, g.name(), [], [output]))
    return g.add("If", flag, then_branch=branches[0], else_branch=branches[1])


def body_graph(g, nodes, inputs, outputs):
    names = {info.name for info in inputs}
    return helper.make_graph([node for node in nodes if node.output[0] not in names], g.name(), inputs, outputs)


@recipe(2)
def loop(g):
    x, limit = g.tensor(), g.add("Min", g.number(), 3)
    start, items = g.choose(np.True_, np.True_, condition(g)), g.add("SequenceEmpty")
    with g.nested() as nodes:
        inputs = [g.stand_in(name) for name in (g.constant(0), g.constant(np.True_), g.add("Identity", x))]
        for info in inputs[:2]:
            info.type.tensor_type.shape.SetInParent()
        turn, go, carried = (info.name for info in inputs)
        g.grow(g.choose(0, 1, 2, 3))
        grown = g.like(carried)
        if g.rank(carried) and g.rng.random() < 0.4:  # only ONNX Runtime would accept unequal other dims
            grown = g.add("Concat", carried, g.choose(x, carried), axis=0)
            g.keep(grown)
        go_on = g.add("Identity", g.choose(go, go, g.add("Less", turn, g.number())))
        inputs.append(value_info(g.name(), []))
        appended = value_info(g.add("SequenceInsert", inputs[-1].name, g.tensor(np.float32)), [])
        outputs = [value_info(go_on, np.True_), g.result(grown), appended]
        outputs += [g.result(g.tensor()) for _ in range(g.choose(0, 1))]
    if g.depth and len(outputs) > 3:  # after no turn at all, its shape would depend on what the body declares
        limit, start = g.add("Max", limit, 1), np.True_
    return g.add("Loop", limit, start, x, items, body=body_graph(g, nodes, inputs, outputs), outputs=len(outputs) - 1)


def nonempty(g, x):
    """An empty tensor can make Scan kill the process."""
    return g.add("Pad", x, [1] * g.rank(x) + [0] * g.rank(x))


@recipe()
def scan(g):
    state, x = g.tensor(), g.tensor(np.float32, range(1, 5))
    axis = g.axis(x)
    x, output_axis = nonempty(g, x), g.choose(0, -1)
    with g.nested() as nodes:
        inputs = [g.stand_in(g.add("Identity", state)), g.stand_in(g.add("Gather", x, 0, axis=axis))]
        g.grow(g.choose(0, 1, 2))
        outputs = [g.result(g.like(inputs[0].name))]
        each = nonempty(g, g.tensor(ranks=range(1, 5)))
        g.keep(each)
        outputs.append(g.result(each))
    body = body_graph(g, nodes, inputs, outputs)
    return g.add(
        "Scan",
        state,
        x,
        body=body,
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_output_axes=[output_axis],
        outputs=2,
    )


@recipe()
def function(g):
    """Called twice, the second time with other arguments."""
    outer = list(g.pool)
    with g.nested() as nodes:
        g.grow(g.choose(1, 2, 3))
        output = g.result(g.tensor())
    read = set(names_read(nodes))
    parameters, name = [value for value in outer if value in read], g.name()
    g.functions.append(helper.make_function("local", name, parameters, [output.name], nodes, g.imports()))
    others = [g.like(value) if isinstance(g.example(value), np.ndarray) else value for value in parameters]
    return [g.add(name, *arguments, domain="local") for arguments in (parameters, others)]


def names_read(nodes):
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from names_read(attribute.g.node)
