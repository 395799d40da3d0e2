import onnx_ir as ir
import onnxscript.rewriter
import pytest
from onnxscript.rewriter.ort_fusions import optimize_for_ort

import symdims
from symdims.passes import InferShapesPass, NameDimsPass
from tests.support import assert_claims_hold, assert_same_outputs, load, op_counts, session, shapes, stored_feeds

FROM_MINUS_ONE = "cases/core_skipln_batch_from_minus_one"
HIDDEN_BROADCAST = "cases/skipln_unnamed_dims_hide_broadcast"


def fused_by_onnxscript(case, *passes):
    model = ir.from_proto(load(case))
    for each in passes:
        each(model)
    optimize_for_ort(model)
    return ir.to_proto(model)


def test_onnxscripts_own_fusion_misses_alone_and_fires_after_our_pass():
    assert not op_counts(fused_by_onnxscript(FROM_MINUS_ONE))["SkipLayerNormalization"]
    result = fused_by_onnxscript(FROM_MINUS_ONE, InferShapesPass())
    assert op_counts(result)["SkipLayerNormalization"] == 1
    assert_same_outputs(load(FROM_MINUS_ONE), result, stored_feeds(FROM_MINUS_ONE))


@pytest.mark.parametrize("ours", [NameDimsPass, InferShapesPass])
def test_onnxscripts_own_fusion_no_longer_takes_two_unknowns_for_equal(ours):
    feeds = stored_feeds(HIDDEN_BROADCAST)
    with pytest.raises(Exception, match="SkipLayerNormalization"):
        session(fused_by_onnxscript(HIDDEN_BROADCAST)).run(None, feeds[1])
    assert_same_outputs(load(HIDDEN_BROADCAST), fused_by_onnxscript(HIDDEN_BROADCAST, ours()), feeds)


@pytest.mark.parametrize("name", ["corpus/bert.ts", "corpus/llama.ts", "cases/function_called_with_two_shapes"])
def test_optimize_runs_onnxscript_between_our_inferences(name):
    model, feeds = load(name), stored_feeds(name)
    result = symdims.plugin.optimize(model, num_iterations=1)
    assert model == load(name)
    assert op_counts(result) != op_counts(model)
    assert_same_outputs(model, result, feeds)
    assert_claims_hold(result, feeds, exact=True)


def test_optimize_changes_an_ir_model_in_place_and_passes_options_on():
    model = ir.from_proto(load("cases/function_called_with_two_shapes"))
    assert symdims.plugin.optimize(model, inline=False) is model
    assert model.functions
    assert shapes(ir.to_proto(model))["ya"] == ["4*n"]


def test_rules_are_accepted_by_rewrite():
    model = load(FROM_MINUS_ONE)
    result = onnxscript.rewriter.rewrite(model, symdims.plugin.rules)
    assert op_counts(result)["SkipLayerNormalization"] == 1
    assert_same_outputs(model, result, stored_feeds(FROM_MINUS_ONE))


def test_rules_refuse_to_be_unpacked_since_they_would_do_nothing():
    with pytest.raises(symdims.SymdimsError, match="by itself"):
        list(symdims.plugin.rules)


def test_passes_compose_with_onnxscripts():
    passes = ir.passes.Sequential(
        ir.passes.common.ShapeInferencePass(),
        NameDimsPass(),
        onnxscript.rewriter.RewritePass(symdims.plugin.rules),
        InferShapesPass(),
    )
    result = passes(ir.from_proto(load(FROM_MINUS_ONE)))
    assert result.modified
    assert op_counts(ir.to_proto(result.model))["SkipLayerNormalization"] == 1
