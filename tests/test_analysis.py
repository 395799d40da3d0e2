import pytest

import symdims
from tests.support import computed_tensors, feed, load


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("llama.ts", {"batch": 2, "seq": 3, "past": 0, "total": 3}), ("unet.ts", {"batch": 1, "height": 13, "width": 6})],
)
def test_shapes_are_those_of_onnx_runtime(name, sizes):
    model = load(f"corpus/{name}")
    (tensors,) = computed_tensors(model, [feed(model, **sizes)])
    found = symdims.analyze(model).shapes(sizes)
    assert {name: found[name] for name in tensors} == {name: array.shape for name, array in tensors.items()}


def test_shapes_leave_open_what_the_sizes_do_not_settle_and_refuse_bad_sizes():
    assert symdims.analyze(load("cases/nonzero_counts_are_distinct")).shapes({"n": 4})["pos"] == (1, None)
    analysis = symdims.analyze(load("corpus/bert.ts"))
    with pytest.raises(symdims.SymdimsError, match="seq <= 64"):
        analysis.shapes({"batch": 1, "seq": 65})
    with pytest.raises(symdims.SymdimsError, match="'length' is not an input dim"):
        analysis.shapes({"length": 1})


def test_shape_and_equal():
    analysis = symdims.analyze(load("cases/core_two_names_proved_by_ops"))
    assert analysis.shape("cat") == ("n", "k + 2")
    assert analysis.equal("2*m + j", "k + n*2")
    assert not analysis.equal("n", "k")
    with pytest.raises(symdims.SymdimsError, match="no value named 'dog'"):
        analysis.shape("dog")
    with pytest.raises(symdims.SymdimsError, match="neither a dim nor a formula"):
        analysis.equal("n", "__import__('os')")
    with pytest.raises(symdims.SymdimsError, match="neither a dim nor a formula"):
        analysis.equal(1.5, 1)
    assert analysis.equal(2, "2")


def test_a_plain_name_stands_for_its_formula():
    analysis = symdims.analyze(symdims.infer(load("cases/core_skipln_batch_from_minus_one"), plain_names=True))
    assert analysis.equal("dim_0", "batch*seq")
    assert analysis.explain("dim_0").startswith("dim_0 is the same as batch*seq")
