"""Each fault in the table is real, and no result of ours runs into it."""

import subprocess
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

import symdims
from symdims._ort import guards
from symdims._ort.faults import FAULTS
from symdims.passes import InferShapesPass, OptimizePass
from tests.fusions.support import ops_after_loading
from tests.support import (
    TESTDATA,
    assert_claims_hold,
    assert_same_outputs,
    feed,
    load,
    op_counts,
    parse,
)

VERSION = ".".join(onnxruntime.__version__.split(".")[:2])
WAYS = ["infer", "ort", "cpu", "onnx"]
# What these guard against is no plain difference on the CPU provider.
KEPT_APART = {"skip_norm_before_quantizer", "skip_norm_in_float16"}
SHOWN = [fault for fault in FAULTS if fault.case not in KEPT_APART]
CRASHING = {"cast_of_transposed_batch"}
WRONG_HERE = [fault for fault in SHOWN if VERSION in fault.versions and fault.case not in CRASHING]


def rewritten(model, way):
    return symdims.infer(model) if way == "infer" else symdims.optimize(model, target=way)


def feeds_for(model, **sizes):
    inputs = feed(model, **sizes)
    if VERSION == "1.20" and model.graph.name == "skip_norm_of_other_axes":
        pytest.skip("this LayerNormalization kernel broadcasts no scale")
    return [inputs]


def check(model, way, **sizes):
    """The original is right with default session options, and so must the result be."""
    feeds = feeds_for(model, **sizes)
    assert_same_outputs(model, model, feeds)
    result = rewritten(model, way)
    assert_same_outputs(model, result, feeds)
    assert_claims_hold(result, feeds)
    assert rewritten(result, way) == result
    return result


def test_each_fault_has_a_case():
    stored = {path.stem for path in TESTDATA.glob("optimizer_faults/*.onnxtxt")}
    assert stored == {fault.case for fault in FAULTS}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fault", SHOWN, ids=lambda fault: fault.case)
def test_the_result_is_right_with_default_session_options(fault, way):
    check(load(f"optimizer_faults/{fault.case}"), way, n=3, empty=0)


@pytest.mark.parametrize("fault", WRONG_HERE, ids=lambda fault: fault.case)
def test_without_the_guard_it_is_not(fault, monkeypatch):
    monkeypatch.setattr(guards, "_FAULTS_AT", {})
    model = load(f"optimizer_faults/{fault.case}")
    feeds = feeds_for(model, n=3, empty=0)
    unguarded = symdims.optimize(model, target="onnx")
    assert_same_outputs(model, unguarded, feeds, optimized=False)
    with pytest.raises(Exception, match=r"ONNXRuntimeError|Not equal|not equal|^y|item="):
        assert_same_outputs(model, unguarded, feeds)


@pytest.mark.parametrize("case", sorted(CRASHING))
def test_without_the_guard_the_load_crashes(case, monkeypatch):
    monkeypatch.setattr(guards, "_FAULTS_AT", {})
    unguarded = symdims.optimize(load(f"optimizer_faults/{case}"), target="onnx")
    script = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.stdin.buffer.read())"
    loading = subprocess.run([sys.executable, "-c", script], input=unguarded.SerializeToString(), check=False)
    assert loading.returncode < 0


@pytest.mark.parametrize("case", sorted(KEPT_APART))
def test_no_skip_norm_is_made_at_load(case, tmp_path):
    result = symdims.optimize(load(f"optimizer_faults/{case}"))
    assert not op_counts(result)["Sum"]
    assert not ops_after_loading(result, tmp_path)["SkipLayerNormalization"]


def test_a_second_pass_reports_no_change():
    first = OptimizePass()(ir.from_proto(load("optimizer_faults/transposed_times_vector")))
    assert not OptimizePass()(first.model).modified


def view(result, x, source):
    """`x.view(source.size(0), 2, area)`, as TorchScript writes it."""
    return f"""{result}_shape = Shape({source})  {result}_n = Gather({result}_shape, zero)
        {result}_first = Unsqueeze({result}_n, front)
        {result}_target = Concat<axis=0>({result}_first, two, area)  {result} = Reshape({x}, {result}_target) """


KEPT = "kept = Compress<axis=0>(x, found)  side = Shape<start=2, end=3>(x)  area = Mul(side, side) "
DETECTIONS = {
    "one head": "maps = Sin(kept) " + view("y", "maps", "kept"),
    "behind an Identity": "wave = Sin(kept)  maps = Identity(wave) " + view("y", "maps", "kept"),
    "each head measures the one before": "first = Sin(kept)  second = Cos(first) "
    + view("p", "first", "kept")
    + view("q", "second", "first")
    + "y = Add(p, q)",
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("body", DETECTIONS.values(), ids=DETECTIONS)
def test_zero_detections(body, way):
    text = f"g (float[n,2,h,h] x, bool[n] found) => (float[?,?,?] y) {{ {KEPT} {body} }}"
    model = parse(text, 17, zero=np.int64(0), front=[0], two=[2])
    check(model, way, n=3, h=2, found=[False] * 3)


@pytest.mark.parametrize("way", WAYS)
def test_zero_detections_inside_a_function(way):
    text = f"""g (float[n,2,h,h] x, bool[n] found) => (float[?,?,?] y) {{
        {KEPT}  maps = Sin(kept)  y = local.flatten(maps, kept, area, zero, front, two) }}
        <domain: "local", opset_import: ["": 17]>
        flatten (maps, kept, area, zero, front, two) => (y) {{ {view("y", "maps", "kept")} }}"""
    model = parse(text, 17, zero=np.int64(0), front=[0], two=[2])
    check(model, way, n=3, h=2, found=[False] * 3)


def test_infer_sees_a_pattern_that_ends_inside_a_function():
    text = f"""g (float[n,2,h,h] x, bool[n] found) => (float[?,?,?] y) {{
        {KEPT}  maps = Sin(kept)  {view("y", "maps", "kept").replace("= Reshape", "= local.view")} }}
        <domain: "local", opset_import: ["": 17]>
        view (x, target) => (y) {{ wave = Cos(x)  y = Reshape(wave, target) }}"""
    model = parse(text, 17, zero=np.int64(0), front=[0], two=[2])
    check(model, "infer", n=3, h=2, found=[False] * 3)


SHARED_SOURCES = {
    "an inner value": ("n", "kept = Compress<axis=0>(x, found)  y = local.f(kept)", "t"),
    "an input without a name": ("?", "y = local.f(x)", "t"),
    "both sides inside": ("n", "kept = Compress<axis=0>(x, found)  y = local.f(kept)", "wave"),
}


@pytest.mark.parametrize("batch, nodes, source", SHARED_SOURCES.values(), ids=SHARED_SOURCES)
def test_infer_gives_no_name_that_both_sides_inherit_inside_a_function(batch, nodes, source):
    text = f"""g (float[{batch},2,h,h] x, bool[m] found) => (float[?,?,?] y) {{ {nodes} }}
        <domain: "local", opset_import: ["": 17]>
        f (t) => (y) {{
            zero = Constant<value_int=0>()  front = Constant<value_ints=[0]>()  two = Constant<value_ints=[2]>()
            side = Shape<start=2, end=3>(t)  area = Mul(side, side)  wave = Cos(t)  maps = Sin(wave)
            {view("y", "maps", source)} }}"""
    check(parse(text, 17), "infer", x=np.zeros((0, 2, 2, 2)), found=[])


def test_infer_withholds_nothing_where_the_original_refuses_an_empty_batch():
    assert not InferShapesPass()(ir.from_proto(load("corpus/rf_detr.ts"))).report.withheld


def test_infer_does_not_reveal_that_an_expand_does_nothing():
    """onnx cannot tell that the Slice keeps 3 numbers. With that declared, the runtime would drop the Expand."""
    text = """g (int64[3] x, float[n] other) => (int64[?] y) {
        count = Shape(other)  none = Sub(count, count)  z = Slice(sevens, none, end)
        divisor = Add(x, two)  q = Div(one, divisor)
        shape = Shape(z)  spread = Expand(q, shape)  y = Mul(spread, z) }"""
    check(parse(text, 17, sevens=[7, 7, 7], end=[9], one=np.int64(1), two=np.int64(2)), "infer", n=2)


NORM = """d = Sub(x, mean)  p = Pow(d, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, tiny)  r = Sqrt(e)
    u = Div(d, r)  s = Mul(u, w)  y = Add(s, w)"""


@pytest.mark.parametrize(
    "body",
    [
        f"mean = ReduceMean<axes=[-1]>(x)  {NORM}",
        "p = Pow(x, two)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, tiny)  r = Sqrt(e)  q = Div(one, r)"
        " u = Mul(x, q)  y = Mul(w, u)",
        "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, x)",
        "t = Sin(x)  y = MatMul(t, w)",
        "count = Size(x)  steps = Range(zero, count, four)  flat = Reshape(x, rest)  y = Gather(flat, steps)",
        "q = Div(one, x)  y = Mul(q, w)",
        "r = Relu(x)  p = Pad(r, pads)  y = MaxPool<kernel_shape=[3]>(p)",
    ],
)
def test_what_is_fused_rightly_gets_no_barrier(body):
    floats = {"one": np.float32(1), "two": np.float32(2), "tiny": np.float32(1e-5), "w": (4,)}
    integers = {"zero": np.int64(0), "four": np.int64(4), "rest": [-1], "pads": [0, 0, 1, 0, 0, 1]}
    model = parse(f"g (float[n,4,4] x) => (float y) {{ {body} }}", 13, **floats, **integers)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert not op_counts(check(model, "onnx", n=3))["Concat"]
    assert not InferShapesPass()(ir.from_proto(model)).report.withheld


# The float operators that the web's WebGPU backend or DirectML lacks.
NOT_ON_EVERY_GPU = {"BiasGelu", "Sum", "Max", "Min", "HardSwish", "RMSNormalization", "RotaryEmbedding"}


@pytest.mark.parametrize("name", ["bert.ts", "bert-int8.ts", "llama.ts"])
def test_target_ort_adds_no_operator_that_a_gpu_lacks(name):
    def lacking(model):
        types = {info.name: info.type.tensor_type.elem_type for info in model.graph.value_info}
        nodes = [node for node in model.graph.node if types.get(node.output[0]) != ir.DataType.INT64]
        ops = {node.op_type for node in nodes if not (node.domain and node.op_type == "RotaryEmbedding")}
        return ops & NOT_ON_EVERY_GPU

    model = load(f"corpus/{name}")
    assert lacking(symdims.optimize(model, opset=23)) <= lacking(symdims.infer(model))
