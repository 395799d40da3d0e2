"""Disturbed patterns keep their outputs. SYMDIMS_SEEDS=5000, or 100:200, runs other seeds."""

import os
import signal
from functools import cache, partial
from itertools import islice

import numpy as np
import pytest

import symdims
from tests.patterns.builder import PATTERNS
from tests.patterns.cases import case_names, load_case
from tests.patterns.generator import DISTURBANCES, NeverRunsError, undisturbed
from tests.patterns.oracle import OPTIONS, check_case, check_seed, excessive_excuses
from tests.patterns.runtime import Worker, attempt
from tests.support import IS_RUNTIME_OLD, NEWEST_OPSET, TESTDATA, op_counts

SHORT_RUN = len(PATTERNS)
SEEDS = range(*map(int, os.environ.get("SYMDIMS_SEEDS", str(SHORT_RUN)).split(":")))
REGRESSIONS = TESTDATA / "regressions"

needs_many_seeds = pytest.mark.skipif(len(SEEDS) < SHORT_RUN, reason="too few seeds to tell")


@pytest.fixture(scope="module")
def in_worker():
    worker = Worker()
    yield cache(worker.run)
    worker.close()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_result_does_what_the_original_does(in_worker, seed):
    outcome = in_worker(check_seed, seed)
    if outcome.failures:
        pytest.fail(outcome.describe_failures(), pytrace=False)


def regression(name):
    """Return the stored case, without the calls that ask for an opset that this ONNX Runtime lacks."""
    case = load_case(REGRESSIONS, name)
    case.calls = [(entry, options) for entry, options in case.calls if options.get("opset", 0) <= NEWEST_OPSET]
    return case


def check_regression(name):
    return check_case(regression(name))


@pytest.mark.parametrize("name", case_names(REGRESSIONS))
def test_a_model_that_once_failed_is_right(in_worker, name):
    case = regression(name)
    if case.model.opset_import[0].version > NEWEST_OPSET or not case.calls:
        pytest.skip("this ONNX Runtime lacks the case's opset")
    outcome = in_worker(check_regression, name)
    if outcome.failures:
        pytest.fail(outcome.describe_failures(), pytrace=False)
    assert outcome.compared or outcome.excuses


@needs_many_seeds
def test_every_disturbance_is_applied(in_worker):
    applied = {name for seed in SEEDS for name in in_worker(check_seed, seed).disturbances}
    assert applied == {each.__name__ for each in DISTURBANCES}


@needs_many_seeds
def test_assumptions_leave_feeds_to_compare(in_worker):
    assert np.mean([in_worker(check_seed, seed).compared["all"] > 0 for seed in SEEDS]) > 0.9


@needs_many_seeds
@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_is_compared(in_worker, option):
    assert sum(in_worker(check_seed, seed).compared[option] for seed in SEEDS) > 10


@needs_many_seeds
def test_excuses_stay_below_their_ceilings(in_worker):
    assert excessive_excuses([in_worker(check_seed, seed) for seed in SEEDS]) == {}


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
    try:
        assert len(in_worker(first_rewritten_seeds, pattern)) == 2
    except NeverRunsError:
        if IS_RUNTIME_OLD:
            pytest.skip("this ONNX Runtime lacks the pattern's operators")
        raise


def crash(number):
    return str(attempt("a crash", signal.raise_signal, number))


def test_a_crash_is_an_error_of_its_step(in_worker):
    assert in_worker(crash, signal.SIGKILL) == "it kills the process, or hangs"
