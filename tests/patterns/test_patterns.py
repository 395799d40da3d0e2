"""Disturbed patterns keep their outputs. SYMDIMS_SEEDS=5000, or 100:200, runs other seeds."""

import os
import signal
from functools import cache, partial
from itertools import islice

import numpy as np
import pytest

import symdims
from tests.patterns.builder import PATTERNS
from tests.patterns.fusions import quick_gelu
from tests.patterns.generator import DISTURBANCES, pattern_of, undisturbed
from tests.patterns.oracle import Original, check, faults
from tests.patterns.runtime import Worker, attempt
from tests.support import op_counts

SHORT_RUN = len(PATTERNS)
SEEDS = range(*map(int, os.environ.get("SYMDIMS_SEEDS", str(SHORT_RUN)).split(":")))
# Long proofs and loops, Ifs before opset 11, malformed nodes in dead branches, pins that reach them, float16 rounding.
HARD_SEEDS = [236, 3255, 470, 812, 2957, 4589, 1625, 2439, 2351, 3263, 4991, 1733, 3133]
HARD_SEEDS += [461, 1660, 1878, 3799, 3949]  # onnx learns of a branch that cannot run from what inference left open
HARD_SEEDS += [8507, 11565]  # an Expand at opset 7, and one to nothing before a Concat
HARD_SEEDS += [12863, 16361]  # sizes that are numbers only in a branch, or only by a demand
HARD_SEEDS += [11084, 18496, 30157, 31902]  # a Range between vectors, read by a Gather

needs_many_seeds = pytest.mark.skipif(len(SEEDS) < SHORT_RUN, reason="too few seeds to tell")


@pytest.fixture(scope="module")
def in_worker():
    worker = Worker()
    yield cache(worker.run)
    worker.close()


@pytest.mark.parametrize("seed", sorted({*SEEDS, *HARD_SEEDS}))
def test_the_result_does_what_the_original_does(in_worker, seed):
    outcome = in_worker(check, seed)
    if outcome.faults:
        title = f"SYMDIMS_SEEDS={seed}:{seed + 1} is {pattern_of(seed).__name__}, disturbed by {outcome.disturbances}"
        pytest.fail("\n".join([*outcome.faults, title, outcome.model]), pytrace=False)


@needs_many_seeds
def test_every_disturbance_is_applied(in_worker):
    applied = {name for seed in SEEDS for name in in_worker(check, seed).disturbances}
    assert applied == {each.__name__ for each in DISTURBANCES}


@needs_many_seeds
def test_assumptions_leave_feeds_to_compare(in_worker):
    assert np.mean([in_worker(check, seed).compared > 0 for seed in SEEDS]) > 0.9


def is_rewritten(pattern, seed):
    model = undisturbed(pattern, seed).model()
    before = op_counts(model)
    return any(
        any(after[op] > before[op] for op in pattern.makes) or any(after[op] < before[op] for op in pattern.drops)
        for after in (op_counts(symdims.optimize(model, target=target)) for target in ("ort", "cpu"))
    )


def first_rewritten_seeds(pattern):
    return list(islice(filter(partial(is_rewritten, pattern), range(8)), 2))


@pytest.mark.parametrize(
    "pattern",
    [each for each in dict.fromkeys(PATTERNS) if each.makes or each.drops],
    ids=lambda pattern: pattern.__name__,
)
def test_the_undisturbed_pattern_is_rewritten(in_worker, pattern):
    """In two of eight spellings: each pattern also draws some that must be left alone."""
    assert len(in_worker(first_rewritten_seeds, pattern)) == 2


def faults_of_scaling(factor):
    g = undisturbed(quick_gelu, 0)
    original, output = Original(g), g.graph.output[0].name
    g.graph.node[-1].output[0] = "unscaled"
    g.graph.node.add(op_type="Mul", input=["unscaled", g.const(factor).name], output=[output])
    return list(faults(original, g.model(), "the result", {}))


def test_a_small_error_is_noticed(in_worker):
    assert in_worker(faults_of_scaling, 1.0) == []
    assert in_worker(faults_of_scaling, 1.0005)[0].startswith("differs")


def crash(number):
    return str(attempt("a crash", signal.raise_signal, number))


def test_a_crash_is_an_error_of_its_step(in_worker):
    assert in_worker(crash, signal.SIGKILL) == "it kills the process, or hangs"
