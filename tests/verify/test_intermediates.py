"""What the tensors that both models share tell, where the outputs differ or cannot tell."""

import re

import numpy as np
import onnx
import pytest

from symdims import verify
from symdims._cli.command import main
from tests.support import parse
from tests.verify.support import added_by, assert_mismatch, reordered, said, scalars, unary

CHAIN = "a = Relu(x) b = Mul(a, k) c = Tanh(b) d = Add(c, a) y = Neg(d)"


def chain(old="", new="", opset=21, **rules):
    text = f"g (float[batch,seq,8] x) => (float[?,?,8] y) {{ {CHAIN.replace(old, new)} }}"
    return added_by(parse(text, opset, k=np.float32(2)), **rules)


@pytest.mark.parametrize("opset", [9, 21])
def test_a_mismatch_names_the_first_tensor_and_its_rewrite(opset):
    wrong = chain("Tanh", "Sigmoid", opset, b="layer_norm", c="gelu", d="rotary")
    ending = "the first tensor that differs is 'c', made by the rewrite gelu, which --skip gelu avoids"
    assert_mismatch(result := verify(chain(opset=opset), wrong), "output 'y' differs")
    assert result.message.endswith(ending)


def test_every_rewrite_since_the_last_shared_tensor_is_named():
    wrong = chain("c = Tanh(b)", "root = Sqrt(b) c = Tanh(root)", b="layer_norm", root="rotary", c="gelu")
    assert_mismatch(verify(chain(), wrong), "rewrite gelu or rotary, which --skip gelu --skip rotary avoids")


def test_what_no_flag_avoids():
    assert_mismatch(verify(chain(), chain("Tanh", "Sigmoid", c="guard")), "rewrite guard, which cannot be skipped")
    result = verify(chain(), chain("Add(c, a)", "Add(c, b)", c="gelu"))
    assert result.message.endswith("differs is 'd'")


def test_a_node_from_an_earlier_run_is_not_blamed():
    result = verify(chain(d="gelu"), chain("Add(c, a)", "Add(c, b)", d="gelu"))
    assert result.message.endswith("differs is 'd'")


def test_the_skip_that_is_advised_avoids_a_real_fusion(tmp_path, monkeypatch, capsys):
    body = "a = Mul(x, k) e = Erf(a) p = Add(e, one) m = Mul(x, p) g = Mul(m, half) y = Neg(g)"
    onnx.save(unary(body, **scalars(k=0.9, one=1, half=0.5)), source := tmp_path / "model.onnx")
    monkeypatch.setattr("symdims.fusions._activations._ARGUMENTS", {"Erf": {(1, 0): 0.9}})  # Takes this for a Gelu.
    arguments = [str(source), str(tmp_path / "out.onnx")]
    assert main(arguments) == 1
    assert "differs is 'g', made by the rewrite gelu, which --skip gelu avoids" in capsys.readouterr().err
    assert main([*arguments, "--skip", "gelu"]) == 0


def test_a_rewrite_inside_a_branch_is_named():
    text = """c = Constant<value=bool {{1}}>() h = If(c) <then_branch = a () => (float[?,?,8] t) {{ t = {}(x) }},
        else_branch = b () => (float[?,?,8] e) {{ e = Neg(x) }}> y = Neg(h)"""
    wrong = added_by(unary(text.format("Abs")), t="gelu")
    assert_mismatch(verify(unary(text.format("Relu")), wrong), "differs is 'h'", "--skip gelu")


def test_a_node_that_fails_is_traced_to_its_rewrite():
    wrong = added_by(unary("s = Squeeze(x, zero) y = Unsqueeze(s, zero)", zero=[0]), s="attention")
    assert_mismatch(verify(unary("y = Identity(x)"), wrong), "fails", "--skip attention")


def test_a_name_that_found_another_use_is_not_blamed():
    right, wrong = reordered("r = Relu(h) y = Neg(r)")[0], reordered("r = Abs(h) y = Neg(r)")[1]
    assert_mismatch(verify(right, wrong), "differs is 'r'")


PHASE = "g = Mul(h, gain) f = Mul(g, k) s = Sin(f) t = Mul(s, volume) y = Tanh(t)"


def oscillator(gain=1, volume=1):
    return reordered(PHASE, width=64, **scalars(k=1e11, gain=gain, volume=volume))


def test_a_noisy_output_is_judged_on_the_shared_tensors():
    result = verify(oscillator()[0], oscillator()[1])
    assert result and result.max_error > 1
    assert result.message.endswith("from amplified rounding")
    assert "rounding noise, amplified by Sin" in said(result) and "tensors that both models share" in said(result)


@pytest.mark.parametrize(("fault", "tensor"), [({"gain": 1.005}, "g"), ({"volume": 1.005}, "t")])
def test_a_fault_before_or_behind_the_noise(fault, tensor):
    wrong = added_by(oscillator(**fault)[1], **{tensor: "layer_norm"})
    assert_mismatch(
        verify(oscillator()[0], wrong), "outputs cannot tell", f"differs is '{tensor}'", "--skip layer_norm"
    )


def test_noise_that_cannot_be_held_back_is_not_verified():
    result = verify(*reordered("f = Mul(h, k) y = Mod<fmod=1>(f, one)", **scalars(k=1e5, one=1)))
    assert result.status == "not verified" and "rounding alone" in result.message
    assert "noise begins at 'y'" in said(result)


def test_a_fault_behind_an_output_that_is_always_0():
    right, wrong = (unary(f"h = {op}(x) a = Sub(h, k) y = Relu(a)", k=np.float32(100)) for op in ("Tanh", "Erf"))
    assert_mismatch(verify(right, wrong), "outputs cannot tell", "differs is 'h'")


def quantized(kind, gain=1):
    """Three layers, so that a step in the first moves all that follows."""
    if kind == "MatMulNBits":
        layer = "{1} = com.microsoft.MatMulNBits<K=64, N=64, bits=4, block_size=64, accuracy_level=4>({0}, w, scales)"
    else:
        layer = "q{1}, s{1}, z{1} = DynamicQuantizeLinear({0}) d{1} = DequantizeLinear(q{1}, s{1}, z{1}) "
        layer += "{1} = MatMul(d{1}, a)"
    layers = [layer.format(*names) for names in ("ru", "vm", "my")]
    weights = {"w": np.random.default_rng(0).integers(0, 256, (64, 1, 32), np.uint8), "scales": (64,)}
    tail = f"r = Reshape(h, rows) {layers[0]} v = Mul(u, gain) {layers[1]} {layers[2]}"
    return reordered(tail, width=1024, rows=[-1, 16, 64], gain=np.float32(gain), **weights)


@pytest.mark.parametrize("kind", ["DynamicQuantizeLinear", "MatMulNBits"])
def test_quantization_steps_are_stated_with_their_size(kind):
    result = verify(*quantized(kind))
    assert result and result.message.endswith(f"largest error {result.max_error:.2g}, from quantization steps")
    assert f"amplified by {kind}" in said(result)
    assert_mismatch(verify(quantized(kind)[0], quantized(kind, 1.002)[1]), "differs is 'v'")


def test_the_summary_tells_of_quantization_steps(tmp_path, monkeypatch, capsys):
    original, rewritten = quantized("DynamicQuantizeLinear")
    onnx.save(original, source := tmp_path / "model.onnx")
    monkeypatch.setattr("symdims._cli.steps.verify", lambda path, _, *rest, **options: verify(path, rewritten))
    assert main([str(source), str(tmp_path / "out.onnx")]) == 0
    assert re.search(r"verified: .* largest error .* quantization steps", " ".join(capsys.readouterr().out.split()))
