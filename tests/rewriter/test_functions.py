"""Every valid call of a local function is inlined. testdata/faults holds more of them."""

import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._rewriter.context import on
from symdims.fusions._rules import FUSIONS
from symdims.passes import OptimizePass
from tests.support import check_optimization, op_counts, parse

HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'
PICK = f"""{HEADER} pick <yes, no> (c) => (b) {{ b = If<then_branch: graph = @yes, else_branch: graph = @no>(c) }}"""
BRANCHES = """yes = t () => (float p) { p = Constant<value_float = 2.0>() },
    no = e () => (float q) { q = Constant<value_float = 5.0>() }"""


@pytest.mark.parametrize(
    "text",
    [
        f"r = local.pick<{BRANCHES}>(c) y = Mul(x, r) }} {PICK}",
        f"""r = local.twice<{BRANCHES}>(c) y = Mul(x, r) }} {PICK} {HEADER} twice <yes, no> (c) => (b) {{
            one = local.pick<yes: graph = @yes, no: graph = @no>(c)
            two = local.pick<yes: graph = @no, no: graph = @yes>(c) b = Sub(one, two) }}""",
        f"""r = local.f(x) y = local.f<alpha = 0.5>(r) }} {HEADER} f <alpha> (a) => (r) {{
            r = LeakyRelu<alpha: float = @alpha>(a) }}""",
        f"""y = local.f(x) }} {HEADER} f (a, low) => (r) {{ y = Neg(a) r = Clip(y, low) }}""",
        f"""y, "" = local.f(x) }} {HEADER} f (a) => (p, q) {{ q = Exp(a) p = Neg(q) }}""",
    ],
    ids=["graphs", "graphs are passed on", "default attribute", "omitted input", "omitted output"],
)
def test_a_call_is_inlined(text):
    model = parse("g (float[n] x, bool c) => (float[n] y) { " + text)
    result = check_optimization(model, {"n": 3, "c": True}, {"n": 2, "c": False})
    onnx.checker.check_model(result, full_check=True)
    assert not result.functions


def test_an_output_may_be_an_input_or_a_repeat():
    model = parse(f"""g (float[n] x) => (float[n] y, float[n] z, float[n] w) {{ y, z, w = local.f(x) }}
        {HEADER} f (a) => (a, b, b) {{ b = Neg(a) }}""")
    result = symdims.optimize(model)
    onnx.checker.check_model(result, full_check=True)
    assert op_counts(result) == {"Identity": 2, "Neg": 1}


OTHER_SOFTMAX = """g (float[n,2,3] x) => (float[?,?,?] y) { a = Identity(x) y = local.f(a) }
    <domain: "local", opset_import: ["": 11]> f (a) => (b) { b = Softmax(a) }"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (OTHER_SOFTMAX, "its Softmax is another operator"),
        ("g (float[n] x) => (float[n] y) { a = Identity(x) b = Relu(a) y = Add(b) }", "lacks its input 'B'"),
    ],
)
@pytest.mark.parametrize("optimize", [symdims.optimize, lambda model, **options: OptimizePass(**options)(model)])
def test_a_refused_model_is_left_as_it_was(text, cause, optimize):
    model = ir.from_proto(parse(text))
    before = ir.to_proto(model)
    with pytest.raises(symdims.SymdimsError, match=cause):
        optimize(model, dims={"n": 2})
    assert ir.to_proto(model) == before


def test_so_is_one_whose_rewriting_is_interrupted(monkeypatch):
    def interrupt(context):
        raise KeyboardInterrupt

    monkeypatch.setitem(FUSIONS, "gelu", [on("Neg")(interrupt)])
    text = f"""g (float[n] x) => (float[?] y) <float one = {{1}}> {{ a = Mul(x, one) y = local.f(a) }}
        {HEADER} f (a) => (b) {{ b = Neg(a) }}"""
    model = ir.from_proto(parse(text))
    before = ir.to_proto(model)
    with pytest.raises(KeyboardInterrupt):
        symdims.optimize(model, assume=["n >= 2"], opset=22)
    assert ir.to_proto(model) == before
