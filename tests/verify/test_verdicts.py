"""Planted faults are caught, and honest rewrites are not accused."""

import numpy as np
import onnx
import pytest

import symdims
from symdims._verify import verify
from tests.support import load, parse
from tests.verify.support import added_by, assert_mismatch, reordered, said, unary


def declaring(model, name, dims, dtype=onnx.TensorProto.FLOAT, graph=None):
    (graph or model.graph).value_info.append(onnx.helper.make_tensor_value_info(name, dtype, dims))
    return model


def test_a_verified_result_tells_sizes_and_error():
    result = verify(unary("y = Div(x, k)", k=np.float32(3)), unary("y = Mul(x, k)", k=np.float32(1 / 3)))
    assert result and result.status == "verified"
    assert 0 < result.max_error < 1e-6
    batch, seq = (max(sizes[name] for sizes in result.sizes) for name in ("batch", "seq"))
    assert (
        str(result) == f"verified: outputs match up to batch={batch}, seq={seq}; largest error {result.max_error:.2g}"
    )
    assert result.details[0].endswith("runs agree")


@pytest.mark.parametrize("name", ["llama.ts", "bert-int8.ts"])
def test_an_optimized_export_is_verified(name):
    model = load(f"corpus/{name}")
    assert verify(model, symdims.optimize(model))


def test_a_wrong_epsilon():
    right, wrong = (unary(f"y = LayerNormalization<epsilon={e}>(x, w)", w=(8,)) for e in (1e-12, 1e-5))
    assert_mismatch(verify(right, wrong), "output 'y' differs", "batch=")


def test_a_wrong_epsilon_behind_an_embedding():
    table = np.random.default_rng(0).normal(0, 0.05, (50, 8)).astype(np.float32)
    text = """g (int64[batch,seq] ids) => (float[?,?,8] y) {{
        e = Gather(table, ids) n = LayerNormalization<epsilon={}>(e, gain) y = MatMul(n, w) }}"""
    right, wrong = (parse(text.format(e), table=table, gain=(8,), w=(8, 8)) for e in (1e-12, 1e-5))
    assert_mismatch(verify(right, wrong), "differs")


def test_a_dropped_mask():
    text = """g (float[batch,seq] scores, int64[batch,seq] mask) => (float[?,?] y) {{
        keep = Cast<to=9>(mask) masked = Where(keep, scores, low) y = Softmax({}) }}"""
    right, wrong = (parse(text.format(source), low=np.float32(-1e9)) for source in ("masked", "scores"))
    assert_mismatch(verify(right, wrong), "differs")


def test_one_mask_taken_for_another():
    text = """g (float[b,s] x, int64[b,s] mask, int64[b,s] word_mask) => (float[?,?] y) {{
        m = Cast<to=1>({}) y = Mul(x, m) }}"""
    assert_mismatch(verify(parse(text.format("mask")), parse(text.format("word_mask"))), "differs")


def test_a_lost_clamp():
    assert_mismatch(verify(unary("y = Clip(x, lo, hi)", lo=np.float32(0), hi=np.float32(6)), unary("y = Relu(x)")))


def test_a_lost_window():
    windowed = unary("y = Slice(x, start, end, axes)", start=[-128], end=[2**62], axes=[1])
    assert_mismatch(verify(windowed, unary("y = Identity(x)")), "has shape")


def test_a_bounded_length_is_tried_near_its_bound():
    model = load("corpus/bert.ts")
    assert 32 <= max(sizes["seq"] for sizes in verify(model, model).sizes) < 64


def test_a_lost_overridable_input():
    original, frozen = (
        parse(f"g (float[n] x{k}) => (float[n] y) {{ y = Mul(x, k) }}", k=(1,)) for k in (", float[1] k", "")
    )
    assert "lacks the input 'k'" in verify(original, frozen).message
    original.ir_version = 3  # Its initializers are constants.
    assert verify(original, frozen)


def test_an_output_that_is_always_zero_is_pointed_out():
    model = unary("t = Tanh(x) a = Sub(t, k) y = Relu(a)", k=np.float32(100))
    assert "output 'y' was always 0" in verify(model, model).details


def test_a_rewrite_that_is_right_only_at_batch_1():
    right, wrong = (unary("m = ReduceMean(x, axes) y = Sub(x, m)", axes=axes) for axes in ([1], [0, 1]))
    result = verify(right, wrong)
    assert_mismatch(result, "'y'")
    assert result.sizes[0]["batch"] > 1 and result.max_error > 0.01
    assert verify(right, wrong, {"x": np.random.default_rng(0).random((1, 5, 8), np.float32)})


def test_a_rewrite_that_runs_only_at_batch_1():
    wrong = unary("s = Squeeze(x, zero) y = Unsqueeze(s, zero)", zero=[0])
    assert_mismatch(verify(unary("y = Identity(x)"), wrong), "the rewritten model fails", "Squeeze")


@pytest.mark.parametrize("dims", [["seq", "batch", 8], ["batch", "Max(seq, batch)", 8], ["n", "n", 8], ["batch", 5, 8]])
def test_a_false_dim_on_an_inner_value(dims):
    body = "h = Relu(x) y = Neg(h)"
    assert_mismatch(verify(unary(body), declaring(unary(body), "h", dims)), "outputs match", "'h' is declared as")
    wrong = declaring(unary(body.replace("Neg", "Abs")), "h", dims)
    assert_mismatch(verify(unary(body), wrong), "output 'y' differs")


def test_a_false_dim_on_an_output():
    wrong = unary("y = Neg(x)", "float[batch,batch,8]")
    assert_mismatch(verify(unary("y = Neg(x)"), wrong), "'y' is declared as [batch, batch, 8] but is [2, 5, 8]")


def test_a_plain_name_is_held_to_its_formula():
    def named(formula):
        model = unary("y = Concat<axis=1>(x, x)", "float[batch,dim_0,8]")
        model.metadata_props.add(
            key="symdims", value=f'{{"format":1,"assumptions":[],"formulas":{{"dim_0":"{formula}"}}}}'
        )
        return model

    original = unary("y = Concat<axis=1>(x, x)")
    assert verify(original, named("2*seq"))
    assert_mismatch(verify(original, named("seq + 5")), "dim_0")


BRANCHES = """c = Constant<value=bool {0}>() y = If(c) <then_branch = a () => (float[?,?,8] t) { t = Abs(x) },
    else_branch = b () => (float[?,?,8] e) { h = Relu(x) e = Neg(h) }>"""
TURNS = """n = Constant<value=int64 {3}>() y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[?,?,8] v)
    => (bool d, float[?,?,8] w, int64 j) { d = Identity(c) j = Identity(i) h = Relu(x) w = Add(v, h) }>"""


@pytest.mark.parametrize("body", [BRANCHES, TURNS], ids=["If", "Loop"])
def test_dims_inside_subgraphs(body):
    def claiming(dims):
        model = unary(body)
        return declaring(model, "h", dims, graph=model.graph.node[-1].attribute[-1].g)

    assert verify(unary(body), claiming(["batch", "seq", 8]))
    assert_mismatch(verify(unary(body), claiming(["seq", "batch", 8])), "'h' is declared as")


def test_noise_is_measured_inside_nested_subgraphs():
    text = """g (float[batch,seq,64] x) => (float[?,?,?] y) {{ yes = Constant<value=bool {{1}}>() y = If(yes) <
        else_branch = e () => (float[?,?,?] no) {{ no = Neg(x) }},
        then_branch = t () => (float[?,?,?] last) {{ n = Constant<value=int64 {{1}}>() last = Loop(n, "", x) <
            body = b (int64 i, bool c, float[?,?,?] v) => (bool d, float[?,?,?] w) {{ d = Identity(c) {}
                q, scale, zero = DynamicQuantizeLinear(h) w = DequantizeLinear(q, scale, zero) }}> }}> }}"""
    starts = "p = MatMul(counts, a) h = MatMul(p, b)", "p = MatMul(a, b) h = MatMul(counts, p)"
    weights = {"counts": (1, 64, 64), "a": (64, 64), "b": (64, 4096)}
    result = verify(*(parse(text.format(start), **weights) for start in starts))
    assert result and "rounding noise" in said(result)


def test_stale_annotations_of_the_original_are_no_mismatch():
    stale = unary("h = Relu(x) s = Shape(h) y = Expand(one, s)", "float[batch,batch,8]", one=np.float32(1))
    declaring(stale, "h", [1, 7, 8])
    assert verify(stale, symdims.optimize(stale))
    assert verify(stale, stale)


def test_a_rewrite_must_load():
    result = verify(unary("y = Relu(x)"), unary("y = local.Mystery(x)"))
    assert_mismatch(result, "does not load", "Mystery")


def test_a_rewrite_must_run_with_default_options():
    """Only then does ONNX Runtime share buffers by name. The claim is the original's, but there it is true."""
    tail = "c = Concat<axis=1>(x, x) d = Add(c, b) e = Neg(d) y = Abs(e)"
    original = unary(f"a = Concat<axis=1>(x, x) b = ReduceMax(a) {tail}")
    rewritten = unary(f"a = Clip(x) b = ReduceMax(a) {tail}")
    for model in (original, rewritten):
        for name in "ade":
            declaring(model, name, ["batch", "twice", 8])
    assert_mismatch(verify(original, rewritten), "default options")


def test_inputs_and_outputs_must_keep_their_names():
    renamed = parse("g (float[batch,seq,8] x) => (float[?,?,8] z) { z = Relu(x) }")
    result = verify(unary("y = Relu(x)"), renamed)
    assert (result.status, result.message) == ("mismatch", "the rewritten model's outputs are ['z'] instead of ['y']")


def test_both_values_of_a_flag_are_tried():
    head = "g (float[n] x, bool flag) => (float[n] y)"
    right = parse(head + "{ m = Neg(x) y = Where(flag, x, m) }")
    for body in ("{ y = Identity(x) }", "{ y = Neg(x) }"):
        assert_mismatch(verify(right, parse(head + body)))


def test_rounding_steps_of_dynamic_quantization_are_noise():
    tail = "q, scale, zero = DynamicQuantizeLinear(h) y = DequantizeLinear(q, scale, zero)"
    original, rewritten = reordered(tail, "float[?,?,?]")
    result = verify(original, rewritten)
    assert result and result.max_error > 1e-3
    wrong = reordered(tail.replace("y = ", "f = ") + " y = Add(f, f)", "float[?,?,?]")[1]
    assert_mismatch(verify(original, wrong))


def test_a_small_fault_shows_beside_large_steps_of_noise():
    original, _ = reordered("y = Round(h)", "float[?,?,?]")
    _, wrong = reordered("r = Round(h) y = Mul(r, k)", "float[?,?,?]", k=np.float32(1.002))
    assert_mismatch(verify(original, wrong))


def test_a_large_difference_that_noise_nearly_explains():
    def shaken(amount):
        tail = "f = Mul(h, k) s = Sin(f) n = Mul(s, amount) y = Add(n, one)"
        return reordered(tail, width=256, k=np.float32(1e9), amount=np.float32(amount), one=np.float32(1))

    original, rewritten = shaken(0.1)
    assert verify(original, rewritten)
    assert_mismatch(verify(original, shaken(0.25)[1]), "differs is 'n'")


def test_near_ties_of_topk_are_no_mismatch():
    result = verify(*reordered("v, y = TopK(h, k)", "int64[?,?,?]", k=[4096]))
    assert result, result


def test_outputs_without_content_verify_nothing():
    model = unary("a = Abs(x) n = Sub(k, a) y = Sqrt(n)", k=np.float32(-1))
    assert "empty or NaN" in verify(model, model).message


def test_random_ops_are_compared_under_equal_seeds():
    model = unary("a = RandomNormalLike(x) b = RandomNormalLike(x) d = Sub(a, b) y = Add(x, d)")
    result = verify(model, model)
    assert result and "equal seeds" in said(result)
    assert_mismatch(verify(model, unary("a = RandomNormalLike(x) d = Sub(a, a) y = Add(x, d)")))
    renamed = verify(model, unary("p = RandomNormalLike(x) q = RandomNormalLike(x) d = Sub(p, q) y = Add(x, d)"))
    assert renamed.status == "not verified" and "random op RandomNormalLike" in renamed.message


def test_a_custom_op_is_not_verified():
    model = unary("y = local.Mystery(x)")
    result = verify(model, model)
    assert str(result) == "not verified: ONNX Runtime does not have the custom op local:Mystery"
    assert not result and result.sizes == () and result.max_error is None


@pytest.mark.parametrize("comparison", ["Equal", "GreaterOrEqual"])
def test_a_step_is_no_noise_where_the_original_is_exact(comparison):
    """An erosion sums whole numbers. With 1/25 in the weights, the mean of 25 ones is no longer 1."""
    text = (
        f"g (float[b,1,h,w] mask) => (bool[?,?,?,?] y) {{ s = Conv(mask, k) m = Div(s, n) y = {comparison}(m, one) }}"
    )
    ones = np.ones((1, 1, 5, 5), np.float32)
    right = parse(text, k=ones, n=np.float32(25), one=np.float32(1))
    wrong = parse(text, k=ones * np.float32(0.03999999), n=np.float32(1), one=np.float32(1))
    assert_mismatch(verify(right, wrong), "output 'y' differs")


def test_a_kernel_that_the_runtime_lacks_at_the_new_opset_is_no_mismatch():
    text = "g (double[n] x) => (double[n] y) {{ y = {}(x) }}"
    old = parse(text.format("Neg"), 12)
    # ONNX Runtime has no Atanh for doubles, which stands for any kernel that is missing.
    verdict = verify(old, parse(text.format("Atanh"), 13))
    assert str(verdict) == "not verified: the installed ONNX Runtime has no kernel for Atanh at opset 13"
    assert_mismatch(verify(old, parse(text.format("Atanh"), 12)), "does not load")
    assert_mismatch(verify(old, added_by(parse(text.format("Atanh"), 13), y="gelu")), "--skip gelu")
