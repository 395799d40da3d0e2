"""From a seed to a disturbed pattern that ONNX Runtime runs."""

from copy import deepcopy
from random import Random

import numpy as np
import onnx

from tests.patterns import (  # noqa: F401
    attention,
    control_flow,
    cpu_kernels,
    disturbances,
    fusions,
    layouts,
    load_time,
    nesting,
    padding,
    simplifications,
    spellings,
    weights,
)
from tests.patterns.builder import PATTERNS, Graph, UnfitError, type_code
from tests.patterns.runtime import failed, runner
from tests.support import NEWEST_OPSET

OPSETS = [min(opset, NEWEST_OPSET) for opset in [*range(6, NEWEST_OPSET + 1), 13, 17, 18, 20, 23, 23, 24, 25]]
DTYPES = [np.float32] * 6 + [np.float16] * 3 + [np.float64]

# In this order, each with its chance. Those that nest come late, as the others only look at the main graph.
DISTURBANCES = {
    disturbances.change_attribute: 0.3,
    disturbances.change_operator: 0.07,
    disturbances.swap_operands: 0.07,
    disturbances.change_constant: 0.12,
    disturbances.broadcast_constant: 0.1,
    disturbances.add_twin: 0.07,
    disturbances.change_input_dim: 0.2,
    disturbances.fix_dim: 0.15,
    disturbances.freeze_input: 0.08,
    disturbances.hide_sizes: 0.12,
    disturbances.make_overridable: 0.12,
    disturbances.use_constant_nodes: 0.1,
    disturbances.add_output: 0.12,
    disturbances.add_reader: 0.12,
    nesting.nest_in_function: 0.06,
    nesting.nest_in_if: 0.2,
    nesting.nest_in_loop: 0.15,
    nesting.shadow_names: 0.6,
    disturbances.ask_if_empty: 0.15,
    disturbances.pass_input_through: 0.06,
    disturbances.declare_shapes: 0.12,
}
# If `1 - mask` becomes `1 * mask`, the other number marks the padding.
MAY_INVERT_MASKS = (disturbances.change_operator, disturbances.swap_operands, disturbances.change_constant)


class NeverRunsError(Exception):
    """ONNX Runtime runs no spelling of a pattern. The pattern is at fault, unless the runtime is an older one."""


def pattern_of(seed):
    return PATTERNS[seed % len(PATTERNS)]


def is_misread(g):
    """Below opset 11 these may not count from the end. ONNX Runtime runs them, but infers a false rank."""
    graphs = disturbances.graphs_in(g.graph)
    nodes = [node for graph in graphs for node in graph.node if node.op_type in ("Squeeze", "Unsqueeze")]
    return g.opset < 11 and any(axis < 0 for node in nodes for each in node.attribute for axis in each.ints)


def tensors_of(g, label):
    """The main graph's tensors on feed 0, from which its outputs also get their types."""
    if is_misread(g):
        raise UnfitError
    probe, feed = g.model(), g.feed(0)
    outputs = {info.name for info in probe.graph.output}
    inner = [name for node in g.graph.node for name in node.output if name and name not in outputs]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    values = runner(label, probe)("feed 0", feed)
    if failed(values):
        raise UnfitError(values)
    tensors = feed | {info.name: x for info, x in zip(probe.graph.output, values) if isinstance(x, np.ndarray)}
    for info in g.graph.output:
        info.type.tensor_type.elem_type = type_code(tensors[info.name].dtype)
    return tensors


def builder(pattern, seed, opsets=OPSETS, dtypes=DTYPES, oddness=0.15):
    """It takes several tries, as not every spelling exists, or has a kernel, for each opset and dtype."""
    random = Random(seed)
    for index in range(50):
        g = Graph(f"{seed}.{index}", random.choice(opsets), random.choice(dtypes), oddness)
        try:
            outputs = pattern(g)
            for output in outputs if isinstance(outputs, list) else [outputs]:
                g.graph.output.add(name=output.name)
            return g, tensors_of(g, f"draft {g.seed}")
        except UnfitError as error:
            reason = error
    raise NeverRunsError(f"{pattern.__name__} never runs: {reason}")


def undisturbed(pattern, seed):
    return builder(pattern, seed, opsets=[18, min(23, NEWEST_OPSET)], dtypes=[np.float32], oddness=0)[0]


def generate(seed):
    """Return the graph, its tensors on feed 0, and the names of the disturbances in it."""
    (g, tensors), applied = builder(pattern_of(seed), seed), []
    for disturb, chance in DISTURBANCES.items():
        for index in range(3 if g.chance(chance) else 0):
            changed = deepcopy(g, {id(g.random): g.random})
            try:
                disturb(changed, tensors)
                g, tensors = changed, tensors_of(changed, f"{disturb.__name__} {index}")
            except UnfitError:
                continue
            applied.append(disturb.__name__)
            if disturb in MAY_INVERT_MASKS:
                g.padding = dict.fromkeys(g.padding)
            break
    return g, tensors, applied
