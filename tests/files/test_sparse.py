"""Sparse tensors are read as the dense ones that ONNX Runtime makes of them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import symdims
from symdims._files import load
from tests.support import assert_same_outputs, feed, parse


def sparse(indices, dims=(4, 3), name="k"):
    values = numpy_helper.from_array(np.array([1.5, -2], np.float32), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims)


def with_sparse(place, tensor):
    model = parse("""g (float[n,4] x, bool c) => (float[?,?] y) { y = If(c) <
        then_branch = t () => (float[?,?] a) { a = MatMul(x, k) },
        else_branch = e () => (float[?,?] b) { b = Neg(x) }> }""")
    graph = model.graph.node[0].attribute[0].g if "branch" in place else model.graph
    if "constant" in place:
        graph.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=tensor))
    else:
        graph.sparse_initializer.append(tensor)
    return model


@pytest.mark.parametrize("indices", [[1, 7], [[0, 1], [2, 1]]], ids=["linear", "coordinates"])
@pytest.mark.parametrize("place", ["initializer", "constant", "branch initializer", "branch constant"])
def test_a_sparse_tensor_keeps_its_values(place, indices, tmp_path):
    model = with_sparse(place, sparse(indices))
    before = model.SerializeToString()
    onnx.save(model, tmp_path / "m.onnx")
    for result in (symdims.infer(model), symdims.optimize(model), ir.to_proto(load(tmp_path / "m.onnx"))):
        onnx.checker.check_model(result)
        assert_same_outputs(model, result, [feed(model, n=2, c=True)])
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (sparse([1, 12]), "cannot be read"),
        (sparse([-1, 2]), "cannot be read"),
        (sparse([1]), "cannot be read"),
        (sparse([1, 2], (10**6, 10**6)), "over 2 GB"),
    ],
)
def test_a_bad_sparse_tensor_is_refused_by_name(tensor, cause):
    with pytest.raises(symdims.SymdimsError, match=f"'k'.*{cause}"):
        symdims.infer(with_sparse("initializer", tensor))
