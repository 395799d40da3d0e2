import gc

import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims.passes import FusePass, InferShapesPass, OptimizePass, SimplifyShapesPass
from tests.support import assert_same_outputs, feed, load, op_counts, parse, shapes

CASE = "cases/core_skipln_batch_from_minus_one"


@pytest.mark.parametrize(
    ("kind", "simplifies", "fuses"),
    [
        (InferShapesPass, False, False),
        (SimplifyShapesPass, True, False),
        (FusePass, False, True),
        (OptimizePass, True, True),
    ],
)
def test_each_pass_does_its_part_and_says_when_it_changed_nothing(kind, simplifies, fuses):
    model = ir.from_proto(load(CASE))
    result = kind()(model)
    counts = op_counts(ir.to_proto(model))
    assert result.model is model
    assert result.modified
    assert (not counts["Unsqueeze"]) == simplifies
    assert bool(counts["SkipLayerNormalization"]) == fuses
    assert [fused.op_type for fused in result.report.fusions] == ["SkipLayerNormalization"] * fuses
    assert not kind()(model).modified


def test_ir_3_initializers_are_constants():
    model = parse("g (float[n,4] x, int64[2] to) => (float[?,?] y) { y = Reshape(x, to) }", opset=7, to=[-1, 2])
    model.ir_version = 3
    assert shapes(symdims.infer(model))["y"] == ["2*n", 2]
    result = symdims.optimize(model)
    onnx.checker.check_model(result, full_check=True)
    assert [value.name for value in result.graph.input] == ["x"]


def test_unsorted_nodes_are_sorted():
    model = load(CASE)
    model.graph.node.reverse()
    result = symdims.optimize(model)
    onnx.checker.check_model(result)
    assert_same_outputs(load(CASE), result, [feed(model, batch=2, seq=3)])


@pytest.mark.parametrize("function", [symdims.infer, symdims.optimize, symdims.analyze])
def test_a_refusal_leaves_the_model_as_it_was(function):
    proto = load(CASE)
    proto.graph.node.reverse()
    model = ir.from_proto(proto)
    before = ir.to_proto(model)
    with pytest.raises(symdims.SymdimsError, match="'length' is not an input dim; the input dims are 'batch', 'seq'"):
        function(model, assume=["length > 1"])
    assert ir.to_proto(model) == before


def test_analyze_changes_nothing_and_is_unaffected_by_later_changes():
    model = ir.from_proto(load(CASE))
    before = ir.to_proto(model)
    analysis = symdims.analyze(model)
    assert ir.to_proto(model) == before
    symdims.optimize(model)
    assert [fused.count for fused in analysis.report.fusions] == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gpu"}, "choose from ort, cpu, onnx"),
        ({"skip": ["atention"]}, "the fusions are .*attention"),
        ({"dims": {"batch": -1}}, "a size is a whole number"),
        ({"dims": {"batch": 1.5}}, "a size is a whole number"),
        ({"dims": {"b": 1}}, "the input dims are 'batch', 'seq'"),
        ({"assume": ["seq"]}, "expected one of =="),
        ({"assume": [3]}, "must be text"),
    ],
)
def test_bad_options_name_the_cause(options, message):
    with pytest.raises(symdims.SymdimsError, match=message):
        symdims.optimize(load(CASE), **options)


def test_bytes_are_not_a_model():
    with pytest.raises(symdims.SymdimsError, match="not bytes"):
        symdims.optimize(load(CASE).SerializeToString())


def test_skip_turns_one_fusion_off():
    assert not op_counts(symdims.optimize(load(CASE), skip=["skip_layer_norm"]))["SkipLayerNormalization"]


def test_a_map_output_survives():
    model = parse(
        """g (float[n,2] x) => (seq(map(int64, float)) y) {
            p = Softmax(x)
            y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(p) }"""
    )
    result = symdims.optimize(model)
    assert result.graph.output[0] == model.graph.output[0]
    assert shapes(result)["p"] == ["n", 2]


def test_an_optional_is_not_declared_a_tensor():
    model = parse("g (float[n] x) => (float[?] y) { o = Optional(x) same = Identity(o) y = OptionalGetElement(same) }")
    result = symdims.infer(model)
    assert shapes(result)["y"] == ["n"]
    assert_same_outputs(model, result, [feed(model, n=2)])


def test_a_loop_inside_a_function_still_runs():
    model = parse("""g (float[n] x) => (float[?] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 21]> f (p) => (q) {
            count = Size(p)
            q = Loop(count, "", p) <body = b (int64 i, bool c, float[n] a) => (bool c2, float[n] more) {
                c2 = Identity(c)
                more = Concat<axis=0>(a, p) }> }""")
    for function in (symdims.infer, symdims.optimize):
        assert_same_outputs(model, function(model), [feed(model, n=3)])


def test_the_subgraph_of_a_custom_op_keeps_its_declarations():
    model = parse("""g (float[n] x) => (float[n] y) {
        y = local.Search<decoder = d (float[b,12] a) => (float[b,12] r) { r = Identity(a) }>(x) }""")
    decoder = symdims.optimize(model).graph.node[0].attribute[0].g
    assert (decoder.input, decoder.output) == (
        model.graph.node[0].attribute[0].g.input,
        model.graph.node[0].attribute[0].g.output,
    )


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_cycle_collector_is_left_as_it_was_even_after_an_error(was_enabled):
    try:
        (gc.enable if was_enabled else gc.disable)()
        with pytest.raises(symdims.SymdimsError):
            symdims.infer(parse("g (float[n] x) => (float[?] y) { y = Neg(ghost) }"))
        assert gc.isenabled() is was_enabled
    finally:
        gc.enable()
