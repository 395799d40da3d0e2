"""Hold inference against ONNX Runtime on random graphs. SYMDIMS_SEEDS=5000, or 100:200, runs other seeds."""

import os
from fractions import Fraction
from functools import lru_cache, partial

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._algebra.condition import evaluate, show_condition
from symdims._algebra.expr import Expr, substitute
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._ops.tensor import Real, TensorSequence
from tests.old_runtime import gives_another_shape
from tests.patterns.runtime import Worker, failed, runner
from tests.random_graphs import RandomGraph
from tests.support import assert_claims_hold, assert_same_outputs, session

SEEDS = range(*map(int, os.environ.get("SYMDIMS_SEEDS", "60").split(":")))


@pytest.fixture(scope="module")
def example():
    worker = Worker()
    yield lru_cache(maxsize=128)(partial(worker.run, grown_example))
    worker.close()


def grown_example(seed):
    """Return a model, and for each feed that it runs on: the input dims, the feed, and every value."""
    graph = RandomGraph(seed)
    names = [name for node in graph.nodes for name in node.output]
    run = runner("the whole graph", graph.model([onnx.ValueInfoProto(name=name) for name in names]))
    runs = []
    for index, (sizes, feed) in enumerate(zip(graph.sizes, graph.feeds)):
        results = run(f"feed {index}", feed)
        if failed(results):
            continue
        values = feed | dict(zip(names, results))
        if not any(breaks_the_spec(node, values) or gives_another_shape(node, values) for node in graph.nodes):
            runs.append((sizes, feed, values))
    return graph.model(), runs


def breaks_the_spec(node, values):
    """ONNX Runtime lets an empty tensor through Concat whatever its other dims are."""
    if node.op_type not in ("Concat", "ConcatFromSequence"):
        return False
    attributes = {attribute.name: attribute.i for attribute in node.attribute}
    parts = [values[name] for name in node.input] if node.op_type == "Concat" else values[node.input[0]]
    axes = [] if attributes.get("new_axis") else attributes["axis"]
    return len({tuple(np.delete(part.shape, axes)) for part in parts}) > 1


def claims(info, actual):
    """Pairs of what is claimed and what is so."""
    if isinstance(info, TensorSequence):
        yield info.length, len(actual)
        for item in actual if info.common else ():
            yield from claims(info.common, item)
        for known, item in zip(info.items or (), actual):
            yield from claims(known, item)
        return
    if isinstance(actual, list):
        return
    if info.dtype is not None:
        yield (
            info.dtype.numpy().num,
            actual.dtype.type(0).dtype.num if info.dtype.numpy() != actual.dtype else info.dtype.numpy().num,
        )
    if info.shape is not None:
        yield len(info.shape), actual.ndim
        yield from zip(info.shape, actual.shape)
    yield from zip(info.elements or (), actual.ravel().tolist())
    if info.extremes and actual.size:
        yield from zip(info.extremes, (actual.min().item(), actual.max().item()))


def value_of(claim, sizes):
    """None if the claim says nothing at these sizes."""
    if isinstance(claim, Real):
        parts = [value_of(part, sizes) for part in (claim.numerator, claim.denominator)]
        fits = all(abs(value_of(peak, sizes) or 0) <= 2**24 for peak in claim.peaks)
        return Fraction(*parts) if fits and None not in parts and not claim.rounded else None
    value = substitute(claim, sizes) if isinstance(claim, Expr) else claim
    return value if isinstance(value, int | float) else None


def admitted_runs(shapes, runs):
    """The runs that meet the assumptions, each with its claims and the value of every name."""
    nodes = list(shapes.model.graph)
    for sizes, feed, values in runs:
        found = [
            (value.name, *pair)
            for value in (*shapes.model.graph.inputs, *(output for node in nodes for output in node.outputs))
            for pair in claims(shapes.info(value), values[value.name])
        ]
        sizes = dict(sizes)
        for _, claim, actual in found:
            if isinstance(claim, Expr) and claim.atom and not claim.atom.args:
                sizes.setdefault(claim.atom.name, int(actual))
        if any(abs(size) >= 2**62 for size in sizes.values()):  # int64 arithmetic is assumed not to overflow
            continue
        if all(
            evaluate(fact.condition, sizes) is not False for fact in shapes.facts if fact.basis is not Basis.DEMANDED
        ):
            yield sizes, feed, found


@pytest.mark.parametrize("allow_empty", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_every_claim_holds(example, seed, allow_empty):
    model, runs = example(seed)
    shapes = Inference(ir.from_proto(model), UserAssumptions(allow_empty=allow_empty))
    assert not allow_empty or all(fact.basis is not Basis.NONEMPTY for fact in shapes.facts)
    feeds = []
    for sizes, feed, found in admitted_runs(shapes, runs):
        feeds.append(feed)
        assert not shapes.conflicts, f"{shapes.conflicts[0].value.name}: {shapes.conflicts[0].message!a} at {sizes!a}"
        for name, claim, actual in found:
            assert value_of(claim, sizes) in (None, actual), f"{name}: {claim!a} is {actual} at {sizes!a}"
        for fact in shapes.facts:
            failure = f"{fact.node.outputs[0].name} demands {show_condition(fact.condition)!a} at {sizes!a}"
            assert evaluate(fact.condition, sizes) is not False, failure
    assert_claims_hold(symdims.infer(model, allow_empty=allow_empty), feeds)


def is_well_defined(model, run, feed, values):
    """Not if ONNX Runtime guesses the shape of a loop's empty output, or its own optimizer changes the result."""
    if any(not len(values[name]) for node in model.graph.node if node.op_type == "Loop" for name in node.output[2:]):
        return False
    try:
        for output, result in zip(model.graph.output, run(None, feed)):
            np.testing.assert_equal(result, values[output.name])
    except Exception:
        return False
    return True


@pytest.mark.parametrize("seed", SEEDS)
def test_optimizing_keeps_the_outputs(example, seed):
    model, runs = example(seed)
    allow_empty = bool(seed % 2)
    shapes = Inference(ir.from_proto(model), UserAssumptions(allow_empty=allow_empty))
    optimized = symdims.optimize(model, allow_empty=allow_empty)
    stored = Inference(ir.from_proto(optimized), UserAssumptions(allow_empty=allow_empty)).facts
    run = session(model, optimized=True).run
    sound = [(sizes, feed, values) for sizes, feed, values in runs if is_well_defined(model, run, feed, values)]
    assumed = [fact.condition for fact in stored if fact.basis is not Basis.DEMANDED]
    feeds = [
        feed
        for sizes, feed, _ in admitted_runs(shapes, sound)
        if all(evaluate(condition, sizes) is not False for condition in assumed)
    ]
    if feeds:
        assert_same_outputs(model, optimized, feeds)
        assert_claims_hold(optimized, feeds)
    assert symdims.optimize(optimized, allow_empty=allow_empty) == optimized
