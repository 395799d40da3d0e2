"""Changes that fit any pattern. Each takes the graph and its tensors on feed 0, and is kept if the model still runs."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.patterns.builder import Input, UnfitError, Value, among, schema_of, type_code

SIBLINGS = ["Add Sub Mul Div Max", "ReduceMean ReduceSum ReduceMax", "Softmax LogSoftmax", "Sin Cos", "Erf Tanh Neg"]


def declaration(name, array):
    return helper.make_tensor_value_info(name, type_code(array.dtype), None)


def change_attribute(g, tensors, nodes=None):
    """Any that the opset's schema has, so that new ones are met without being listed here."""
    nodes = [node for node in nodes or g.graph.node if not node.domain]
    options = [(node, a) for node in nodes for a in schema_of(node.op_type, g.opset).attributes.values()]
    node, attribute = g.pick(*[(node, a) for node, a in options if a.type.name in ("INT", "INTS", "FLOAT")])
    old = next((a for a in node.attribute if a.name == attribute.name), None)
    if attribute.type.name == "INTS":
        value = list(old.ints) if old else []
        value = g.pick(value[::-1], [n - 1 for n in value], g.random.sample(value, len(value)), [*value, 0]) or [1]
    elif attribute.name in ("stash_type", "softmax_precision", "to"):
        value = g.pick(1, 10, 11)
    else:
        value = g.pick(0.0, 0.5, 2.0) if attribute.type.name == "FLOAT" else g.pick(0, 0, 1, 1, 2, -1, -2)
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


def cut_out(g, tensors):
    """Take a run of nodes, often all, as a body. Gives it, the names that it must supply, and the nodes after it."""
    nodes = list(g.graph.node)
    start = g.pick(0, g.random.randrange(len(nodes)))
    end = g.pick(len(nodes), g.random.randint(start + 1, len(nodes)))
    body, rest = (helper.make_graph(part, g.name("body"), [], []) for part in (nodes[start:end], nodes[end:]))
    del g.graph.node[start:]
    needed = read_by(rest) | {info.name for info in g.graph.output}
    made = [name for node in body.node for name in node.output if name]
    results = [name for name in made if name in needed]
    if not results or not tensors.keys() >= set(results):
        raise UnfitError
    body.output.extend(declaration(name, tensors[name]) for name in results)
    rename(body, {name: g.name("inner") for name in made})
    own = read_by(body) - read_by(g.graph) - needed - set(g.inputs)
    for tensor in [tensor for tensor in g.graph.initializer if tensor.name in own and g.chance(0.5)]:
        body.initializer.append(tensor)
        g.graph.initializer.remove(tensor)
    return body, results, rest.node


def input_size(g):
    """A named dim, and its size as a scalar."""
    dims = [(info, *each) for info in g.graph.input for each in enumerate(info.type.tensor_type.shape.dim)]
    info, axis, dim = g.pick(*[each for each in dims if each[2].dim_param.isalpha()])
    return dim.dim_param, g.Gather(g.Shape(Value(g, info.name)), axis)


def nest_in_if(g, tensors):
    """The other branch gives constants, or is a disturbed copy that may be unable to run."""
    body, results, rest = cut_out(g, tensors)
    is_whole, other = not rest and not g.graph.node, onnx.GraphProto()
    other.CopyFrom(body)
    if g.chance(0.5):
        del other.node[:]
        for info, name in zip(other.output, results):
            ones = numpy_helper.from_array(np.ones_like(tensors[name]))
            other.node.append(helper.make_node("Constant", [], [info.name], value=ones))
    elif g.chance(0.7):
        change_attribute(g, tensors, other.node)
    kind = g.pick("input", "constant", "size", "size")
    if kind == "size":
        (dim, size), bound = input_size(g), g.pick(0, 0, 1, -1)
        condition = g.Greater(size, bound)
        if bound == 0 and is_whole and all(node.op_type == "Constant" for node in other.node):
            g.guarded.add(dim)
    else:
        condition = g.input(dtype=bool, draw=among(True, True, False)) if kind == "input" else g.const(True)
    if g.chance(0.5):
        condition, body, other = g.Not(condition), other, body
    g.graph.node.extend([helper.make_node("If", [condition.name], results, then_branch=body, else_branch=other), *rest])


def nest_in_loop(g, tensors):
    """One value that the body reads is carried, and changes or grows. The results are carried too, or stacked."""
    body, results, rest = cut_out(g, tensors)
    local = {tensor.name for tensor in body.initializer}
    outer = g.pick(*[name for name in sorted(read_by(body) - local) if name in g.inputs and not g.inputs[name].draw])
    turn, go, again, state, changed = (g.name(stem) for stem in ("turn", "go", "again", "state", "changed"))
    if g.chance(0.7):
        rename(body, {outer: state})
    step = g.mostly(("Neg", [state], {}), ("Identity", [state], {}), ("Concat", [state, state], {"axis": 0}))
    body.node.extend([helper.make_node("Identity", [go], [again]), helper.make_node(*step[:2], [changed], **step[2])])
    flag, count = (helper.make_tensor_value_info(go, 9, []), helper.make_tensor_value_info(turn, 7, []))
    body.input.extend([count, flag, declaration(state, tensors[outer])])
    body.output.insert(0, declaration(changed, tensors[outer]))
    body.output.insert(0, helper.make_tensor_value_info(again, 9, []))
    initial = [outer]
    if rest or g.chance(0.5):
        initial += [g.const(np.ones_like(tensors[name])).name for name in results]
        body.input.extend(declaration(g.name("last"), tensors[name]) for name in results)
    turns = g.pick(
        lambda: g.const(g.pick(0, 1, 2)), lambda: g.input(dtype=np.int64, draw=among(0, 1, 2)), lambda: input_size(g)[1]
    )()
    final = g.name("final")
    loop = helper.make_node("Loop", [turns.name, g.const(True).name, *initial], [final, *results], body=body)
    g.graph.node.extend([loop, *rest])
    if g.chance(0.5):
        g.graph.output.add(name=final)


def shadow_names(g, tensors):
    """A body's inputs and initializers take names of the main graph that the body does not read."""
    body = g.pick(*graphs_in(g.graph)[1:])
    outer = [*tensors, *[tensor.name for tensor in g.graph.initializer if tensor.name not in tensors]]
    free = [name for name in outer if name not in read_by(body)]
    g.random.shuffle(free)
    rename(body, {each.name: name for each, name in zip([*body.input[::-1], *body.initializer], free)})


def declare_shapes(g, tensors):
    """As many exporters do, by onnx's inference. It is wrong about Attention and about what may be overridden."""
    overridable = any(tensor.name in g.inputs for tensor in g.graph.initializer)
    if overridable or any(node.op_type == "Attention" for graph in graphs_in(g.graph) for node in graph.node):
        raise UnfitError
    g.graph.CopyFrom(onnx.shape_inference.infer_shapes(g.model()).graph)


# In this order, each with its chance. Those that nest come late, as the others only look at the main graph.
DISTURBANCES = {
    change_attribute: 0.3,
    change_operator: 0.07,
    swap_operands: 0.07,
    change_constant: 0.12,
    broadcast_constant: 0.1,
    change_input_dim: 0.2,
    fix_dim: 0.15,
    freeze_input: 0.08,
    make_overridable: 0.12,
    use_constant_nodes: 0.1,
    add_output: 0.12,
    add_reader: 0.12,
    nest_in_if: 0.2,
    nest_in_loop: 0.15,
    shadow_names: 0.6,
    pass_input_through: 0.06,
    declare_shapes: 0.15,
}
