"""Hold what symdims makes of a generated model against the original, in ONNX Runtime."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

import symdims
from symdims._conversion import copied, to_ir
from symdims._rewriting.shadowing import rename_shadowing
from symdims.passes import FusePass, SimplifyShapesPass
from tests.patterns.builder import FEEDS
from tests.patterns.generator import generate
from tests.patterns.runtime import attempt, failed, runner
from tests.support import assert_claims_hold, computed_tensors, dims_of

TARGETS = ["ort", "cpu", "onnx"]
TOLERANCE = {"float16": 3e-3, "float32": 2e-5, "float64": 1e-12}


@dataclass
class Outcome:
    disturbances: list
    compared: int  # feeds on which a result was held against the original
    faults: list
    model: str


def calls(g):
    """Entry points with their options: each target, and at times a call out of the ordinary."""
    shared = {"allow_empty": True} if g.chance(0.25) else {}
    declared = {dim for info in g.graph.input for dim in dims_of(info)}
    pins = {dim: n for dim, n in g.sizes(g.random.randrange(FEEDS)).items() if dim in declared and g.chance(0.6)}
    target = {"target": g.pick(*TARGETS)}
    odd = g.pick(
        (symdims.optimize, target | {"dims": pins}), (FusePass, target), (SimplifyShapesPass, {}), (symdims.infer, {})
    )
    chosen = [(symdims.optimize, {"target": each}) for each in TARGETS] + [odd] * g.chance(0.4)
    return [(entry, options | shared) for entry, options in chosen]


def apply(entry, options, model):
    if isinstance(entry, type):
        return ir.to_proto(entry(**options)(to_ir(copied(model))).model)
    return entry(model, **options)


def assumptions(result):
    stored = next((entry.value for entry in result.metadata_props if entry.key == "symdims"), "{}")
    return json.loads(stored).get("assumptions", [])


def broken_assumptions(result, sizes, feed):
    """The bases of those that the feed does not meet."""
    sizes = sizes | {
        dim: n for info in result.graph.input for dim, n in zip(dims_of(info) or (), feed[info.name].shape) if dim
    }
    return {a["basis"] for a in assumptions(result) if not holds(a["condition"], sizes)}


def holds(condition, sizes):
    try:
        return eval(condition, {"Min": min, "Max": max}, sizes)
    except ZeroDivisionError:
        return False


def by_reference(model, feed):
    unshadowed = to_ir(copied(model))  # the evaluator mixes such names up
    rename_shadowing(unshadowed.graph)
    for node in unshadowed.graph.all_nodes():
        if node.attributes.get_int("new_axis"):  # as ONNX Runtime reads it
            node.attributes["new_axis"] = ir.AttrInt64("new_axis", 1)
    return ReferenceEvaluator(ir.to_proto(unshadowed)).run(None, feed)


def concat_is_ragged(model, feed):
    """symdims always assumes that it is not. ONNX Runtime does not check an empty part."""
    computed = attempt("the original's tensors", computed_tensors, model, [feed])
    tensors = feed if failed(computed) else feed | computed[0]
    for node in [node for node in model.graph.node if node.op_type == "Concat"]:
        parts = [tensors[name] for name in node.input if name in tensors]
        if len({tuple(np.delete(part.shape, node.attribute[0].i)) for part in parts if part.ndim}) > 1:
            return True
    try:  # for a Concat in a body
        by_reference(model, feed)
    except Exception as error:
        return "the concatenation axis" in f"{error} {error.__cause__}"
    return False


def difference(expected, actual, dtype, noise=0.0):
    """Why two outputs differ, or None. An element may be off in proportion to its own size and to the usual one."""
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    wrong = actual != expected
    if expected.dtype.kind == "f":
        tolerance = max(TOLERANCE[expected.dtype.name], TOLERANCE[np.dtype(dtype).name])
        a, e = actual.astype(float), expected.astype(float)
        ordinary = np.abs(e[np.abs(e) < 1e3])  # not the fill of a mask
        usual = max(ordinary.mean() if ordinary.size else 0, 0.02)
        close = np.isfinite(e) & (np.abs(a - e) <= tolerance * (np.abs(e) + usual) + noise)
        wrong &= ~close & ~(np.isnan(a) & np.isnan(e))
    if wrong.any():
        return f"has {actual[wrong][0]} for {expected[wrong][0]}; {wrong.sum()} of {wrong.size} differ"
    return None


def widened(model):
    wide = ir.from_proto(copied(model))
    roots = [wide.graph, *(function.graph for function in wide.functions.values())]
    for graph in (each for root in roots for each in (root, *root.subgraphs())):
        for value in (*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)):
            if value.dtype == ir.DataType.FLOAT16:
                value.dtype = ir.DataType.FLOAT
                value.const_value = value.const_value and ir.tensor(value.const_value.numpy().astype(np.float32))
        for node in graph:
            if node.attributes.get_int("to") == ir.DataType.FLOAT16:
                node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
            tensor = node.attributes.get_tensor("value") if "Constant" in node.op_type else None
            if tensor is not None and tensor.dtype == ir.DataType.FLOAT16:
                node.attributes["value"] = ir.AttrTensor("value", ir.tensor(tensor.numpy().astype(np.float32)))
    return ir.to_proto(wide)


class Original:
    def __init__(self, g):
        self.g, self.model = g, g.model()
        self.feeds = [g.feed(index) for index in range(FEEDS)]
        self.runner = cache(lambda optimized: runner("the original", self.model, optimized))
        self.outputs = cache(lambda index, optimized: self.runner(optimized)(f"feed {index}", self.feeds[index]))
        self.noise = cache(self.measure_noise)
        self.other_roundings = cache(self.round_otherwise)
        self.compared = 0

    def measure_noise(self, index):
        """How far each output's rows move when the data moves by its last bit. Masks and constants stay as they are."""
        rng, expected = np.random.default_rng(0), self.outputs(index, False)
        noise = [np.zeros(x.shape) for x in expected]
        data = {n: x for n, x in self.feeds[index].items() if x.dtype.kind == "f" and not self.g.inputs[n].draw}
        for turn in range(8):
            moved = {
                n: np.asarray(np.nextafter(x, x * rng.choice([0, 2], x.shape).astype(x.dtype))) for n, x in data.items()
            }
            outputs = self.runner(False)(f"feed {index}, moved {turn}", self.feeds[index] | moved)
            for total, e, a in zip(noise, expected, [] if failed(outputs) else outputs):
                if a.shape == e.shape:
                    np.maximum(total, np.nan_to_num(np.abs(a.astype(float) - e), posinf=0), out=total)
        return [4 * total for total in noise]

    def round_otherwise(self, index):
        """ONNX Runtime skips some roundings to float16, and a rewrite may change which: with none, and with all."""
        if (wide := widened(self.model)) == ir.to_proto(ir.from_proto(self.model)):
            return []
        feed = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in self.feeds[index].items()}
        found = [runner("the widened original", wide)(f"feed {index}", feed)]
        if self.g.dtype != np.float16:  # only casts round
            found.append(attempt("the reference", by_reference, self.model, self.feeds[index]))
        types = [x.dtype for x in self.outputs(index, False)]
        return [list(map(np.asarray, outputs, types)) for outputs in found if not failed(outputs)]

    def objection(self, index, actual, optimized):
        """With optimizations on, whatever the original does with them on is right too."""
        if failed(actual):
            return None if optimized and failed(self.outputs(index, True)) else f"fails: {actual}"
        for slot, (info, expected) in enumerate(zip(self.model.graph.output, self.outputs(index, False))):
            if difference(expected, actual[slot], self.g.dtype):
                noise = self.noise(index)[slot]
                reason = difference(expected, actual[slot], self.g.dtype, noise)
                if reason and optimized and not failed(twin := self.outputs(index, True)):
                    same_noise = noise if twin[slot].shape == expected.shape else 0.0
                    reason = difference(twin[slot], actual[slot], self.g.dtype, same_noise) and reason
                for other in self.other_roundings(index) if reason else ():
                    overflows = expected.dtype == np.float16 and np.isnan(expected).sum() > np.isnan(other[slot]).sum()
                    reason = not overflows and difference(other[slot], actual[slot], self.g.dtype, noise) and reason
                if reason:
                    return f"differs: {info.name} {reason}"
        return None

    def accepted(self, pins):
        """The feeds that meet the pins, and that the original runs."""
        pinned = [index for index in range(FEEDS) if pins.items() <= self.g.sizes(index).items()]
        return [index for index in pinned if not failed(self.outputs(index, False))]

    def is_promised(self, result, index):
        """A feed must meet the stored assumptions, but not what was assumed for a branch that it does not take."""
        sizes, feed = self.g.sizes(index), self.feeds[index]
        return broken_assumptions(result, sizes, feed) <= ({"branch"} if self.g.is_idle(sizes, feed) else set())


def strict_inference(model):
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def broken_declarations(original, result, label, options):
    model = original.model
    for side in ("input", "output"):
        before, after = (
            [(i.name, i.type.tensor_type.elem_type) for i in getattr(m.graph, side)] for m in (model, result)
        )
        if before != after:
            yield f"has the {side}s {after}, not {before}"
    if options.get("allow_empty") and any(each["basis"] in ("nonempty", "branch") for each in assumptions(result)):
        yield f"assumes {assumptions(result)}"
    if options.get("target", "onnx") == "onnx":
        error = attempt(f"onnx on {label}", strict_inference, result)
        if failed(error) and not failed(attempt("onnx on the original", strict_inference, model)):
            yield f"fails onnx's inference: {error}"


def faults(original, result, label, options):
    """Reasons why `result` breaks docs/guarantees.md, the gravest first."""
    model, g, feeds = original.model, original.g, []
    runs = {optimized: runner(label, result, optimized) for optimized in (False, True)}
    for index in original.accepted(options.get("dims", {})):
        feed, where = original.feeds[index], f"feed {index}: {g.sizes(index)}"
        if original.is_promised(result, index):
            feeds.append(feed)
            for optimized, run in runs.items():
                reason = original.objection(index, run(f"feed {index}", feed), optimized)
                tensors = (*feed.values(), *original.outputs(index, False))
                if reason and optimized and any(isinstance(x, np.ndarray) and not x.size for x in tensors):
                    again = runner(f"{label}, less Reshape fusion", result, True, without=["ReshapeFusion"])
                    reason = original.objection(index, again(f"feed {index}", feed), True)  # a documented limit
                if reason and not concat_is_ragged(model, feed):
                    yield f"{reason} (optimizations {'on' if optimized else 'off'}, {where})"
        elif g.size_tests and not failed(actual := runs[False](f"feed {index}", feed)):
            for info, e, a in zip(model.graph.output, original.outputs(index, False), actual):
                if info.name in g.size_tests and a != e:
                    yield f"lets an assumption decide the If that gives {info.name} ({where})"
    original.compared += len(feeds)
    for before, after in zip(model.graph.output, result.graph.output):
        if dims_of(before) is not None and dims_of(after) == [None] * len(dims_of(before)):
            after.type.tensor_type.ClearField("shape")  # a rank that only the author claims
    if feeds and failed(attempt(f"claims of {label}", assert_claims_hold, result, feeds)):
        feeds = [feed for feed in feeds if not concat_is_ragged(model, feed)]
        if failed(error := attempt(f"claims of {label} again", assert_claims_hold, result, feeds)):
            yield f"declares what is false, or needs its declarations: {error}"
    yield from broken_declarations(original, result, label, options)


@np.errstate(all="ignore")
def check(seed):
    g, disturbances = generate(seed)
    original, found, seen = Original(g), [], []
    for entry, options in calls(g):
        label = f"{entry.__name__}({', '.join(f'{key}={value!r}' for key, value in options.items())})"
        result = attempt(label, apply, entry, options, original.model)
        if not original.accepted(options.get("dims", {})) or result in seen:
            continue
        seen.append(result)
        if isinstance(result, symdims.SymdimsError) and "allowzero=" in str(result):
            continue
        if failed(result):
            found.append(f"{label} raises {result!r}")
        elif fault := next(faults(original, result, f"the result of {label}", options), None):
            found.append(f"the result of {label} {fault}")
    return Outcome(disturbances, original.compared, found, onnx.printer.to_text(original.model) if found else "")
