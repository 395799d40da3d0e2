import onnx
import onnx_ir as ir
import pytest

from symdims.passes import NameDimsPass
from tests.support import assert_claims_hold, load, parse, shapes, stored_feeds


def named(proto):
    return ir.to_proto(NameDimsPass()(ir.from_proto(proto)).model)


@pytest.mark.parametrize("unknown", ["?", '""', '"?"', '"None"', '"-1"', "-1"])
def test_each_placeholder_is_a_separate_unknown(unknown):
    found = shapes(named(parse(f"g (float[{unknown},{unknown},n] x) => (float[{unknown},2,n] y) {{ y = Relu(x) }}")))
    assert found == {"x": ["x_dim_0", "x_dim_1", "n"], "y": ["unknown_0", 2, "n"]}


def test_names_in_subgraphs_functions_and_formulas_are_taken():
    model = parse("""
        g (bool c, float[?] x) => (float[?] y, float["2*unknown_3"] z) {
            y = If(c) <then_branch = t () => (float[unknown_0] a) { a = Relu(x) },
                       else_branch = e () => (float[x_dim_0] b) { b = local.f(x) }>
            z = Relu(x)
        }
        <domain: "local", opset_import: ["": 21]> f (p) => (q) <float[unknown_1] r> { r = Neg(p) q = Neg(r) }""")
    found = shapes(named(model))
    assert (found["x"], found["y"]) == (["x_dim_1"], ["unknown_2"])


@pytest.mark.parametrize(("second", "is_named"), [("Neg", True), ("local.f", False)])
def test_a_function_is_named_only_if_it_has_one_call(second, is_named):
    model = parse(f"""g (float[n] x, float[m] w) => (float[n] y, float[m] z) {{ y = local.f(x) z = {second}(w) }}
        <domain: "local", opset_import: ["": 21]> f (p) => (q) <float[?] r> {{ r = Neg(p) q = Neg(r) }}""")
    (inner,) = named(model).functions[0].value_info
    assert bool(inner.type.tensor_type.shape.dim[0].dim_param) == is_named


def test_values_that_share_a_shape_object_get_their_own_names_and_keep_denotations():
    model = ir.from_proto(parse("g (float[?] x) => (int64[?] y) { n = NonZero(x) y = Squeeze(n) }"))
    model.graph.inputs[0].shape = model.graph.outputs[0].shape = ir.Shape([None], denotations=["DATA_BATCH"])
    NameDimsPass()(model)
    x, y = model.graph.inputs[0].shape, model.graph.outputs[0].shape
    assert x[0] != y[0]
    assert x.get_denotation(0) == "DATA_BATCH"


@pytest.mark.parametrize("name", ["corpus/bert.ts", "cases/core_fresh_names_subgraph"])
def test_after_onnx_inference_it_is_true_deterministic_and_idempotent(name):
    proto = onnx.shape_inference.infer_shapes(named(load(name)))
    result = named(proto)
    assert all(None not in dims for dims in shapes(result).values() if dims)
    assert_claims_hold(result, stored_feeds(name))
    assert named(proto) == result
    again = NameDimsPass()(ir.from_proto(result))
    assert not again.modified
    assert again.report.dims_named == 0
