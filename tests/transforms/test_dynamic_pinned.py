"""A dim that is declared dynamic, while the model's Reshapes hold the size at which it was traced."""

import numpy as np
import onnx
import pytest

import symdims
from symdims._cli.command import main
from tests.old_runtime import session_or_skip
from tests.support import assert_same_outputs, feed, parse, session

X = "float[batch,seq,8] x"
ATTENTION = """heads = Reshape(h, target) t = Transpose<perm=[0,1,3,2]>(heads)
    scores = MatMul(heads, t) y = Softmax(scores)"""


def traced(length, before="h = Relu(x)", inputs=X, **weights):
    """With a `length` of -1, this is the model that the exporter should have written."""
    return parse(f"g ({inputs}) => (y) {{ {before} {ATTENTION} }}", target=np.array([0, length, 2, 4]), **weights)


@pytest.mark.parametrize(
    ("length", "size", "before", "weights"),
    [
        (10, 10, "h = Relu(x)", {}),
        (11, 22, "h = Slice(x, zero, end, one, two)", {"zero": [0], "end": [2**62], "one": [1], "two": [2]}),
    ],
)
def test_a_pinned_dim_is_reported_and_freed(length, size, before, weights):
    model = traced(length, before, **weights)
    (baked,) = symdims.analyze(model).report.baked_dims
    assert (baked.name, baked.size, str(baked.node), baked.flag) == ("seq", size, "Reshape heads", "seq")
    result = symdims.optimize(model, dynamic_axes={"x": {1: "seq"}})
    feeds = [feed(model, batch=batch, seq=seq) for batch, seq in ((2, size), (3, 12), (1, 1))]
    assert_same_outputs(traced(-1, before, **weights), result, feeds)
    assert symdims.analyze(result).report.baked_dims == ()


@pytest.mark.parametrize(("size", "stride", "divisor"), [(37, 4, 37**0.5), (205, 8, 205**0.5), (1000, 160, 1000)])
def test_behind_a_stride_a_constant_may_come_from_any_size_that_runs(size, stride, divisor):
    before = f"""d = Div(x, k) a = Transpose<perm=[0,2,1]>(d) c = Conv<strides=[{stride}], pads=[1,1]>(a, w)
        h = Transpose<perm=[0,2,1]>(c)"""
    frames = -(-size // stride)
    model = traced(frames, before, w=(8, 8, 3), k=np.float32(divisor))
    with pytest.raises(symdims.SymdimsError, match="may have been computed from the exported size"):
        symdims.optimize(model, dynamic_axes={"x": {1: "seq"}})

    harmless = {"w": (8, 8, 3), "k": np.float32(0.5)}
    result = symdims.optimize(traced(frames, before, **harmless), dynamic_axes={"x": {1: "seq"}})
    assert_same_outputs(traced(-1, before, **harmless), result, [feed(model, batch=2, seq=2 * size)])


def test_every_input_that_has_the_dim_is_freed_under_the_new_name():
    more = ("h = Add(x, bias)", f"{X}, float[batch,seq,1] bias")
    result = symdims.optimize(traced(10, *more), dynamic_axes={"x": {1: "tokens"}})
    assert symdims.analyze(result).shape("bias") == ("batch", "tokens", 1)
    assert_same_outputs(traced(-1, *more), result, [feed(traced(-1, *more), batch=2, seq=7)])


@pytest.mark.parametrize(
    "model",
    [
        traced(10, "h = Add(x, table)", table=(10, 8)),
        traced(10, "h = MatMul(mixer, x)", mixer=(10, 10)),
        parse(f"g ({X}) => (y) {{ f = Reshape(x, target) y = MatMul(f, w) }}", target=np.array([0, 80]), w=(80, 3)),
        parse(f"g ({X}) => (y) {{ y = Reshape(x, target) }}", target=np.array([0, 3, 5, 8])),
        traced(-1),
    ],
    ids=["table", "mixer", "flat", "grid", "free"],
)
def test_a_pin_by_design_is_no_mistake(model):
    assert symdims.analyze(model).report.baked_dims == ()


def test_a_freed_dim_is_verified_by_expected_outputs_at_another_size():
    model = traced(10)
    result = symdims.optimize(model, dynamic_axes={"x": {1: "seq"}})
    assert symdims.verify(model, result).status == "not verified"
    arrays = feed(model, batch=2, seq=12)
    (y,) = session(traced(-1)).run(None, arrays)
    assert symdims.verify(model, result, arrays | {"=y": y}).status == "verified"
    assert symdims.verify(model, result, arrays | {"=y": y + 1}).status == "mismatch"

    pinned = symdims.optimize(model, dynamic_axes={"x": {1: "seq"}}, dims={"seq": 12})
    assert symdims.verify(model, pinned, arrays | {"=y": y}, dims={"seq": 12}).status == "verified"


@pytest.mark.parametrize(
    ("bias", "is_learned"),
    [
        ([0.07, -0.71, 1.02, 0.48, 0.16, -0.72, -0.69, -0.4], True),
        ([0.1, -0.1, 10, -10, 0.1, -0.1, 10, -10], False),
        ([-0.1, 0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6], False),
    ],
)
def test_a_bias_may_spell_the_size_by_chance(bias, is_learned):
    model = traced(10, "p = MatMul(x, w) h = Add(p, bias)", w=(8, 8), bias=np.array(bias, np.float32))
    assert bool(symdims.analyze(model).report.baked_dims) == is_learned


def test_a_pin_of_the_user_is_no_mistake():
    assert symdims.analyze(traced(10), dims={"seq": 10}).report.baked_dims == ()


def test_a_pinned_product_is_refused_and_not_left_as_it_is():
    model = parse("g (float[1,h,w,8] x) => (y) { y = Reshape(x, target) }", target=np.array([1, 35, 8]))
    with pytest.raises(symdims.SymdimsError, match=r"needs h\*w == 35, which does not tell the exported sizes"):
        symdims.optimize(model, dynamic_axes={"x": {1: "h", 2: "w"}})


def test_the_command_gives_the_flag_and_takes_it(tmp_path, capsys):
    def said(*words):
        main([str(tmp_path / "in.onnx"), *map(str, words)])
        return " ".join("".join(capsys.readouterr()).split())

    onnx.save(traced(10), tmp_path / "in.onnx")
    out = tmp_path / "out.onnx"
    for text in (said(), said(out, "--no-verify")):
        assert "seq is pinned to 10 by mistake" in text and "free it with --dynamic seq" in text
    assert "multiply-adds, unchanged" in text
    assert "mistake" not in said(out, "--dynamic", "batch", "--dynamic", "seq", "--no-verify")
    assert session(onnx.load(out)).run(None, feed(traced(-1), batch=2, seq=12))[0].shape == (2, 12, 2, 2)

    onnx.save(traced(10, inputs="float[1,10,8] x"), tmp_path / "in.onnx")
    assert "did you mean --dynamic batch --dynamic x:1=seq?" in said(out, "--dynamic", "seq", "--dynamic", "batch")


def test_indices_that_count_through_a_mask_follow_the_length_that_a_later_node_needs():
    def model(length, end="y = Mul(x, picked)"):
        inputs = f"float[1,{length}] x, float[{length}] mask"
        nodes = f"n = Shape(mask) start = Mul(zero, n) moved = Add(positions, start) picked = Gather(mask, moved) {end}"
        return parse(f"g ({inputs}) => (y) {{ {nodes} }}", positions=np.arange(length)[None], zero=[0])

    axes = {"x": {1: "seq"}, "mask": {0: "seq"}}
    assert_same_outputs(model(7), symdims.optimize(model(12), dynamic_axes=axes), [feed(model(7))])
    with pytest.raises(symdims.SymdimsError, match="picks positions of a free axis"):
        symdims.optimize(model(12, "y = ReduceSum(picked)"), dynamic_axes=axes)


@pytest.mark.parametrize(
    ("inputs", "nodes", "weights"),
    [
        ("float[B,8,4] x", "y = Col2Im<strides=[2,2]>(x, image, block)", {"image": [4, 4], "block": [2, 2]}),
        ("float[B,2,4,4] x, float[B,8,3,3] offset", "y = DeformConv(x, w, offset)", {"w": (3, 2, 2, 2)}),
        ("float[B,2,3] x", "y = AffineGrid(x, size)", {}),
        ("float[B,3,8,1] x", "y = DFT(x)", {}),
    ],
)
def test_a_batch_passes_image_and_signal_operators(inputs, nodes, weights):
    def model(batch):
        size = {"size": [batch, 3, 4, 5]} if "size" in nodes else {}
        return parse(f"g ({inputs.replace('B', str(batch))}) => (y) {{ {nodes} }}", **weights, **size)

    session_or_skip(model(1))
    result = symdims.optimize(model(1), dynamic_axes={each.name: [0] for each in model(1).graph.input})
    assert_same_outputs(model(3), result, [feed(model(3))])
