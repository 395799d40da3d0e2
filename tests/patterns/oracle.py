"""Hold what symdims makes of a case against the reference, and count each difference that is excused."""

import json
import math
import re
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir

import symdims
from symdims._files.conversion import copied, to_ir
from tests.old_runtime import has_no_query_for_old_attention
from tests.patterns.calls import cases_of
from tests.patterns.generator import NeverRunsError
from tests.patterns.padding import LOWERED
from tests.patterns.reference import Batch, Reference, concat_is_ragged, meets_old_kernel, padded_positions
from tests.patterns.runtime import attempt, failed, runner
from tests.support import IS_RUNTIME_OLD, assert_claims_hold, dims_of, op_counts, session

TOLERANCE = {"float16": 3e-3, "float32": 2e-5, "float64": 1e-12}
OPTIONS = ["keep", "pack", "dynamic_axes", "opset", "freeze"]

NOISE = "the last bit of the data moves the original as far"
ROUNDING = "the original gives the same with other roundings to float16"
OVERFLOW = "elements overflow or are NaN only in float16"
OPTIMIZER = "ONNX Runtime's optimizer does the same to the original"
RAGGED = "the original has a ragged Concat"
NO_ITERATION = "a Loop without an iteration gives the sizes known at load, which freeing changes"
OLD_KERNEL = "ONNX Runtime 1.20 cannot run the feed, or gives another shape"
NO_KERNEL = "ONNX Runtime has no kernel at the opset that was asked for"
MALFORMED = "symdims refuses a malformed allowzero"
NOT_CONVERTED = "symdims refuses the opset"
NOT_KEPT = "symdims refuses to keep a tensor of unknown rank, or to take steps before opset 10"
NOT_FREED = "symdims refuses to free an axis"
# The largest share of the seeds that may need each excuse.
CEILINGS = {
    NOISE: 0.015,
    ROUNDING: 0.01,
    OVERFLOW: 0.002,
    OPTIMIZER: 0.015,
    RAGGED: 0.005,
    NO_ITERATION: 0.005,
    OLD_KERNEL: 0.1,
    NO_KERNEL: 0.01,
    MALFORMED: 0.005,
    NOT_CONVERTED: 0.15,
    NOT_KEPT: 0.025,
    NOT_FREED: 0.15,
}


@dataclass
class Outcome:
    """What came of one seed, or of one stored case."""

    disturbances: list = field(default_factory=list)
    compared: Counter = field(default_factory=Counter)  # the feeds that were compared: in all, and with each option
    excuses: set = field(default_factory=set)
    failures: list = field(default_factory=list)  # pairs of a case and its faults
    seconds: float = 0.0

    def describe_failures(self):
        lines = []
        for case, found in self.failures:
            lines += [*found, case.about, onnx.printer.to_text(case.model)]
        return "\n".join(lines)


def excessive_excuses(outcomes):
    """Return the excuses that more seeds need than their ceiling allows, with room for chance in a short run."""
    counts = Counter(excuse for outcome in outcomes for excuse in outcome.excuses)
    excessive = {}
    for excuse, count in counts.items():
        allowed = CEILINGS[excuse] * len(outcomes)
        if count > 1 + allowed + 2 * math.sqrt(allowed):
            excessive[excuse] = count
    return excessive


def call(entry, options, model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "symdims: .* is a bug")  # such as rules that undo each other
        if entry.endswith("Pass"):
            return ir.to_proto(getattr(symdims.passes, entry)(**options)(to_ir(copied(model))).model)
        return getattr(symdims, entry)(model, **options)


def assumptions(result):
    stored = next((entry.value for entry in result.metadata_props if entry.key == "symdims"), "{}")
    return json.loads(stored).get("assumptions", [])


def holds(condition, sizes):
    try:
        return eval(condition, {"Min": min, "Max": max}, sizes)
    except ZeroDivisionError:
        return False


def wrong_elements(expected, actual, dtype, noise=0.0):
    """An element may be off in proportion to its own size and to the usual one. Shapes and types must agree."""
    wrong = np.asarray(actual != expected)
    if expected.dtype.kind != "f":
        return wrong
    tolerance = max(TOLERANCE[expected.dtype.name], TOLERANCE[dtype])
    actual, expected = actual.astype(float), expected.astype(float)
    ordinary = np.abs(expected[np.abs(expected) < 1e3])  # not the fill of a mask
    usual = max(ordinary.mean() if ordinary.size else 0, 0.02)
    close = np.isfinite(expected) & (np.abs(actual - expected) <= tolerance * (np.abs(expected) + usual) + noise)
    return wrong & ~close & ~(np.isnan(actual) & np.isnan(expected))


def strict_inference(model):
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


class Judge:
    """Finds the reasons why one result breaks docs/guarantees.md. What it excuses goes into the outcome."""

    def __init__(self, reference, result, label, options, outcome):
        self.reference, self.case = reference, reference.case
        self.result, self.label, self.options = result, label, options
        self.outcome = outcome

    def faults(self):
        """Yield the gravest first."""
        wrong_interface = list(self.interface_faults())
        if wrong_interface:
            yield from wrong_interface
            return
        runs = {optimized: runner(self.label, self.result, optimized) for optimized in (False, True)}
        feeds = {}
        for index in self.reference.accepted(self.options.get("dims", {})):
            batch = Batch(self.reference, index, self.options.get("dynamic_axes", {}))
            if not self.is_promised(index, batch.feed):
                yield from self.decided_size_tests(index, runs[False], batch)
                continue
            if has_no_query_for_old_attention(self.result, self.case.sizes[index]):
                self.outcome.excuses.add(OLD_KERNEL)
                continue
            loaded = runs[False](f"feed {index}", batch.feed)
            if "opset" in self.options and failed(loaded) and "Could not find an implementation" in str(loaded):
                if self.lacks_kernel():
                    self.outcome.excuses.add(NO_KERNEL)
                    return
            feeds[index] = batch.feed
            self.outcome.compared.update(["all", *(option for option in OPTIONS if option in self.options)])
            for optimized, run in runs.items():
                yield from self.run_faults(index, run, batch, optimized)
        yield from self.claim_faults(feeds)
        bases = {each["basis"] for each in assumptions(self.result)}
        if self.options.get("allow_empty") and bases & {"nonempty", "branch"}:
            yield f"assumes {assumptions(self.result)}"

    def lacks_kernel(self):
        """True if onnx's own conversion of the original has no kernel either."""
        converted = attempt("onnx's converter", onnx.version_converter.convert_version, self.case.model, self.opset)
        if failed(converted):
            return True
        return "Could not find an implementation" in str(runner("the converted original", converted)("no feed", {}))

    @property
    def opset(self):
        return next(entry.version for entry in self.result.opset_import if not entry.domain)

    def interface_faults(self):
        model, graph = self.case.model, self.result.graph
        expected = [(info.name, info.type.tensor_type.elem_type) for info in model.graph.input]
        expected = [pair for pair in expected if pair[0] not in self.reference.frozen]
        inputs = [(info.name, info.type.tensor_type.elem_type) for info in graph.input]
        if inputs != expected:
            yield f"has the inputs {inputs}, not {expected}"
        outputs = [info.name for info in graph.output]
        if outputs != list(self.reference.indices):
            yield f"has the outputs {outputs}, not {list(self.reference.indices)}"
        types = {info.name: info.type.tensor_type.elem_type for info in model.graph.output}
        for info in graph.output:
            if types.get(info.name) not in (None, info.type.tensor_type.elem_type):
                yield f"declares another type for {info.name}"
        if self.options.get("opset", self.opset) != self.opset:
            yield f"has opset {self.opset}"

    def is_promised(self, index, feed):
        """A feed must meet the stored assumptions, but not what was assumed for a branch that it does not take."""
        sizes = dict(self.case.sizes[index])
        for info in self.result.graph.input:
            for dim, size in zip(dims_of(info) or (), feed[info.name].shape):
                if isinstance(dim, str):
                    sizes[dim] = size
        broken = {each["basis"] for each in assumptions(self.result) if not holds(each["condition"], sizes)}
        return not broken or (broken == {"branch"} and self.case.idle[index])

    def decided_size_tests(self, index, run, batch):
        """No assumption may decide a condition of the model, so its tests of sizes are right on every feed."""
        if not self.case.size_tests or "dynamic_axes" in self.options:
            return
        outputs = run(f"feed {index}", batch.feed)
        if failed(outputs):
            return
        for name, expected, actual in zip(self.reference.indices, self.reference.outputs(index), outputs):
            if name in self.case.size_tests and actual != expected:
                yield f"lets an assumption decide the If that gives {name} (feed {index}: {self.case.sizes[index]})"

    def run_faults(self, index, run, batch, optimized):
        reason = self.objection(index, run, batch, optimized)
        if reason and not self.is_outside_promise(index):
            yield f"{reason} (optimizations {'on' if optimized else 'off'}, feed {index}: {self.case.sizes[index]})"

    def is_outside_promise(self, index):
        """True if the docs promise nothing for this feed. It is asked only of feeds that fail."""
        feed = self.reference.feeds[index]
        if IS_RUNTIME_OLD and meets_old_kernel(self.case.source, feed):
            self.outcome.excuses.add(OLD_KERNEL)
            return True
        if concat_is_ragged(self.case.source, feed):
            self.outcome.excuses.add(RAGGED)
            return True
        return False

    def objection(self, index, run, batch, optimized):
        """Return why the result's run on one feed is wrong, or None."""
        outputs = run(f"feed {index}", batch.feed)
        if failed(outputs):
            if optimized and (failed(self.reference.outputs(index, True)) or self.optimizer_rejects_export()):
                self.outcome.excuses.add(OPTIMIZER)
                return None
            return f"fails: {outputs}"
        for slot, name in enumerate(self.reference.indices):
            expected = self.reference.outputs(index)[slot]
            actual = batch.own_rows(outputs[slot], expected)
            if self.agrees(index, expected, actual):
                continue
            excuse = self.excuse(index, slot, actual, optimized)
            if excuse is None:
                return f"differs: {name} {self.describe(index, slot, actual)}"
            self.outcome.excuses.add(excuse)
        return None

    def optimizer_rejects_export(self):
        """True if the export that symdims was given does not load with optimizations, although its source does."""
        if self.case.model == self.case.source:
            return False
        return failed(attempt("loading the export with optimizations", session, self.case.model, True))

    def agrees(self, index, expected, actual, noise=0.0, excused=False):
        """Compare all but the `excused` elements. With `pack`, padded positions may be 0, or the model's own fill."""
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        wrong = wrong_elements(expected, actual, self.case.dtype, noise) & ~np.asarray(excused)
        if not wrong.any():
            return True
        masks = self.case.padding if self.options.get("pack") else {}
        is_filled = (actual == 0) | ((actual == LOWERED) & (expected < 0.9 * LOWERED))
        for name, padding in masks.items():
            for number in (0, 1) if padding is None else (padding,):
                for is_padded in padded_positions(actual.shape, self.reference.feeds[index][name] == number):
                    if not (wrong & ~(is_padded & is_filled)).any():
                        return True
        return False

    def excuse(self, index, slot, actual, optimized):
        """Return why an output that differs is right all the same, or None."""
        expected = self.reference.outputs(index)[slot]
        if "dynamic_axes" in self.options and op_counts(self.case.source)["Loop"]:
            if expected.shape[:1] == (0,) and not actual.size:
                return NO_ITERATION
        noise = self.reference.noise(index)[slot]
        if self.agrees(index, expected, actual, noise):
            return NOISE
        if optimized and not failed(self.reference.outputs(index, True)):
            twin = self.reference.outputs(index, True)[slot]
            if self.agrees(index, twin, actual, noise if twin.shape == expected.shape else 0.0):
                return OPTIMIZER
        for outputs in self.reference.other_roundings(index):
            other = outputs[slot]
            if other.shape != expected.shape:
                continue
            if self.agrees(index, other, actual, noise):
                return ROUNDING
            if expected.dtype == np.float16:
                overflows = ~np.isfinite(expected) & np.isfinite(other)
                if any(self.agrees(index, right, actual, noise, overflows) for right in (expected, other)):
                    return OVERFLOW
        return None

    def describe(self, index, slot, actual):
        expected = self.reference.outputs(index)[slot]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        wrong = wrong_elements(expected, actual, self.case.dtype, self.reference.noise(index)[slot])
        return f"has {actual[wrong][0]} for {expected[wrong][0]}; {wrong.sum()} of {wrong.size} differ"

    def claim_faults(self, feeds):
        """Check what the result declares: against its own runs, and for the target "onnx" by onnx's inference."""
        claimed = onnx.ModelProto()
        claimed.CopyFrom(self.result)
        declared = {info.name: dims_of(info) for info in self.case.model.graph.output}
        for info in claimed.graph.output:
            if declared.get(info.name) is not None and dims_of(info) == [None] * len(declared[info.name]):
                info.type.tensor_type.ClearField("shape")  # a rank that only the author claims

        if feeds and failed(attempt(f"claims of {self.label}", assert_claims_hold, claimed, list(feeds.values()))):
            for index, feed in feeds.items():
                error = attempt(f"claims of {self.label} on feed {index}", assert_claims_hold, claimed, [feed])
                if failed(error) and not self.is_outside_promise(index):
                    yield f"declares what is false, or needs its declarations: {error} (feed {index})"
        if self.options.get("target", "onnx") == "onnx":
            error = attempt(f"onnx on {self.label}", strict_inference, claimed)
            if failed(error) and not failed(attempt("onnx on the original", strict_inference, self.case.model)):
                yield f"fails onnx's inference: {error}"


def refusal(error, options):
    """Return the excuse for an error that the docs allow, or None."""
    if not isinstance(error, symdims.SymdimsError):
        return None
    if "allowzero=" in str(error):
        return MALFORMED
    if "opset" in options and str(error).startswith("cannot convert"):
        return NOT_CONVERTED
    if "keep" in options and re.search("known rank|a type and a rank|a step needs opset", str(error)):
        return NOT_KEPT
    if "dynamic_axes" in options and str(error).startswith("cannot free"):
        return NOT_FREED
    return None


@np.errstate(all="ignore")
def judge_case(case, outcome):
    references = cache(lambda keep, freeze: Reference(case, keep, freeze))
    found, seen = [], []
    for entry, options in case.calls:
        reference = references(tuple(options.get("keep", ())), options.get("freeze", False))
        label = f"{entry}({', '.join(f'{key}={value!r}' for key, value in options.items())})"
        if not reference.accepted(options.get("dims", {})):
            continue
        result = attempt(label, call, entry, options, case.model)
        if (reference, result) in seen:
            continue
        seen.append((reference, result))
        if not failed(result):
            fault = next(Judge(reference, result, f"the result of {label}", options, outcome).faults(), None)
            if fault:
                found.append(f"the result of {label} {fault}")
        elif refusal(result, options):
            outcome.excuses.add(refusal(result, options))
        else:
            found.append(f"{label} raises {result!r}")
    if found:
        outcome.failures.append((case, found))
    return outcome


def check_case(case):
    return judge_case(case, Outcome())


@np.errstate(all="ignore")
def check_seed(seed):
    start = time.process_time()
    try:
        cases, disturbances = cases_of(seed)
    except NeverRunsError:
        if IS_RUNTIME_OLD:
            return Outcome()
        raise
    outcome = Outcome(disturbances)
    for case in cases:
        judge_case(case, outcome)
    outcome.seconds = time.process_time() - start
    return outcome
