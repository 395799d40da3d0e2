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
    "test_an_optional_is_not_replaced_by_its_content",
    "test_demands_are_exactly_what_onnx_runtime_enforces",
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


def pytest_collection_modifyitems(items):
    if Version(onnxruntime.__version__) < Version("1.32"):
        for item in items:
            if any(name in item.nodeid for name in NEED_CURRENT_KERNELS):
                item.add_marker(pytest.mark.skip(reason="needs ONNX Runtime 1.32, which needs Python 3.11"))
