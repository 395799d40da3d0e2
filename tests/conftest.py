import re
import signal

import onnx
import onnxruntime
import pytest
from packaging.version import Version

from symdims._inference.engine import Engine

# These hold symdims against operators and edge cases that older kernels lack, treat differently or crash on.
NEED_CURRENT_KERNELS = [
    "inference/test_operator_coverage.py::test_rule_agrees_with_the_reference_implementation",
    "inference/test_random_graphs.py",
    "patterns/test_patterns.py",
    "skipln_normalises_two_axes",
    "test_a_branch_goes_on_giving_an_optional",
    "test_a_mask_may_have_the_larger_batch",
    "test_generated_sequences_are_as_long_as_they_may_be",
    "test_some_positions_of_a_parallel_factor_give_the_same_positions",
    "test_an_optional_is_not_replaced_by_its_content",
    "test_demands_are_exactly_what_onnx_runtime_enforces",
    "allowzero_target_folds",
    "ceil_mode_pool",
    "core_scalar_max_of_empty",
    "pool_ceil_mode_before_opset_22",
    "test_cpu_lets_a_quantized_matmul_have_the_bias",
    "test_every_way_in_guards_against_it",
    "test_infer_changes_no_node_and_reports_the_shape_that_it_withholds",
    "test_infer_withholds_what_takes_the_place_of_an_addend_at_load",
    "test_nor_of_one_that_it_tests_through_a_maximum",
    "test_onnx_runtime_rounds_square_roots_as_ieee_does",
    "test_shown_output_is_the_real_output",
    "test_empty_inputs",
    "test_grouped_heads",
    "test_minus_one_beside_a_zero_counts_only_the_other_dims",
    "test_onnx_needs_the_opset",
    "test_onnx_runtime_is_kept_from_fusing",
    "test_rule_agrees_with_onnx_runtime",
    "test_the_kernels_differ_on_a_row_of_the_lowest_number",
    "test_the_standard_operator_is_not_used_where_a_cache_may_be_empty",
    "test_violations_never_reject_a_size_that_runs",
]


IS_ONNX_OLD = Version(onnx.__version__) < Version("1.23")
IS_RUNTIME_OLD = Version(onnxruntime.__version__) < Version("1.32")
# They parse formulas as dims while they are imported.
collect_ignore = ["inference/test_quantized_rules.py", "inference/test_image_and_signal_rules.py"] * IS_ONNX_OLD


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
    if IS_RUNTIME_OLD:
        for item in items:
            if any(name in item.nodeid for name in NEED_CURRENT_KERNELS):
                item.add_marker(pytest.mark.skip(reason="needs ONNX Runtime 1.32"))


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
