"""Graphs of awkward shapes must cost no more than their share. Calls are counted, since seconds vary."""

import numpy as np
import onnx
import onnxruntime
import pytest

import symdims
from symdims._algebra.prover import Prover
from symdims._inference.engine import Engine
from symdims._inference.table import EquivalenceTable
from symdims._rewriter.context import RewriteContext
from symdims._transforms.stream.reach import Reach


def model(inputs, outputs, lines):
    header = f'<ir_version: 10, opset_import: ["" : 21]> g ({inputs}) => ({outputs})'
    return onnx.parser.parse_model(header + "{" + "\n".join(lines) + "}")


def nested_loops(size):
    body = f"v{size} = Relu(x)"
    for i in reversed(range(size)):
        body = f"""v{i} = Loop(turns, go, x)<body = b{i} (int64 i{i}, bool c{i}, float[?,?] a{i})
            => (bool d{i}, float[?,?] o{i}) {{ d{i} = Identity(c{i}) {body} o{i} = Concat<axis=0>(a{i}, v{i + 1}) }}>"""
    return model("float[n,m] x, int64 turns, bool go", "float[?,?] v0", [body])


def unrolled_steps(size):
    lines = [f"k{i} = Constant<value = int64 {{{i}}}>() g{i} = Gather<axis = 1>(x, k{i})" for i in range(size)]
    return model("float[b,n,8] x", "float[?,?] y", [*lines, f"y = Sum({', '.join(f'g{i}' for i in range(size))})"])


def running_sum(size):
    lines = ["a0 = Relu(x0)"] + [f"a{i} = Add(a{i - 1}, x{i})" for i in range(1, size)]
    return model(", ".join(f"float[n{i}] x{i}" for i in range(size)), f"float[?] a{size - 1}", lines)


def shared_by_layers(size):
    lines = ["r = Relu(x) a0 = Sin(x)"]
    lines += [f"t{i} = Tanh(r) p{i} = Cos(t{i}) a{i + 1} = PRelu(a{i}, p{i})" for i in range(size)]
    return model("float[n] x", f"float[?] a{size}", lines)


def wide_concat(size):
    return model("float[b,n] x", "float[?,?] y", [f"r = Relu(x) y = Concat<axis = 0>({', '.join(['r'] * size)})"])


@pytest.mark.parametrize(
    ("case", "size", "owner", "method", "factor"),
    [
        (nested_loops, 5, Engine, "walk", 5),
        (unrolled_steps, 25, EquivalenceTable, "given", 2.5),
        (running_sum, 20, Prover, "_prove", 2.5),
        (shared_by_layers, 50, RewriteContext, "__init__", 2.2),
        (wide_concat, 50, Reach, "_axis_at", 2.2),
    ],
)
def test_twice_the_size_takes_a_bounded_multiple_of_calls(monkeypatch, case, size, owner, method, factor):
    calls, original = [], getattr(owner, method)

    def counted(*args):
        calls[-1] += 1
        return original(*args)

    monkeypatch.setattr(owner, method, counted)
    for each in (size, 2 * size):
        calls.append(0)
        assert symdims.analyze(case(each)).report
    assert 0 < calls[1] <= factor * calls[0]


def test_deep_loops_keep_the_dim_that_never_changes():
    proto = nested_loops(6)
    feed = {"x": np.ones((2, 3), np.float32), "turns": np.array(2), "go": np.array(True)}
    (result,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    rows, columns = symdims.analyze(proto).shapes({"n": 2, "m": 3})["v0"]
    assert columns == result.shape[1]
    assert rows in (None, result.shape[0])


def test_only_the_strongest_of_many_demands_is_listed():
    analysis = symdims.analyze(unrolled_steps(30))
    assert len(analysis.constraints) == 1
    assert analysis.violations({"b": 1, "n": 29})
    assert not analysis.violations({"b": 1, "n": 30})


def test_a_long_broadcast_keeps_its_formula_and_its_demands():
    analysis, sizes = symdims.analyze(running_sum(20)), {f"n{i}": 1 for i in range(20)}
    assert analysis.shapes(sizes | {"n19": 5})["a19"] == (5,)
    assert analysis.violations(sizes | {"n0": 4, "n19": 5})
