"""Models that are easy to get wrong. The header of each in testdata/faults says what is right."""

import onnx
import pytest

import symdims
from tests.support import TESTDATA, assert_claims_hold, assert_same_outputs, load, shapes, stored_feeds

FAULTS = sorted(f"faults/{path.stem}" for path in TESTDATA.glob("faults/*.onnxtxt"))
# ONNX Runtime's own optimizations change what these originals give.
CHANGED_AT_LOAD = {
    "faults/uint8_resize_between_transposes",
    "faults/loop_zero_turns_output_shape",
    "faults/qdq_size_read_inside_group",
}


@pytest.mark.parametrize("target", [None, "ort", "cpu", "onnx"], ids=lambda target: target or "infer")
@pytest.mark.parametrize("name", FAULTS)
def test_the_result_does_what_the_original_does(name, target):
    model, feeds = load(name), stored_feeds(name)
    rewrite = symdims.infer if target is None else lambda each: symdims.optimize(each, target=target)
    result = rewrite(model)
    tolerance = 5e-3 if "fp16" in name else 1e-4
    assert_same_outputs(model, result, feeds, tolerance, optimized=name not in CHANGED_AT_LOAD)
    assert_claims_hold(result, feeds)
    assert rewrite(result) == result


@pytest.mark.parametrize("name", [name for name in FAULTS if "onnx_disagrees" in name or "allowzero" in name])
def test_onnx_agrees_with_the_result(name):
    onnx.checker.check_model(symdims.optimize(load(name), target="onnx"), full_check=True)


@pytest.mark.parametrize("name", [name for name in FAULTS if "passthrough" in name])
def test_an_input_that_is_an_output_keeps_its_own_declaration(name):
    model = load(name)
    assert symdims.optimize(model).graph.input == model.graph.input
    assert shapes(symdims.infer(model))["x"][0] == "batch"
