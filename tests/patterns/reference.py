"""What a result must give, from runs of the original in ONNX Runtime and from NumPy. It uses nothing of symdims."""

import fnmatch
from functools import cache
from itertools import combinations

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.old_runtime import gives_another_shape
from tests.patterns.disturbances import graphs_in, rename
from tests.patterns.runtime import attempt, failed, runner
from tests.support import computed_tensors

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


class Reference:
    """Runs the source of a case on its feeds, and gives the outputs that `keep` and `freeze` ask for."""

    def __init__(self, case, keep=(), freeze=False):
        self.case = case
        self.model = onnx.ModelProto()
        self.model.CopyFrom(case.source)
        outputs = [info.name for info in self.model.graph.output]
        self.indices = kept_indices(outputs, keep or ["*"])
        self.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.indices if name not in outputs)

        self.frozen = {tensor.name for tensor in self.model.graph.initializer if freeze}
        inputs = [info for info in case.source.graph.input if info.name not in self.frozen]
        del self.model.graph.input[:]
        self.model.graph.input.extend(inputs)
        self.feeds = [{name: x for name, x in feed.items() if name not in self.frozen} for feed in case.feeds]
        self.runner = cache(lambda optimized: runner("the original", self.model, optimized))
        self.outputs = cache(lambda index, optimized=False: self.run(f"feed {index}", self.feeds[index], optimized))
        self.noise = cache(self.measure_noise)
        self.other_roundings = cache(self.round_otherwise)

    def run(self, label, feed, optimized=False):
        return self.kept(self.runner(optimized)(label, feed))

    def kept(self, outputs):
        """Index the outputs as `keep` says. An index that is out of range is an error, like a failed run."""
        if failed(outputs):
            return outputs
        arrays = dict(zip((info.name for info in self.model.graph.output), outputs))
        try:
            return [np.asarray(arrays[name][index]) for name, index in self.indices.items()]
        except IndexError as error:
            return error

    def accepted(self, pins):
        """Return the feeds that meet the pins, and that the original runs."""
        pinned = [index for index, sizes in enumerate(self.case.sizes) if pins.items() <= sizes.items()]
        return [index for index in pinned if not failed(self.outputs(index))]

    def measure_noise(self, index):
        """Measure how far each output moves when the data moves by its last bit. Masks and constants stay."""
        rng = np.random.default_rng(0)
        feed, expected = self.feeds[index], self.outputs(index)
        noise = [np.zeros(x.shape) for x in expected]
        for trial in range(8):
            moved = dict(feed)
            for name in self.case.data:
                x = feed[name]
                moved[name] = np.asarray(np.nextafter(x, x * rng.choice([0, 2], x.shape).astype(x.dtype)))
            outputs = self.run(f"feed {index}, moved {trial}", moved)
            if failed(outputs):
                continue
            for total, before, after in zip(noise, expected, outputs):
                if after.shape == before.shape:
                    np.maximum(total, np.nan_to_num(np.abs(after.astype(float) - before), posinf=0), out=total)
        return [4 * total for total in noise]

    def round_otherwise(self, index):
        """ONNX Runtime skips some roundings to float16, and a rewrite may change which. Run with none, and with all."""
        wide = widened(self.model)
        if wide == self.model:
            return []
        feed = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in self.feeds[index].items()}
        found = [self.kept(runner("the widened original", wide)(f"feed {index}", feed))]
        if self.case.dtype != "float16":  # only Casts round
            found.append(self.kept(attempt("the evaluator", by_evaluator, self.model, self.feeds[index])))
        types = [x.dtype for x in self.outputs(index)]
        return [list(map(np.asarray, outputs, types)) for outputs in found if not failed(outputs)]


def kept_indices(outputs, keep):
    """Return NumPy's index for each name that stays: outputs first, in their order, and then inner tensors."""
    indices = {}
    for text in keep:
        name, bracket, index = text.partition("[")
        for match in fnmatch.filter(outputs, name) or [name]:
            if bracket:
                indices[match] = eval(f"np.s_[{index}")
            indices.setdefault(match, ...)
    order = [name for name in outputs if name in indices] + [name for name in indices if name not in outputs]
    return {name: indices[name] for name in order}


class Batch:
    """A feed among other rows. With a freed batch, its rows of the result are what the original gives for it alone."""

    def __init__(self, reference, index, dynamic_axes):
        own = reference.feeds[index]
        batch_axes = {name: axis for name, axes in dynamic_axes.items() for axis in axes if axes[axis] == "batch"}
        if any(list(axes.values()).count("batch") > 1 for axes in dynamic_axes.values()):
            batch_axes = {}  # rows that lie along two axes cannot be joined
        self.count = [1, 2, 3][index % 3] if batch_axes else 1
        self.place = index % self.count
        self.feed = own
        if self.count == 1:
            return

        other = dict(own)
        for name in batch_axes:
            other[name] = np.flip(own[name]).copy()  # a mask stays a mask, and an index stays in range
            if name in reference.case.data:
                other[name] *= -0.75
        if failed(reference.run(f"the rows beside feed {index}", other)):
            other = own
        rows = [own if place == self.place else other for place in range(self.count)]
        self.feed = own | {name: np.concatenate([row[name] for row in rows], axis) for name, axis in batch_axes.items()}

    def own_rows(self, output, expected):
        """Cut the feed's rows out of the one axis that has grown. Any other shape is left for the comparison."""
        if output.ndim != expected.ndim:
            return output
        grown = [axis for axis in range(output.ndim) if output.shape[axis] != expected.shape[axis]]
        if len(grown) != 1 or output.shape[grown[0]] != self.count * expected.shape[grown[0]]:
            return output
        axis, size = grown[0], expected.shape[grown[0]]
        layouts = []
        for blocks in range(1, size + 1):  # the batch may be an inner factor of the axis, as after Concat(x, x)
            if size % blocks == 0:
                positions = np.arange(self.count * size).reshape(blocks, self.count, -1)[:, self.place]
                layouts.append(output.take(positions.ravel(), axis))
        return min(layouts, key=lambda rows: np.sum(~np.isclose(rows, expected, 1e-2, 1e-4, equal_nan=True)))


def padded_positions(shape, is_padded):
    """Yield, for each way in which an output of this shape may hold the mask's two axes, where it is padded."""
    leading = is_padded.reshape(is_padded.shape + (1,) * max(len(shape) - 2, 0))
    for batch_axis in range(len(shape)):
        along = []
        for length_axis in range(len(shape)):
            if length_axis != batch_axis and (shape[batch_axis], shape[length_axis]) == is_padded.shape:
                along.append(np.moveaxis(leading, (0, 1), (batch_axis, length_axis)))
        yield from along
        for queries, keys in combinations(along, 2):  # attention's scores have two axes of positions
            yield queries | keys
    if shape and shape[0] == is_padded.size:
        yield is_padded.reshape((is_padded.size,) + (1,) * (len(shape) - 1))


def widened(model):
    """Return a copy that has float32 wherever the model has float16."""
    wide = onnx.ModelProto()
    wide.CopyFrom(model)
    graphs = graphs_in(wide.graph)
    nodes = [node for function in wide.functions for node in function.node]
    for attribute in [attribute for node in nodes for attribute in node.attribute if attribute.HasField("g")]:
        graphs += graphs_in(attribute.g)
    nodes += [node for graph in graphs for node in graph.node]

    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    for attribute in [attribute for node in nodes for attribute in node.attribute]:
        if attribute.name in ("to", "dtype") and attribute.i == FLOAT16:
            attribute.i = FLOAT
        if attribute.HasField("t"):
            tensors.append(attribute.t)
    for tensor in tensors:
        if tensor.data_type == FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in graphs:
        for info in [*graph.input, *graph.output, *graph.value_info]:
            for declared in (info.type.tensor_type, info.type.sequence_type.elem_type.tensor_type):
                if declared.elem_type == FLOAT16:
                    declared.elem_type = FLOAT
    return wide


def by_evaluator(model, feed):
    """Run onnx's own evaluator, which rounds at every Cast and checks the shapes of empty tensors too."""
    plain = onnx.ModelProto()
    plain.CopyFrom(model)
    graphs = graphs_in(plain.graph)
    for number, body in reversed(list(enumerate(graphs))[1:]):  # the evaluator mixes up names that shadow others
        rename(body, {each.name: f"{each.name}.{number}" for each in [*body.input, *body.initializer]})
    for node in [node for graph in graphs for node in graph.node]:
        for attribute in node.attribute:
            if attribute.name == "new_axis" and attribute.i:
                attribute.i = 1  # as ONNX Runtime reads it
    return ReferenceEvaluator(plain).run(None, feed)


def main_tensors(model, feed):
    """Return the main graph's tensors by name, as far as ONNX Runtime computes them."""
    computed = attempt("the original's tensors", computed_tensors, model, [feed])
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | feed
    if not failed(computed) and computed:
        tensors |= computed[0]
    return tensors


def meets_old_kernel(model, feed):
    """True if an older ONNX Runtime gives some node of the original another shape than symdims follows."""
    tensors = main_tensors(model, feed)
    for node in model.graph.node:
        if tensors.keys() >= {*node.input, node.output[0]} and gives_another_shape(node, tensors):
            return True
    inner = [node for body in [*graphs_in(model.graph)[1:], *model.functions] for node in body.node]
    has_empty_input = any(not x.size for x in feed.values())  # a body's tensors cannot be read
    return has_empty_input and any(node.op_type.startswith("Reduce") for node in inner)


def concat_is_ragged(model, feed):
    """True if a Concat's parts differ on another axis. The spec forbids it, but ONNX Runtime skips an empty part."""
    tensors = main_tensors(model, feed)
    for node in model.graph.node:
        if node.op_type == "Concat":
            parts = [tensors[name] for name in node.input if name in tensors]
            if len({tuple(np.delete(part.shape, node.attribute[0].i)) for part in parts if part.ndim}) > 1:
                return True
    error = attempt("the evaluator", by_evaluator, model, feed)  # for a Concat in a body
    return failed(error) and "the concatenation axis" in f"{error} {error.__cause__}"
