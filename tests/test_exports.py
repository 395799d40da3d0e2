"""Real exports, with tiny random weights, from end to end."""

import onnx
import pytest

import symdims
from tests.support import (
    TESTDATA,
    assert_claims_hold,
    assert_same_outputs,
    load,
    op_counts,
    shapes,
    stored_feeds,
    stripped,
)

EXPORTS = sorted(f"corpus/{path.stem}" for path in TESTDATA.glob("corpus/*.onnx"))


def tolerance(name):
    return 5e-2 if "int8" in name else 1e-3


@pytest.mark.parametrize("name", EXPORTS)
def test_every_dim_is_exact_unless_it_depends_on_data(name):
    assert_claims_hold(symdims.infer(stripped(load(name))), stored_feeds(name), exact="det_head" not in name)


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
@pytest.mark.parametrize("name", EXPORTS)
def test_optimized_export_matches(name, target):
    model, feeds = load(name), stored_feeds(name)[:5]
    untouched = model.SerializeToString()
    result = symdims.optimize(model, target=target)
    assert model.SerializeToString() == untouched
    assert_same_outputs(model, result, feeds, tolerance(name))
    assert_claims_hold(result, feeds)
    assert symdims.optimize(result, target=target) == result
    if target == "onnx":
        onnx.checker.check_model(result, full_check=True)
        assert {node.domain for node in result.graph.node} == {""}


@pytest.mark.parametrize("name", ["bert.ts", "bert.dynamo", "bert-int8.ts", "gpt2.ts", "llama.ts", "llama.dynamo"])
def test_attention_is_fused(name):
    assert not op_counts(symdims.optimize(load(f"corpus/{name}")))["Softmax"]


@pytest.mark.parametrize("name", ["bert.ts", "bert.dynamo"])
def test_skip_norms_are_fused_without_any_value_info(name):
    assert op_counts(symdims.optimize(stripped(load(f"corpus/{name}"))))["SkipLayerNormalization"] >= 4


@pytest.mark.parametrize("name", ["corpus/d_fine.ts", "corpus/rf_detr.ts", "corpus/llama.ts"])
def test_pinning_every_dim_gives_a_static_model(name):
    model, inputs = load(name), stored_feeds(name)[1]
    declared = shapes(model)
    pins = {d: n for key, array in inputs.items() for d, n in zip(declared[key], array.shape) if isinstance(d, str)}
    result = symdims.optimize(model, dims=pins)
    assert not op_counts(result)["Shape"]
    assert all(isinstance(dim, int) for dims in shapes(result).values() for dim in dims)
    assert_same_outputs(model, result, [inputs], tolerance(name))
