"""Disturbed patterns keep their outputs. SYMDIMS_SEEDS=5000, or 100:200, runs other seeds."""

import os
from functools import cache, partial

import onnxruntime
import pytest
from packaging.version import Version

from tests.patterns.builder import PATTERNS
from tests.patterns.disturbances import DISTURBANCES
from tests.patterns.generator import pattern_of
from tests.patterns.oracle import check
from tests.patterns.runtime import Worker

SHORT_RUN = 5 * len(PATTERNS)
SEEDS = range(*map(int, os.environ.get("SYMDIMS_SEEDS", str(SHORT_RUN)).split(":")))

pytestmark = pytest.mark.skipif(Version(onnxruntime.__version__) < Version("1.32"), reason="needs ONNX Runtime 1.32")
needs_many_seeds = pytest.mark.skipif(len(SEEDS) < SHORT_RUN, reason="too few seeds to tell")


@pytest.fixture(scope="module")
def outcome():
    worker = Worker()
    yield cache(partial(worker.run, check))
    worker.close()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_result_does_what_the_original_does(outcome, seed):
    found = outcome(seed)
    if found.faults:
        title = f"seed {seed}: {pattern_of(seed).__name__}, disturbed by {found.disturbances}"
        pytest.fail("\n".join([*found.faults, title, found.model]), pytrace=False)


@needs_many_seeds
@pytest.mark.parametrize("pattern", dict.fromkeys(PATTERNS), ids=lambda pattern: pattern.__name__)
def test_a_fair_share_is_rewritten(outcome, pattern):
    fired = [outcome(seed).fired for seed in SEEDS if pattern_of(seed) is pattern]
    assert sum(fired) >= len(fired) / 5


@needs_many_seeds
def test_every_disturbance_is_applied(outcome):
    assert {name for seed in SEEDS for name in outcome(seed).disturbances} == {each.__name__ for each in DISTURBANCES}
