"""ONNX Runtime fuses an Add into a LayerNormalization at load whatever its axis, once their dims have equal names."""

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from symdims.passes import FusePass, InferShapesPass, OptimizePass, SimplifyShapesPass
from tests.fusions.support import ops_after_loading
from tests.support import assert_claims_hold, assert_same_outputs, feed, op_counts, parse

BETWEEN = ["u = Identity(t)", "u = Dropout(t)", "u = Cast<to=1>(t)", "u = Mul(one, t)", "u = Expand(t, ones)"]


def model(between="u = Identity(t)", dims="b,s,4"):
    """onnx cannot tell that the addends have equal dims."""
    text = f"""g (float[{dims}] x) => (float[?,?,?] y) {{
        n = Size(x)  none = Sub(n, n)  start = Mul(none, ones)
        twice = Concat<axis=1>(x, x)  halved = Slice(twice, start, end, ones, step)
        k = Sin(halved)  t = Add(k, x)  {between}  y = LayerNormalization<axis=1>(u, g) }}"""
    return parse(text, g=(4,), end=[2**62], step=[2], one=np.float32(1), ones=[1])


def by_pass(kind):
    return lambda proto: ir.to_proto(kind()(ir.from_proto(proto)).model)


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize(
    "rewrite",
    [symdims.infer, *map(by_pass, (SimplifyShapesPass, FusePass, OptimizePass)), lambda m: symdims.plugin.optimize(m)],
    ids=["infer", "simplify", "fuse", "optimize", "plugin"],
)
def test_every_way_in_guards_against_it(rewrite, between, tmp_path):
    original = model(between)
    assert "SkipLayerNormalization" not in ops_after_loading(original, tmp_path)
    assert_same_outputs(original, rewrite(original), [feed(original, b=2, s=3)])


@pytest.mark.parametrize("dims", ["b,s,4", "2,3,4"])
def test_infer_changes_no_node_and_reports_the_shape_that_it_withholds(dims):
    original = model(dims=dims)
    result = InferShapesPass()(ir.from_proto(original))
    inferred, feeds = ir.to_proto(result.model), [feed(original, b=2, s=3)]
    assert result.report.withheld == ("k",)
    assert op_counts(inferred) == op_counts(original)
    assert_same_outputs(original, inferred, feeds)
    assert_claims_hold(inferred, feeds)
    assert not InferShapesPass()(result.model).modified


def test_a_norm_over_the_last_axis_loses_no_shape():
    text = "g (float[b,s,4] x) => (float[?,?,?] y) { k = Sin(x)  t = Add(k, x)  y = LayerNormalization(t, g) }"
    assert not InferShapesPass()(ir.from_proto(parse(text, g=(4,)))).report.withheld


@pytest.mark.parametrize(
    "body",
    [
        "j = Identity(k)  t = Add(j, x)",
        "j = Dropout(k)  i = Cast<to=1>(j)  t = Add(x, i)",
        "j = Add(k, x)  t = Add(j, zero)",
    ],
)
def test_infer_withholds_what_takes_the_place_of_an_addend_at_load(body):
    text = f"g (float[?,?,4] x) => (float[?,?,?] y) {{ k = Sin(x)  {body}  y = LayerNormalization<axis=1>(t, g) }}"
    original = parse(text, g=(4,), zero=np.zeros((1, 1, 1), np.float32))
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    assert_same_outputs(original, symdims.infer(original), [{"x": x}])


def test_an_output_keeps_its_shape_if_the_other_addend_will_do():
    text = """g (float[b,s,4] x) => (float[?,?,?] y, float[?,?,?] k) {
        k = Sin(x)  j = Cos(x)  t = Add(k, j)  y = LayerNormalization<axis=1>(t, g) }"""
    assert InferShapesPass()(ir.from_proto(parse(text, g=(4,)))).report.withheld == ("j",)


@pytest.mark.parametrize("rewrite", [symdims.infer, lambda m: symdims.optimize(m, target="onnx")])
def test_a_spelled_out_norm_before_a_quantizer_is_kept_apart(rewrite, tmp_path):
    text = """g (float[?,?,4] x) => (uint8[?,?,?] y) {
        k = Sin(x)  t = Add(k, x)  mean = ReduceMean<axes=[-1]>(t)  d = Sub(t, mean)  squares = Pow(d, two)
        v = ReduceMean<axes=[-1]>(squares)  e = Add(v, tiny)  r = Sqrt(e)  n = Div(d, r)  m = Mul(n, g)  o = Add(m, h)
        y, scale, zero = DynamicQuantizeLinear(o) }"""
    result = rewrite(parse(text, 13, g=(4,), h=(4,), two=np.float32(2), tiny=np.float32(1e-5)))
    loaded = ops_after_loading(result, tmp_path)
    assert (loaded["LayerNormalization"], loaded["SkipLayerNormalization"]) == (1, 0)
