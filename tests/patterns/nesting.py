"""Disturbances that move a run of nodes into a body."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.patterns.builder import UnfitError, among, type_code
from tests.patterns.disturbances import change_attribute, graphs_in, input_size, named_dims, read_by, rename


def declaration(name, array):
    return helper.make_tensor_value_info(name, type_code(array.dtype), None)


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
    can_idle = is_whole and all(node.op_type == "Constant" for node in other.node)
    kind = g.pick("input", "constant", "size", "size")
    if kind == "size":
        dim, bound = g.pick(*named_dims(g)), g.pick(0, 0, 1, -1)
        condition = g.Greater(input_size(g, dim), bound)
        g.is_idle = lambda sizes, feed: can_idle and sizes[dim] <= bound
    elif kind == "input":
        condition = g.input(dtype=bool, draw=among(True, True, False))
        g.is_idle = lambda sizes, feed, name=condition.name: can_idle and not feed[name]
    else:
        condition = g.const(True)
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
    if rest or g.chance(0.3):
        initial += [g.const(np.ones_like(tensors[name])).name for name in results]
        body.input.extend(declaration(g.name("last"), tensors[name]) for name in results)
    turns = g.pick(
        lambda: g.const(g.pick(0, 1, 2)),
        lambda: g.input(dtype=np.int64, draw=among(0, 1, 2)),
        lambda: input_size(g, g.pick(*named_dims(g))),
    )()
    g.doubles_in_loop = step[0] == "Concat"
    final, g.is_idle = g.name("final"), lambda sizes, feed: False
    loop = helper.make_node("Loop", [turns.name, g.const(True).name, *initial], [final, *results], body=body)
    g.graph.node.extend([loop, *rest])
    if g.chance(0.5):
        g.graph.output.add(name=final)


def nest_in_function(g, tensors):
    body, results, rest = cut_out(g, tensors)
    g.graph.initializer.extend(body.initializer)
    reads = sorted(name for name in read_by(body) if not name.startswith("inner"))
    outputs = [info.name for info in body.output]
    g.functions.append(helper.make_function("local", body.name, reads, outputs, body.node, g.opsets()))
    g.graph.node.extend([helper.make_node(body.name, reads, results, domain="local"), *rest])


def shadow_names(g, tensors):
    """A body's inputs and initializers take names of the main graph that the body does not read."""
    body = g.pick(*graphs_in(g.graph)[1:])
    outer = [*tensors, *[tensor.name for tensor in g.graph.initializer if tensor.name not in tensors]]
    free = [name for name in outer if name not in read_by(body)]
    g.random.shuffle(free)
    rename(body, {each.name: name for each, name in zip([*body.input[::-1], *body.initializer], free)})
