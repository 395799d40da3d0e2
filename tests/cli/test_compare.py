import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import symdims
from symdims._benchmark import timing
from tests.support import parse

ORIGINAL = "g (float[n,4] x) => (float[n,4] y) { i = Identity(x) a = Relu(i) b = Exp(a) y = Neg(b) }"
SAME = "g (float[n,4] x) => (float[n,4] y) { a = Relu(x) b = Exp(a) y = Neg(b) }"
WRONG = SAME.replace("Exp", "Cos")
CUSTOM = "g (float[n,4] x) => (float[n,4] y) { y = local.Mystery(x) }"


@pytest.fixture
def compare(run):
    def compare(first, second, *flags):
        for text, path in (first, "a.onnx"), (second, "b.onnx"):
            onnx.save(parse(text), path)
        return run("a.onnx", "--compare", "b.onnx", *flags)

    return compare


def report():
    return json.loads(Path("r.json").read_text())


def test_equal_models_are_verified_and_only_the_report_is_written(compare, tmp_path):
    status, out, err = compare(ORIGINAL, SAME, "--report", "r.json")
    assert (status, err) == (0, "")
    assert "a.onnx: 4 nodes" in out
    assert "b.onnx: 3 nodes" in out
    assert "Check    verified" in out
    written = symdims.Report.from_json(Path("r.json").read_text())
    assert (written.nodes_after, written.verification.status, report()["compared_with"]) == (3, "verified", "b.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.onnx", "b.onnx", "r.json"]


def test_a_mismatch_names_the_first_tensor_that_differs_and_is_not_timed(compare):
    status, _, err = compare(ORIGINAL, WRONG, "--benchmark", "--report", "r.json")
    assert (status, len(err.splitlines())) == (1, 1)
    assert err.startswith("symdims: mismatch")
    assert "'b'" in err
    assert (report()["verification"]["status"], "benchmark" in report()) == ("mismatch", False)


@pytest.mark.parametrize("flags", [[], ["-q"]])
def test_a_pair_that_cannot_be_compared_is_not_status_0(compare, flags):
    status, _, err = compare(CUSTOM, CUSTOM, *flags)
    assert status == 2
    assert err.startswith("symdims: not verified")


def test_a_fixed_dim_is_a_mismatch_unless_it_is_pinned(compare):
    fixed = SAME.replace("n,4", "3,4")
    assert [compare(ORIGINAL, fixed, *flags)[0] for flags in ([], ["--dim", "n=3"])] == [1, 0]


def test_dims_and_inputs_choose_the_sizes(compare):
    np.savez("real.npz", x=np.ones((7, 4), np.float32))
    for flags, size in (["--dim", "n=5"], 5), (["--inputs", "real.npz"], 7):
        assert compare(ORIGINAL, SAME, "--report", "r.json", *flags)[0] == 0
        assert {each["n"] for each in report()["verification"]["sizes"]} == {size}


def test_an_assumption_can_make_a_declared_shape_true(compare):
    first = "g (float[n] x, float[m] w) => (float[n] y, float[m] z) { y = Neg(x) z = Neg(w) }"
    second = first.replace("float[m] z", "float[n] z")
    status, _, err = compare(first, second)
    assert (status, "declared" in err) == (1, True)
    assert compare(first, second, "--assume", "m == n")[0] == 0
    assert compare(first, second, "--assume", "m == rows")[0] == 2
    assert not onnx.load("b.onnx").metadata_props


def test_freeze_accepts_that_initializers_are_no_inputs_any_more(compare):
    listed = "g (float[n] x, float w) => (float[n] y) <float w = {2}> { y = Mul(x, w) }"
    frozen = listed.replace(", float w)", ")")
    assert [compare(listed, frozen, *flags)[0] for flags in ([], ["--freeze"])] == [1, 0]


def test_both_are_timed_at_the_pinned_size(compare, monkeypatch):
    monkeypatch.setattr(timing, "LOADS", range(2, 3))
    monkeypatch.setattr(timing, "ROUNDS_SECONDS", 0)
    status, out, _ = compare(ORIGINAL, SAME, "--benchmark", "--dim", "n=6", "--report", "r.json")
    assert (status, "Speed" in out) == (0, True)
    assert [each["sizes"] for each in report()["benchmark"]["timings"]] == [{"n": 6}]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["out.onnx"], "leave out OUTPUT"),
        (["--target", "cpu"], "leave out --target"),
        (["--no-verify"], "leave out --no-verify"),
        (["--dim", "rows=1"], "'rows'"),
        (["--report", "b.onnx"], "b.onnx"),
        (["--compare", "missing.onnx"], "missing.onnx"),
    ],
)
def test_refusals(compare, flags, cause):
    status, out, err = compare(ORIGINAL, SAME, *flags)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("other", "expected"), [(SAME, (0, "verified")), (WRONG, (1, "mismatch")), (None, (2, "failed"))]
)
def test_the_models_of_two_folders_are_compared_by_name(run, other, expected):
    for folder in "in", "out":
        Path(folder).mkdir()
    onnx.save(parse(ORIGINAL), "in/m.onnx")
    if other:
        onnx.save(parse(other), "out/m.onnx")
    status = run("in", "--compare", "out", "--report", "r.json")[0]
    assert (status, report()["models"]["m.onnx"]["status"]) == expected
