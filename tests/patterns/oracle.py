"""Hold what symdims makes of a generated model against the original, in ONNX Runtime."""

import json
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

import symdims
from symdims.passes import FusePass, SimplifyShapesPass
from tests.patterns.builder import FEEDS
from tests.patterns.generator import generate, pattern_of
from tests.patterns.runtime import attempt, failed, runner
from tests.support import assert_claims_hold, dims_of, op_counts

TARGETS = ["ort", "cpu", "onnx"]
TOLERANCE = {"float16": 3e-3, "float32": 2e-5, "float64": 1e-12}


@dataclass
class Outcome:
    disturbances: list
    fired: bool = False  # the pattern's rewrite took place, and the result was compared on some feed
    faults: list = field(default_factory=list)
    model: str = ""


def calls(g):
    """What to do to the model, as an entry point and its options: each target, and one call out of the ordinary."""
    shared = {"allow_empty": True} if g.chance(0.25) else {}
    declared = {dim for info in g.graph.input for dim in dims_of(info)}
    pins = {dim: n for dim, n in g.sizes(g.random.randrange(FEEDS)).items() if dim in declared and g.chance(0.6)}
    target = {"target": g.pick(*TARGETS)}
    odd = g.pick(
        (symdims.optimize, target | {"dims": pins}), (FusePass, target), (SimplifyShapesPass, {}), (symdims.infer, {})
    )
    return [
        (entry, options | shared) for entry, options in [*[(symdims.optimize, {"target": t}) for t in TARGETS], odd]
    ]


def apply(entry, options, model):
    if isinstance(entry, type):
        return ir.to_proto(entry(**options)(ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))).model)
    return entry(model, **options)


def broken_assumptions(result, sizes, feed):
    sizes = sizes | {
        dim: n for info in result.graph.input for dim, n in zip(dims_of(info) or (), feed[info.name].shape) if dim
    }
    stored = json.loads(next((entry.value for entry in result.metadata_props if entry.key == "symdims"), "{}"))
    conditions = [each["condition"] for each in stored.get("assumptions", [])]
    return [text for text in conditions if not eval(text, {"Min": min, "Max": max}, sizes)]


def concat_is_ragged(model, feed):
    """symdims always assumes that it is not. ONNX Runtime does not check an empty part, but numpy does."""
    try:
        ReferenceEvaluator(model).run(None, feed)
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


class Original:
    def __init__(self, g):
        self.g, self.model = g, g.model()
        self.feeds = [g.feed(index) for index in range(FEEDS)]
        self.runner = cache(lambda optimized: runner("the original", self.model, optimized))
        self.outputs = cache(lambda index, optimized: self.runner(optimized)(f"feed {index}", self.feeds[index]))
        self.noise = cache(self.measure_noise)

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
                if reason:
                    return f"differs: {info.name} {reason}"
        return None

    def admitted(self, result, pins):
        """The feeds that the original runs, and that meet the pins and the result's assumptions."""
        for index, feed in enumerate(self.feeds):
            sizes = self.g.sizes(index)
            if not failed(self.outputs(index, False)) and sizes == sizes | pins:
                if not broken_assumptions(result, sizes, feed):
                    yield index


def strict_inference(model):
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def faults(original, result, label, options, indices):
    model, g = original.model, original.g
    for side in ("input", "output"):
        before, after = (
            [(i.name, i.type.tensor_type.elem_type) for i in getattr(m.graph, side)] for m in (model, result)
        )
        if before != after:
            yield f"has the {side}s {after}, not {before}"
    for dim in sorted(g.guarded):
        if any(f'"{dim} >= 1"' in entry.value for entry in result.metadata_props):
            yield f"assumes {dim} >= 1, though an If around the whole model handles {dim} == 0"
    runs = {optimized: runner(label, result, optimized) for optimized in (False, True)}
    for index in indices:
        feed = original.feeds[index]
        for optimized, run in runs.items():
            reason = original.objection(index, run(f"feed {index}", feed), optimized)
            if reason and not concat_is_ragged(model, feed):
                yield f"{reason} (optimizations {'on' if optimized else 'off'}, feed {index}: {g.sizes(index)})"
    feeds = [original.feeds[index] for index in indices]
    if failed(error := attempt(f"claims of {label}", assert_claims_hold, result, feeds)):
        feeds = [feed for feed in feeds if not concat_is_ragged(model, feed)]
        if failed(error := attempt(f"claims of {label} again", assert_claims_hold, result, feeds)):
            yield f"declares what is false, or needs its declarations: {error}"
    if options.get("target", "onnx") == "onnx" and failed(
        error := attempt(f"onnx on {label}", strict_inference, result)
    ):
        if not failed(attempt("onnx on the original", strict_inference, model)):
            yield f"fails onnx's inference: {error}"


def has_fired(pattern, original, result):
    before, after = op_counts(original), op_counts(result)
    return any(after[op] > before[op] for op in pattern.makes) or any(after[op] < before[op] for op in pattern.drops)


@np.errstate(all="ignore")
def check(seed):
    g, disturbances = generate(seed)
    original, outcome, seen = Original(g), Outcome(disturbances), []
    for entry, options in calls(g):
        label = f"{entry.__name__}({', '.join(f'{key}={value!r}' for key, value in options.items())})"
        result = attempt(label, apply, entry, options, original.model)
        pins = options.get("dims", {})
        if failed(result):
            if any(original.admitted(original.model, pins)):
                outcome.faults.append(f"{label} raises {result!r}")
        elif result not in seen:
            seen.append(result)
            if indices := list(original.admitted(result, pins)):
                outcome.fired |= has_fired(pattern_of(seed), original.model, result)
                if fault := next(faults(original, result, f"the result of {label}", options, indices), None):
                    outcome.faults.append(f"the result of {label} {fault}")
    outcome.model = onnx.printer.to_text(original.model) if outcome.faults else ""
    return outcome
