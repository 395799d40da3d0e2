"""From a seed to a disturbed pattern that ONNX Runtime runs."""

from copy import deepcopy
from random import Random

import numpy as np
import onnx

from tests.patterns import attention, fusions, simplifications  # noqa: F401 (they register the patterns)
from tests.patterns.builder import PATTERNS, Graph, UnfitError, type_code
from tests.patterns.disturbances import DISTURBANCES
from tests.patterns.runtime import failed, runner

OPSETS = [*range(6, onnx.defs.onnx_opset_version() + 1), 13, 17, 18, 20, 23, 23, 24, 25]
DTYPES = [np.float32] * 6 + [np.float16] * 3 + [np.float64]


def pattern_of(seed):
    return PATTERNS[seed % len(PATTERNS)]


def tensors_of(g, label):
    """The main graph's tensors on feed 0, from which its outputs also get their types."""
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


def undisturbed(seed):
    """Not every spelling exists, or has a kernel, for each opset and dtype."""
    random = Random(seed)
    for index in range(50):
        g = Graph(f"{seed}.{index}", random.choice(OPSETS), random.choice(DTYPES))
        try:
            outputs = pattern_of(seed)(g)
            for output in outputs if isinstance(outputs, list) else [outputs]:
                g.graph.output.add(name=output.name)
            return g, tensors_of(g, f"draft {index}")
        except UnfitError as error:
            reason = error
    raise AssertionError(f"{pattern_of(seed).__name__} never runs: {reason}")


def generate(seed):
    """The graph, and the names of the disturbances in it."""
    (g, tensors), applied = undisturbed(seed), []
    for disturb, chance in DISTURBANCES.items():
        for index in range(3 if g.chance(chance) else 0):
            changed = deepcopy(g, {id(g.random): g.random})
            try:
                disturb(changed, tensors)
                g, tensors = changed, tensors_of(changed, f"{disturb.__name__} {index}")
            except UnfitError:
                continue
            applied.append(disturb.__name__)
            break
    return g, applied
