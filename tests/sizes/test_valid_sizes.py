import re

import pytest

import symdims
from symdims._algebra.expr import symbol
from symdims._algebra.parser import parse_conditions
from symdims._sizes.valid_sizes import ValidSizes
from tests.support import feed, load, session


def runs(loaded, model, sizes):
    try:
        loaded.run(None, feed(model, **sizes))
    except Exception:
        return False
    return True


@pytest.mark.parametrize(
    ("name", "sizes", "count"),
    [
        ("bert.ts", {"batch": 1, "seq": 70}, 1),
        ("gpt2.ts", {"batch": 1, "seq": 8, "past": 60, "total": 68}, 2),
        ("llama.dynamo", {"batch": 2, "seq": 8, "past": 4, "total": 9}, 3),
        ("torch_encoder.ts", {"batch": 2, "seq": 3}, 1),
        ("d_fine.ts", {"batch": 1, "height": 68, "width": 64}, 2),
    ],
)
def test_onnx_runtime_runs_each_suggestion_and_nothing_nearer(name, sizes, count):
    model = load(f"corpus/{name}")
    with pytest.raises(symdims.SymdimsError, match="the nearest valid size") as error:
        symdims.infer(model, dims=sizes)
    suggestions = re.findall(r"(\w+)=(\d+) \((below|above)\)", str(error.value))
    assert len(suggestions) == count
    loaded = session(model)
    for dim, size, direction in suggestions:
        between = range(sizes[dim], int(size), 1 if direction == "above" else -1)
        assert runs(loaded, model, sizes | {dim: int(size)})
        assert between and not any(runs(loaded, model, sizes | {dim: each}) for each in between)


@pytest.mark.parametrize(
    ("conditions", "sizes", "advice"),
    [
        (["a % 32 == 0"], {"a": 64}, ""),
        (["a % 32 == 0", "a <= 70"], {"a": 65}, "size is a=64 (below)"),
        (["a % 8 == 0", "b % 8 == 0"], {"a": 9, "b": 23}, "sizes are a=8 with b=16 (below) or a=16 with b=24 (above)"),
        (["a >= 5", "b <= 5"], {"a": 1, "b": 9}, "size is a=5 with b=5"),
        (["a + b <= 4096"], {"a": 10**9}, "size is a=4096 (below)"),
        (["a*b >= 1000000", "b <= 3"], {"a": 2}, "size is a=333334 (above)"),
        (["(a//14)*(b//14) == 1369", "a >= 28"], {"a": 224, "b": 224}, "size is a=518 with b=518 (above)"),
        (["a >= 5 or b == 0"], {"a": 1}, "size is a=5 (above)"),
        (["a >= 5 or b == 0"], {"a": 1, "b": 0}, ""),
        (["b >= 5", "b <= 3"], {"a": 1}, ""),
    ],
)
def test_advice(conditions, sizes, advice):
    dims = {name: symbol(name) for name in "ab"}
    valid = ValidSizes(dims, [each for text in conditions for each in parse_conditions(text, dims)])
    assert valid.advice(sizes).removeprefix("the nearest valid ") == advice


def test_pins_that_leave_only_an_empty_batch_are_refused():
    model = load("corpus/llama.dynamo")
    with pytest.raises(symdims.SymdimsError, match=r"needs total >= past \+ seq.*total=12 \(above\)"):
        symdims.infer(model, dims={"seq": 8, "past": 4, "total": 9})
    assert symdims.analyze(model, dims={"seq": 8, "total": 8}).shape("input_ids") == ("batch", 8)
