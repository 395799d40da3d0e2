"""The functions take the path of a model."""

import shutil

import onnx
import pytest

import symdims
from tests.support import assert_same_outputs, feed, parse

LAYER = "g (float[n,32] x) => (float[?,?] y) { a = MatMul(x, w) y = Identity(a) }"


@pytest.mark.parametrize("function", [symdims.infer, symdims.optimize])
def test_the_result_needs_neither_the_file_nor_its_external_data(function, tmp_path):
    original = parse(LAYER, w=(32, 32))
    path = tmp_path / "folder/in.onnx"
    path.parent.mkdir()
    onnx.save(parse(LAYER, w=(32, 32)), path, save_as_external_data=True, location="weights")
    stored = {file: file.read_bytes() for file in path.parent.iterdir()}
    assert len(stored) == 2

    assert symdims.analyze(str(path)).shape("y") == ("n", 32)
    result = function(path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == stored
    shutil.rmtree(path.parent)
    assert result.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "n"
    assert_same_outputs(original, result, [feed(original, n=3)])


def test_a_map_output_keeps_its_type(tmp_path):
    text = """g (float[n,2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(x)
    }"""
    original = parse(text)
    onnx.save(original, tmp_path / "in.onnx")
    assert symdims.optimize(tmp_path / "in.onnx").graph.output[0].type == original.graph.output[0].type


@pytest.mark.parametrize("function", [symdims.infer, symdims.optimize, symdims.analyze])
def test_a_missing_file_is_named(function, tmp_path):
    with pytest.raises(symdims.SymdimsError, match=r"missing\.onnx"):
        function(tmp_path / "missing.onnx")
