"""Draw the calls of symdims that a generated model is put through: each target, and the options in combinations."""

import re
from contextlib import suppress
from copy import deepcopy

import onnx
from onnx import numpy_helper

from tests.patterns.builder import FEEDS, UnfitError
from tests.patterns.cases import case_of
from tests.patterns.disturbances import graphs_in, read_by
from tests.patterns.generator import generate, pattern_of, tensors_of
from tests.support import NEWEST_OPSET, dims_of

TARGETS = ["ort", "cpu", "onnx"]
INDEX_PARTS = [":", ":", ":", "0", "-1", "1", "-1:", ":1", "1:", ":2", "-2:", ":-1", "::2", "::-1", "1:1"]
# No pattern has these numbers as constants, so an export leaves no doubt about where they came from.
EXPORTED_LENGTHS = [11, 13, 17, 19, 23]
EXPORTED_BATCHES = [1, 1, 1, 7]
COUNT_BY_DATA = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


def cases_of(seed):
    """Return the seed's cases, and the disturbances in them. The second case, if any, is an export of the first."""
    g, tensors, disturbances = generate(seed)
    about = f"seed {seed}: {pattern_of(seed).__name__}, disturbed by {disturbances}"
    case = case_of(g, about)
    case.calls = plain_calls(g)
    case.calls.append(("optimize", combined_options(g, tensors)))
    cases = [case]
    if g.chance(0.4) and not g.doubles_in_loop:
        with suppress(UnfitError):  # it has no dim to free, or does not run at the exported sizes
            cases.append(exported_case(g, about))
    return cases, disturbances


def plain_calls(g):
    """Return a call for each target, and at times one out of the ordinary."""
    calls = [("optimize", {"target": target}) for target in TARGETS]
    if g.chance(0.4):
        declared = {dim for info in g.graph.input for dim in dims_of(info)}
        sizes = g.sizes(g.random.randrange(FEEDS))
        pins = {dim: size for dim, size in sizes.items() if dim in declared and g.chance(0.6)}
        target = {"target": g.pick(*TARGETS)}
        odd = [("optimize", target | {"dims": pins}), ("FusePass", target), ("SimplifyShapesPass", {}), ("infer", {})]
        calls.append(g.pick(*odd))
    if g.chance(0.25):
        calls = [(entry, options | {"allow_empty": True}) for entry, options in calls]
    return calls


def combined_options(g, tensors, chance=0.55):
    """Draw `keep`, `opset`, `freeze` and `pack`. The last two are likelier where they have something to do."""
    options = {"target": g.pick(*TARGETS)}
    if g.chance(chance):
        options["keep"] = kept_outputs(g, tensors)
    if g.chance(chance):
        options["opset"] = g.pick(g.random.randint(7, NEWEST_OPSET), g.random.randint(g.opset + 1, g.opset + 8))
        options["opset"] = min(options["opset"], NEWEST_OPSET)
    is_overridable = any(tensor.name in g.inputs for tensor in g.graph.initializer)
    if g.chance(0.7 if is_overridable else 0.1):
        options["freeze"] = True
    if g.chance(0.9 if g.padding else 0.1):
        options["pack"] = True
    if g.chance(0.2):
        options["allow_empty"] = True
    return options


def kept_outputs(g, tensors):
    """Draw one or two outputs or inner tensors, each whole or in part, and at times a glob for all outputs."""
    outputs = [info.name for info in g.graph.output if info.name not in g.inputs]
    computed = [name for node in g.graph.node for name in node.output if name in tensors]
    names = [g.pick(*outputs or computed)]
    if g.chance(0.4):
        names.append(g.pick(*computed))
    kept = [name + drawn_index(g, tensors[name].shape) for name in dict.fromkeys(names)]
    if g.chance(0.2):
        kept.append("*")
    return kept


def drawn_index(g, shape):
    if not shape or g.chance(0.25):
        return ""
    parts = []
    for size in shape:
        part = g.pick(*INDEX_PARTS)
        is_out_of_range = ":" not in part and not -size <= int(part) < size
        parts.append(":" if is_out_of_range else part)
    count = g.random.randint(1, len(shape))
    parts = g.pick(parts[:count], parts[:count], ["...", *parts[-count:]])
    return f"[{', '.join(parts)}]"


def exported_case(g, about):
    """Fix sizes as an exporter does, and ask for the batch, a length or both to be freed again."""
    g = deepcopy(g)
    open_dims = [dim for dim in g.sizes(0) if dim not in g.fixed]
    lengths = [dim for dim in open_dims if dim != "batch"]
    frees_batch = "batch" in open_dims and (not lengths or g.chance(0.7))
    freed = []
    if not frees_batch or (lengths and g.chance(0.3)):
        freed.append(g.pick(*lengths))
    is_static = g.chance(0.7)
    for x in g.inputs.values():
        x.loose.clear()

    if is_static:
        g.fixed |= {dim: size for dim, size in g.sizes(0).items() if dim not in freed}
    if frees_batch:
        g.fixed["batch"] = g.pick(*EXPORTED_BATCHES)
    g.first_sizes = {dim: g.pick(*EXPORTED_LENGTHS) for dim in freed}
    tensors = tensors_of(g, "the source of the export")

    case = case_of(g, f"an export of {about}")
    case.model = g.model()
    dynamic_axes = fix_inputs(case.model.graph, g, tensors, freed, frees_batch)
    if not dynamic_axes:
        raise UnfitError
    if is_static and (g.is_traceable or not freed):
        fold_sizes(case.model.graph, tensors)
    remaining = {name for node in case.model.graph.node for name in node.output}
    options = combined_options(g, tensors, chance=0.25) | {"dynamic_axes": dynamic_axes}
    if any(text.split("[")[0] not in remaining | {"*"} for text in options.get("keep", [])):
        del options["keep"]
    case.calls = [("optimize", options)]
    return case


def fix_inputs(graph, g, tensors, lengths, frees_batch):
    """Declare the exported sizes as numbers, and return the `dynamic_axes` that undo it for the batch and `lengths`."""
    dynamic_axes = {}
    for info in graph.input:
        for axis, formula in enumerate(g.inputs[info.name].dims):
            names = set(re.findall("[a-z]+", str(formula)))
            if names <= {*g.fixed, *lengths}:
                info.type.tensor_type.shape.dim[axis].dim_value = tensors[info.name].shape[axis]
            elif names & {*lengths}:
                raise UnfitError  # the axis stays dynamic, and would have to follow the freed one
            if frees_batch and formula == "batch":
                dynamic_axes.setdefault(info.name, {})[axis] = "batch"
            elif names & {*lengths}:
                dynamic_axes.setdefault(info.name, {})[axis] = "length_" + "_".join(sorted(names))
    return dynamic_axes


def fold_sizes(graph, tensors):
    """Replace what the main graph computes from shapes and constants alone by its value, as tracing does."""
    if any(node.op_type in COUNT_BY_DATA for inner in graphs_in(graph) for node in inner.node):
        return  # tracing would fix the count, and the export would differ from its source
    inputs = {info.name for info in graph.input}
    constants = {tensor.name for tensor in graph.initializer} - inputs
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    folded = set()
    for node in graph.node:
        operands = set(node.input) - {""}
        reads_sizes = node.op_type in ("Shape", "Size") or (operands & folded and operands <= folded | constants)
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        if reads_sizes and not has_body and all(name in tensors for name in node.output):
            folded.update(node.output)
    conditions = {node.input[0] for node in graph.node if node.op_type == "If"}
    if folded & (conditions | {info.name for info in graph.output}):
        return  # as a constant, it would show no link to the axis

    nodes = [node for node in graph.node if folded.isdisjoint(node.output)]
    needed = read_by(onnx.GraphProto(node=nodes))
    values = [
        onnx.helper.make_node("Constant", [], [name], value=numpy_helper.from_array(tensors[name]))
        for name in sorted(folded & needed)
    ]
    rebuilt = onnx.GraphProto(node=[*values, *nodes])
    del graph.node[:]
    graph.node.extend(rebuilt.node)
    for inner in graphs_in(graph):
        del inner.value_info[:]
