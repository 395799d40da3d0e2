"""No test depends on how long anything takes."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from symdims._benchmark import timing
from symdims._benchmark.speedups import Speedup


def loads(*ratios):
    return [[(ratio, 1.0)] * 3 for ratio in ratios]


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ((1.20, 1.22, 1.19, 1.21, 1.18), "faster"),
        ((0.80, 0.82, 0.79, 0.81, 0.78), "slower"),
        ((1.10, 0.91, 1.10, 1.00, 1.10), "no gain"),  # each load is steady, but they disagree
        ((1.01,) * 12, "no gain"),
        ((1.20, 1.30), "no gain"),
    ],
)
def test_the_verdict_needs_the_loads_to_agree(ratios, verdict):
    assert Speedup.of(loads(*ratios)).verdict == verdict


def test_loads_that_agree_leave_a_large_gain_less_sure_than_none():
    assert Speedup.of(loads(*[1.0] * 5)).noise == pytest.approx(0.02)
    assert Speedup.of(loads(*[1.5] * 5)).interval == pytest.approx((1.41, 1.59), abs=0.01)


def test_a_disturbed_round_does_not_count():
    found = Speedup.of([[(3.0, 2.0), (30.0, 2.0), (3.0, 2.0), (3.0, 9.0), (3.0, 2.0)]] * 5)
    assert (found.before, found.after, found.ratio) == pytest.approx((3, 2, 1.5))


@pytest.mark.parametrize("count", [3, 5, 12])
def test_the_interval_holds_the_true_ratio_99_times_in_100(count):
    rng = np.random.default_rng(0)
    samples = rng.lognormal(0, 0.1, (1000, count, 1, 2)) * [1.3, 1]
    intervals = [Speedup.of(each).interval for each in samples.tolist()]
    assert 980 <= sum(low <= 1.3 <= high for low, high in intervals) <= 998


def test_further_loads_are_made_while_there_is_noise(monkeypatch, tmp_path):
    for ratios, expected in (([1.5], 5), ([1.0, 2.0], 12)):
        monkeypatch.setattr(timing, "_one_load", lambda *args, r=ratios: [[[r[args[-1] % len(r)], 1.0, 0.5]]])
        (first,), (second,) = timing.speedups(Path("a"), [Path("b"), Path("c")], [{}], tmp_path, float("inf"))
        assert (first.loads, second.ratio) == (expected, pytest.approx(2 * first.ratio))


def test_the_time_limit_gives_way_only_to_an_open_verdict(monkeypatch, tmp_path):
    for ratios, expected in (([1.0, 1.02], 5), ([2.0, 3.0], 5), ([0.7, 1.4], 7)):
        monkeypatch.setattr(timing, "time", SimpleNamespace(monotonic=itertools.count(0, 10).__next__))
        monkeypatch.setattr(timing, "_one_load", lambda *args, r=ratios: [[[r[args[-1] % 2], 1.0]]])
        assert timing.speedups(Path("a"), [Path("b")], [{}], tmp_path, 10)[0][0].loads == expected


def test_shares_leave_out_containers_and_disturbed_runs():
    def events(start, **durations):
        yield {"name": "model_run", "ts": start}
        for name, taken in durations.items():
            yield {"name": f"{name}_kernel_time", "ts": start + 1, "dur": taken, "args": {"op_name": name[:-1]}}

    trace = [*events(0, Add1=90, Add2=1, Conv1=6, If1=97), *events(100, Add1=1, Add2=1, Conv1=7, If1=9)]
    trace += [*events(200, Add1=5), *events(300, Add1=5)]
    assert [list(each.items()) for each in timing.operator_shares(trace, 2)] == [
        [("Conv", 0.75), ("Add", 0.25)],
        [("Add", 1)],
    ]
