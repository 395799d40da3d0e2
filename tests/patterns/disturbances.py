"""Changes that fit any pattern. Each takes the graph and its tensors on feed 0, and is kept if the model still runs."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.patterns.builder import Input, UnfitError, Value, schema_of, type_code

SIBLINGS = ["Add Sub Mul Div Max", "ReduceMean ReduceSum ReduceMax", "Softmax LogSoftmax", "Sin Cos", "Erf Tanh Neg"]


def change_attribute(g, tensors, nodes=None):
    """Any that the opset's schema has, so that new ones are met without being listed here."""
    nodes = [node for node in nodes or g.graph.node if not node.domain]
    options = [(node, a) for node in nodes for a in schema_of(node.op_type, g.opset).attributes.values()]
    options = [(node, a) for node, a in options if a.name != "saturate"]  # it makes a Cast to float give garbage
    node, attribute = g.pick(*[(node, a) for node, a in options if a.type.name in ("INT", "INTS", "FLOAT")])
    old = next((a for a in node.attribute if a.name == attribute.name), None)
    if attribute.type.name == "INTS":
        value = list(old.ints) if old else []
        value = g.pick(value[::-1], [n - 1 for n in value], g.random.sample(value, len(value)), [*value, 0]) or [1]
    elif attribute.name in ("stash_type", "softmax_precision", "to"):
        value = g.pick(1, 10, 11)
    else:
        value = (
            g.pick(0.0, 0.5, 2.0)
            if attribute.type.name == "FLOAT"
            else g.pick(0, 1, 2, -1, -2)
            if "ax" in attribute.name
            else g.mostly(g.pick(0, 1), 2, -1)
        )
    if old:
        node.attribute.remove(old)
    node.attribute.append(helper.make_attribute(attribute.name, value))


def change_operator(g, tensors):
    node, family = g.pick(*[(n, f.split()) for n in g.graph.node for f in SIBLINGS if n.op_type in f.split()])
    node.op_type = g.pick(*family)


def swap_operands(g, tensors):
    node = g.pick(*[node for node in g.graph.node if len(node.input) > 1])
    node.input[-2:] = node.input[-2:][::-1]


def nudged(g, array):
    array = array.copy()
    if array.size:
        index = g.random.randrange(array.size)
        old = array.flat[index].item()
        new = g.pick(old * 1.01, old / 2, -old) if array.dtype.kind == "f" else g.pick(old - 1, 1 - old, 0)
        array.flat[index] = np.array(new).astype(array.dtype)
    return array


def constant(g):
    used = {name for node in g.graph.node for name in node.input} - set(g.inputs)
    return g.pick(*[tensor for tensor in g.graph.initializer if tensor.name in used])


def change_constant(g, tensors):
    tensor = constant(g)
    tensor.CopyFrom(numpy_helper.from_array(nudged(g, numpy_helper.to_array(tensor)), tensor.name))


def broadcast_constant(g, tensors):
    tensor = constant(g)
    tensor.dims[:] = g.pick([1, *tensor.dims], [*tensor.dims, 1], [1, 1, 1, 1, *tensor.dims])


def make_overridable(g, tensors):
    tensor = constant(g)
    default = numpy_helper.to_array(tensor)
    values = [default, nudged(g, default)]
    g.inputs[tensor.name] = Input(list(default.shape), default.dtype, lambda rng, _: values[rng.integers(2)])
    g.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def use_constant_nodes(g, tensors):
    for tensor in [tensor for tensor in g.graph.initializer if tensor.name not in g.inputs]:
        g.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        g.graph.initializer.remove(tensor)


def freeze_input(g, tensors):
    info = g.pick(*[info for info in g.graph.input if info.name.startswith("x")])
    g.graph.initializer.append(numpy_helper.from_array(tensors[info.name], info.name))
    g.fixed |= {dim: n for dim, n in g.sizes(0).items() if any(dim in str(d) for d in g.inputs[info.name].dims)}
    del g.inputs[info.name]
    g.graph.input.remove(info)


def change_input_dim(g, tensors):
    """It becomes 1, or loses its name and is 1 at times."""
    info = g.pick(*[info for info in g.graph.input if info.name.startswith("x")])
    axis, dim = g.pick(*enumerate(info.type.tensor_type.shape.dim))
    if g.chance(0.4):
        dim.dim_value = g.inputs[info.name].dims[axis] = 1
    else:
        dim.dim_param = g.pick("", g.name("n"))
        g.inputs[info.name].loose.add(axis)


def fix_dim(g, tensors):
    name, size = g.pick(*[name for name in g.sizes(0) if name not in g.fixed]), g.pick(0, 1, 1, 2, 3)
    g.fixed[name] = size
    for dim in [dim for info in g.graph.input for dim in info.type.tensor_type.shape.dim]:
        if name in dim.dim_param.split():
            dim.dim_value = size if dim.dim_param == name else -1
    for dim in [dim for info in g.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_value < 0]:
        dim.Clear()


def inner_value(g, tensors):
    outputs = {info.name for info in g.graph.output}
    return g.pick(*[name for node in g.graph.node for name in node.output if name in tensors.keys() - outputs])


def add_output(g, tensors):
    g.graph.output.add(name=inner_value(g, tensors))


def add_reader(g, tensors):
    g.graph.output.add(name=g.op(g.pick("Identity", "Abs", "Shape"), Value(g, inner_value(g, tensors))).name)


def pass_input_through(g, tensors):
    """As an output it may be declared differently."""
    name = g.pick(*[name for name in g.inputs if all(info.name != name for info in g.graph.output)])
    shape = g.pick(tensors[name].shape, [None] * tensors[name].ndim, None)
    g.graph.output.append(helper.make_tensor_value_info(name, type_code(tensors[name].dtype), shape))


def graphs_in(graph):
    return [graph, *[inner for n in graph.node for a in n.attribute if a.HasField("g") for inner in graphs_in(a.g)]]


def read_by(graph):
    return {name for inner in graphs_in(graph) for node in inner.node for name in node.input if name}


def rename(graph, names):
    for inner in graphs_in(graph):
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for each in [*inner.input, *inner.output, *inner.initializer]:
            each.name = names.get(each.name, each.name)


def declare_shapes(g, tensors):
    """As many exporters do, by onnx's inference. It is wrong about Attention and about what may be overridden."""
    overridable = any(tensor.name in g.inputs for tensor in g.graph.initializer)
    if overridable or any(node.op_type == "Attention" for graph in graphs_in(g.graph) for node in graph.node):
        raise UnfitError
    g.graph.CopyFrom(onnx.shape_inference.infer_shapes(g.model()).graph)


def named_dims(g):
    """An input and an axis for each."""
    dims = [(info.name, *each) for info in g.graph.input for each in enumerate(info.type.tensor_type.shape.dim)]
    return {dim.dim_param: (name, axis) for name, axis, dim in dims if dim.dim_param.isalpha()}


def input_size(g, dim):
    name, axis = named_dims(g)[dim]
    return g.Gather(g.Shape(Value(g, name)), axis)


def ask_if_empty(g, tensors):
    """Further outputs, which tell by an If whether each size is 0."""
    for dim in named_dims(g):
        no, yes = (g.branch(lambda n=n: g.const(n), np.int64) for n in (0, 1))
        answer = g.If(g.Greater(input_size(g, dim), 0), then_branch=no, else_branch=yes)
        g.graph.output.add(name=answer.name)
        g.size_tests.add(answer.name)


def hide_sizes(g, tensors):
    """From ONNX Runtime, which then meets them for the first time in the result."""
    readers = helper.make_graph(g.graph.node, "readers", [], [])
    del g.graph.node[:]
    inputs = [Value(g, name) for name in g.inputs if tensors[name].ndim]
    rename(readers, {x.name: g.Reshape(x, g.Abs(g.Shape(x))).name for x in inputs})
    g.graph.node.extend(readers.node)


def add_twin(g, tensors):
    """A second copy on the same inputs, which differs in one place: what the two share must really be equal."""
    twin = helper.make_graph(g.graph.node, "twin", [], g.graph.output)
    rename(twin, {name: g.name("twin") for node in twin.node for name in node.output if name})
    g.pick(change_attribute, change_operator, swap_operands)(g, tensors)
    g.graph.node.extend(twin.node)
    g.graph.output.extend(twin.output)
