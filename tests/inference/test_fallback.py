"""What onnx's own inference is believed about an operator without a rule."""

import onnx_ir as ir
import pytest

from symdims._inference.result import Inference
from symdims._ops.registry import OPERATORS
from symdims._ops.tensor import TensorSequence
from tests.ops.operator_cases import model_of
from tests.support import check_inference


def output_of(model):
    known = Inference(ir.from_proto(model))
    return known.info(known.model.graph.outputs[0])


def test_numbers_give_numbers(monkeypatch):
    monkeypatch.setattr(OPERATORS[("", "Tile")], "shape_rule", None)
    assert check_inference(model_of("float[2,3] x", "y = Tile(x, times)", times=[2, 1]), {})["y"] == [4, 3]


def test_names_give_a_rank_and_no_number(monkeypatch):
    """Here onnx would say 0 for the last dim."""
    monkeypatch.setattr(OPERATORS[("", "Attention")], "shape_rule", None)
    model = model_of("float[b,s,h] x", "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", 23)
    dims = check_inference(model, {"b": 1, "s": 1, "h": 2}, {"b": 2, "s": 3, "h": 8}, exact=False)["y"]
    assert [type(dim) for dim in dims] == [str] * 3


def test_a_size_that_depends_on_data_stays_open(monkeypatch):
    monkeypatch.setattr(OPERATORS[("", "NonZero")], "shape_rule", None)
    rank, count = check_inference(model_of("float[2] x", "y = NonZero(x)"), {"x": [0, 0]}, {}, exact=False)["y"]
    assert (rank, type(count)) == (1, str)


def test_a_sequence_gets_its_dtype(monkeypatch):
    monkeypatch.setattr(OPERATORS[("", "SequenceErase")], "shape_rule", None)
    result = output_of(model_of("seq(int32[2]) x", "y = SequenceErase(x)"))
    assert isinstance(result, TensorSequence)
    assert (result.dtype, result.length, result.common.shape) == (ir.DataType.INT32, None, None)


def test_a_rule_that_fails_leaves_the_dtype():
    assert output_of(model_of("float[2] x", "y = ArgMax<axis=3>(x)"))[:2] == (ir.DataType.INT64, None)


@pytest.mark.parametrize("node", ["y = local.Mystery(x)", "y = Cast<to=99>(x)"])
def test_nothing_is_known_if_onnx_has_no_answer(node):
    assert output_of(model_of("float[2] x", node))[:2] == (None, None)
