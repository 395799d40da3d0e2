import re
import signal

import onnx
import pytest

from symdims._inference.engine import Engine
from tests.support import IS_ONNX_OLD, IS_RUNTIME_OLD

# Each of these is about one thing that ONNX Runtime 1.20 or onnx 1.18 cannot do. See also old_runtime.py.
NEED_CURRENT_LIBRARIES = {
    "it lacks a LayerNormalization whose weights are broadcast": [
        "skipln_normalises_two_axes",
        "test_every_way_in_guards_against_it",
        "test_infer_changes_no_node_and_reports_the_shape_that_it_withholds",
        "test_infer_withholds_what_takes_the_place_of_an_addend_at_load",
        "test_onnx_runtime_is_kept_from_fusing_a_broadcast_weight",
    ],
    "it cannot load this optional": [
        "test_a_branch_goes_on_giving_an_optional",
        "test_an_optional_is_not_replaced_by_its_content[optional(int64[1]) y-y = Optional(one)",
        "test_an_optional_is_not_replaced_by_its_content[bool y-o = Optional(one)",
    ],
    "it refuses this empty tensor, or crashes on it": [
        "allowzero_target_folds",
        "core_scalar_max_of_empty",
        "test_a_mask_may_have_the_larger_batch",
        "test_grouped_heads_take_an_empty_batch",
        "test_minus_one_beside_a_zero_counts_only_the_other_dims",
        "test_nor_of_one_that_it_tests_through_a_maximum",
        "test_violations_never_reject_a_size_that_runs[llama.dynamo]",
    ],
    "it counts another window with ceil_mode": ["onnx_disagrees_ceil_mode_pool", "pool_ceil_mode_before_opset_22"],
    "it does not check the pads of a reflection": [
        'test_demands_are_exactly_what_onnx_runtime_enforces[y = Pad<mode = "r'
    ],
    "its kernel gives other values for a mask of keys, or a length of 0": [
        "same_positions[MultiHeadAttention1]",
        "same_positions[ReverseSequence]",
    ],
    "it rounds square roots otherwise": ["test_onnx_runtime_rounds_square_roots_as_ieee_does"],
    "it has no Cos in float64": ["once_failed_is_right[rotary_of_unknown_rank]"],
    "it fuses less at load": ["test_cpu_lets_a_quantized_matmul_have_the_bias"],
    "it cannot load the test's decoder": ["test_generated_sequences_are_as_long_as_they_may_be"],
    "the output names another version": ["test_shown_output_is_the_real_output[README.md]"],
    "onnx lacks nearly all of these operators": ["test_rule_agrees_with_the_reference_implementation"],
    "its kernel lacks this form": [
        "test_rule_agrees_with_onnx_runtime[GroupQueryAttention2]",
        "test_rule_agrees_with_onnx_runtime[MultiHeadAttention3]",
        "test_rule_agrees_with_onnx_runtime[SkipLayerNormalization]",
    ],
}


@pytest.fixture(autouse=True)
def no_rule_has_a_bug(request, monkeypatch):
    """Users get a report of a rule that fails. A test fails with it, unless it is marked `rule_bug`."""
    run, failures = Engine.run, []

    def watched(engine):
        run(engine)
        failures.extend(f"{node.op_type}: {message}" for node, message in engine.failures.items())

    monkeypatch.setattr(Engine, "run", watched)
    yield
    assert bool(failures) == bool(request.node.get_closest_marker("rule_bug")), failures


def pytest_sessionstart():
    # A shell starts background jobs with SIGINT ignored, and the tests of interruptions need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    if not IS_RUNTIME_OLD:
        return
    for item in items:
        for reason, names in NEED_CURRENT_LIBRARIES.items():
            if any(name in item.nodeid for name in names):
                item.add_marker(pytest.mark.skip(reason=f"needs ONNX Runtime 1.32: {reason}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """With older libraries, skip a test whose own model they cannot parse or load."""
    try:
        return (yield)
    except Exception as error:
        if IS_ONNX_OLD and isinstance(error, onnx.parser.ParseError):
            pytest.skip("this onnx cannot parse the test's model")
        if IS_RUNTIME_OLD and re.search("official support for domain|Unsupported model IR", str(error)):
            pytest.skip("this ONNX Runtime lacks the opset of the test's model")
        raise
