import os
import time

import numpy as np
import onnx
import pytest

from benchmarks.counting import attention_blocks
from benchmarks.feeds import save
from benchmarks.isolation import Failure, isolated
from benchmarks.judge import judge_claims, judge_rewrite
from benchmarks.runtime import real_outputs, real_shapes
from symdims._benchmark import timing
from tests.support import feed, load, parse

SIZES = [{"a": 2, "b": 2}, {"a": 3, "b": 1}, {"a": 0, "b": 4}]


def joined(dims="?", first="x", second="y"):
    return parse(f"g (float[a] x, float[b] y) => (float[{dims}] z) {{ z = Concat<axis=0>({first}, {second}) }}")


@pytest.mark.parametrize(
    ("dims", "exact", "false"),
    [
        ("a + b", True, False),
        ("unk__0", False, False),
        ("2*a", False, True),  # true on the first feed
        ("a", False, True),
    ],
)
def test_claims_are_held_against_real_shapes(dims, exact, false):
    model = joined(f'"{dims}"')
    feeds = [feed(model, **sizes) for sizes in SIZES]
    verdict = judge_claims(model, feeds, real_shapes(model, feeds))
    assert ("z" in verdict.exact, "z" in verdict.false) == (exact, false)


def test_a_made_up_name_must_mean_one_size():
    model = parse("g (float[a] x) => (float[n] y, float[n] z) { y = Neg(x) z = Concat<axis=0>(x, x) }")
    feeds = [feed(model, a=3)]
    assert list(judge_claims(model, feeds, real_shapes(model, feeds)).false) == ["z"]


def test_a_broken_rewrite_is_caught():
    feeds = [feed(joined(), **sizes) for sizes in SIZES]
    expected = real_outputs(joined(), feeds)

    def fault(model):
        return judge_rewrite(model, feeds, expected, quantized=False)

    assert fault(joined()) == ""
    assert fault(joined(first="y", second="x")) == "z differs"
    assert "missing" in fault(joined(first="missing"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the benchmark forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("job", "limit", "reason"),
    [
        (lambda: 1 // 0, None, "ZeroDivisionError"),
        (lambda: os._exit(1), None, "died"),
        (lambda: time.sleep(60), 0.01, "no answer"),
    ],
)
def test_a_tool_that_raises_dies_or_hangs_is_a_failure(job, limit, reason):
    with pytest.raises(Failure, match=reason):
        isolated(job, limit)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the benchmark forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_only_a_sound_result_is_timed(tmp_path, monkeypatch):
    latency = pytest.importorskip("benchmarks.latency")
    monkeypatch.setattr(timing, "LOADS", range(2, 3))
    monkeypatch.setattr(timing, "ROUNDS_SECONDS", 0)
    monkeypatch.setitem(latency.WORKLOADS, "joined", {"small": lambda: feed(joined(), a=2, b=3)})
    onnx.save(joined(), tmp_path / "joined.onnx")
    save(tmp_path / "joined.npz", [feed(joined(), a=2, b=2)])
    tools = {"broken": lambda *_: joined(first="y", second="x"), "same": lambda model, _: model}
    broken, same = latency.score_latency(latency.Model("tested", tmp_path / "joined.onnx"), tools)
    assert (broken.figures, broken.fault) == ({}, "z differs")
    assert (list(same.figures), same.fault) == (["small"], "")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the benchmark forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("target", "right"), [([1, 6], [1, 0, 1]), ([2, 3], [1, 0, 0])])
def test_a_freed_batch_is_held_against_the_rows_of_the_original(tmp_path, target, right):
    freeing = pytest.importorskip("benchmarks.freeing")
    text = "g (float[1,2,3] x) => (float[1,3,2] y) { f = Reshape(x, flat)  s = Sin(f)  y = Reshape(s, back) }"
    onnx.save(parse(text, flat=target, back=[1, 3, 2]), tmp_path / "m.onnx")
    save(tmp_path / "m.npz", [{"x": np.arange(6 * n, dtype=np.float32).reshape(n, 2, 3)} for n in (1, 2)])
    tools = {name: load() for name, load in freeing.TOOLS.items() if name != "onnxslim"}
    scores = freeing.score_freeing(freeing.Model("fixed", tmp_path / "m.onnx"), tools)
    assert [score.figures["right"] for score in scores] == right


@pytest.mark.parametrize(
    ("name", "blocks"),
    [("jax_decoder.jax2onnx", 2), ("keras_mha.tf2onnx", 2), ("nnx_encoder.jax2onnx", 2), ("keras_unet.keras", 0)],
)
def test_attention_is_counted_however_it_is_spelled(name, blocks):
    assert attention_blocks(load(f"exporters/{name}")) == blocks
