"""Time is told by a clock that each run moves on, in proportion to its input."""

from types import SimpleNamespace

import numpy as np
import pytest

from symdims import verify
from symdims._verify import runtime
from symdims._verify.inputs import budget, search
from tests.support import parse
from tests.verify.support import said

MODEL = "g (float[n,100000] x) => (float[n,100000] y) { y = Neg(x) }"


@pytest.fixture
def slow(monkeypatch):
    clock = SimpleNamespace(now=0.0, per_row=0.0, rows=[])
    run = runtime.Runtime.run

    def timed(self, feed, seconds=None):
        outputs = run(self, feed)
        self.last_seconds = clock.per_row * len(feed["x"])
        clock.now += self.last_seconds
        clock.rows.append(len(feed["x"]))
        return outputs

    monkeypatch.setattr(runtime.Runtime, "run", timed)
    monkeypatch.setattr(budget, "_FIXED_WORK", 0)
    for module in (budget, search):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_quick_model_gets_every_run(slow):
    result = verify(parse(MODEL), parse(MODEL))
    assert {each["n"] for each in result.sizes} == {0, 1, 2, 3, 5} and "left out" not in said(result)


def test_the_cheapest_runs_come_first_and_the_rest_are_named(slow):
    slow.per_row = 0.55
    result = verify(parse(MODEL), parse(MODEL))
    assert result and "time left out the run at n=3; time left out the run at n=5" in said(result)
    assert slow.rows[:3] == [2, 0, 1] and slow.now <= budget.SECONDS


def test_a_slow_model_keeps_a_run_beyond_size_1(slow):
    slow.per_row = 2.5
    result = verify(parse(MODEL), parse(MODEL))
    assert (
        result.sizes == ({"n": 2}, {"n": 0}) and "time left out" in said(result) and slow.now <= 1.25 * budget.SECONDS
    )


def test_the_only_run_is_not_one_that_merely_broadcasts(slow):
    slow.per_row = 9
    model = parse("g (float[1,n,8] x) => (float[1,?,8] y) { y = Add(x, positions) }", positions=(300, 8))
    assert verify(model, model).sizes == ({"n": 300},)


def test_given_inputs_are_never_cut_short(slow):
    slow.per_row = 100
    result = verify(parse(MODEL), parse(MODEL), [{"x": np.ones((n, 100000), np.float32)} for n in (3, 1, 2)])
    assert [each["n"] for each in result.sizes] == [3, 1, 2] and "left out" not in said(result)


def test_given_inputs_may_take_the_original_any_time(monkeypatch):
    monkeypatch.setattr(runtime, "RUN_SECONDS", 1e-6)
    text = """g (float[n] x) => (float[n] y) <int64 turns = {20000}> {
        y = Loop(turns, "", x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
            d = Identity(c) w = Neg(v) }> }"""
    assert verify(parse(text), parse(text), {"x": np.ones(3, np.float32)})
