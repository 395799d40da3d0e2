"""Attention blocks in ONNX text, of which a test replaces the parts that it is about."""

import numpy as np
import onnx
import onnx_ir as ir

from symdims.passes import FusePass
from tests.support import assert_claims_hold, assert_same_outputs, check_optimization, feed, op_counts, parse

LOWEST = float(np.finfo(np.float32).min)
SIZES = [{"b": 2, "s": 3, "t": 5}, {"b": 1, "s": 1, "t": 1}, {"b": 3, "s": 4, "t": 2}]
EMPTY = [{"b": 0, "s": 3, "t": 2}, {"b": 2, "s": 0, "t": 2}, {"b": 2, "s": 3, "t": 0}]

PARTS = {
    "inputs": "float[b,s,8] q, float[b,t,8] k, float[b,t,8] v",
    "outputs": "float[?,?,?] y",
    "before": "",
    "query": "q4 = Reshape(q, heads) qh = Transpose<perm=[0,2,1,3]>(q4)",
    "key": "k4 = Reshape(k, heads) kt = Transpose<perm=[0,2,3,1]>(k4)",
    "value": "v4 = Reshape(v, heads) vh = Transpose<perm=[0,2,1,3]>(v4)",
    "product": "dots = MatMul(qh, kt)",
    "scores": "scores = Mul(dots, half)",
    "softmax": "p = Softmax<axis=-1>(scores)",
    "mix": "mixed = MatMul(p, vh)",
    "merge": "back = Transpose<perm=[0,2,1,3]>(mixed) y = Reshape(back, merged)",
}
GUARD = "raw = Softmax<axis=-1>(scores) bad = IsNaN(raw) p = Where(bad, zero, raw)"
CONSTANTS = {"heads": [0, 0, 2, 4], "merged": [0, 0, 8], "half": 0.5, "zero": 0.0, "lowest": LOWEST, "ninf": -np.inf}


def block(opset=21, also="", dtype="float", **changes):
    """Keywords replace PARTS or add constants; `also` adds inputs. `dtype` replaces every float."""
    parts = {name: changes.pop(name, text) for name, text in PARTS.items()}
    inputs, outputs = ", ".join(filter(None, [parts.pop("inputs"), also])), parts.pop("outputs")
    text = f"g ({inputs}) => ({outputs}) {{ {' '.join(parts.values())} }}".replace("float[", f"{dtype}[")
    real = {"float": np.float32, "float16": np.float16, "double": np.float64}[dtype]
    constants = {name: x for name, x in (CONSTANTS | changes).items() if f"{name})" in text or f"{name}," in text}
    return parse(text, opset, **{name: real(x) if type(x) is float else x for name, x in constants.items()})


def masked(how, mask="float[b,1,s,t] m", **changes):
    """`how` makes `scores` of `x`, the scaled product."""
    return block(also=mask, scores=f"x = Mul(dots, half) {how}", **changes)


def cached(kv_heads=2, group=3, repeat="Expand", **changes):
    """A decoder's block: `kv_heads` are cached, and repeated for the query's heads."""
    heads = kv_heads * group

    def cache(x):
        return f"""
            {x}4 = Reshape({x}, few) {x}n = Transpose<perm=[0,2,1,3]>({x}4) all_{x} = Concat<axis=2>(past_{x}, {x}n)
            {x}5 = Unsqueeze(all_{x}, two) {x}e = {repeat}({x}5, copies) {x}h = Reshape({x}e, many)"""

    past = f"float[b,{kv_heads},p,4]"
    defaults = {
        "inputs": f"float[b,s,{heads * 4}] q, float[b,s,{kv_heads * 4}] k, float[b,s,{kv_heads * 4}] v, "
        f"{past} past_k, {past} past_v",
        "outputs": "float[?,?,?] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v",
        "key": cache("k") + " kt = Transpose<perm=[0,1,3,2]>(kh)",
        "value": cache("v"),
        "heads": [0, 0, heads, 4],
        "merged": [0, 0, heads * 4],
        "few": [0, 0, kv_heads, 4],
        "many": [0, heads, -1, 4],
        "two": [2],
        "copies": [1, 1, group, 1, 1],
    }
    return block(**defaults | changes)


def fused(model, sizes=SIZES, tolerance=1e-4, **options):
    """The operators left by `optimize`. The block must also fuse, to the same outputs, without simplification."""
    alone = ir.from_proto(onnx.ModelProto.FromString(model.SerializeToString()))
    FusePass(**options)(alone)
    alone = ir.to_proto(alone)
    feeds = [feed(model, **each) for each in sizes]
    assert_same_outputs(model, alone, feeds, tolerance)
    assert_claims_hold(alone, feeds)
    counts = op_counts(check_optimization(model, *sizes, tolerance=tolerance, **options))
    for each in (counts, op_counts(alone)):
        assert each["Softmax"] == 0
        assert each["Attention"] + each["MultiHeadAttention"] == 1
    return counts
