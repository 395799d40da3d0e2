"""Build small models from text, and hold symdims' answers against ONNX Runtime."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from packaging.version import Version

import symdims

TESTDATA = Path(__file__).parent.parent / "testdata"
IS_ONNX_OLD = Version(onnx.__version__) < Version("1.23")
IS_RUNTIME_OLD = Version(ort.__version__) < Version("1.32")


def parse_model(text):
    """An older onnx cannot parse a dim in quotes, such as "past + seq". So a plain name stands in while it parses."""
    formulas = {}

    def stand_in(quoted):
        name = f"quoted_dim_{len(formulas)}"
        formulas[name] = quoted[1]
        return name

    def without_quotes(tensor_type):
        return re.sub(r'"([^"]*)"', stand_in, tensor_type[0])

    if IS_ONNX_OLD:
        text = re.sub(r"\b(float|double|bool|string|u?int)\d*\[[^\]]*\]", without_quotes, text)
    model = onnx.parser.parse_model(text)
    graphs = [model.graph] if formulas else []
    while graphs:
        graph = graphs.pop()
        for info in [*graph.input, *graph.output, *graph.value_info]:
            for dim in info.type.tensor_type.shape.dim:
                if dim.dim_param in formulas:
                    dim.dim_param = formulas[dim.dim_param]
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return model


def parse(text, opset=21, **weights):
    """A model from the text of a graph. Keywords add initializers: arrays, or shapes to fill with random floats."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "local": 1]>'
    model = parse_model(header + text)
    used = [entry for entry in model.opset_import if not entry.domain or f"{entry.domain}." in text]
    kept = [onnx.helper.make_opsetid(entry.domain, entry.version) for entry in used]
    del model.opset_import[:]
    model.opset_import.extend(kept)
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.uniform(-1, 1, value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def load(name):
    """A model of testdata/, such as "corpus/bert.ts" or "cases/skipln_float64"."""
    text = TESTDATA / f"{name}.onnxtxt"
    return parse_model(text.read_text()) if text.exists() else onnx.load(TESTDATA / f"{name}.onnx")


def stored_feeds(name):
    feeds = {}
    with np.load(TESTDATA / f"{name}.npz") as arrays:
        for key in arrays:
            index, input_name = key.split(":", 1)
            feeds.setdefault(index, {})[input_name] = arrays[key]
    return list(feeds.values())


def feed(model, **sizes):
    """Random inputs at these sizes; integers are 0 or 1. A keyword that names an input gives its value instead."""
    rng = np.random.default_rng(1)
    arrays = {}
    for info in model.graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if info.name in sizes:
            arrays[info.name] = np.asarray(sizes[info.name], dtype)
            continue
        shape = [dim if isinstance(dim, int) else evaluate(dim, sizes) for dim in dims_of(info)]
        arrays[info.name] = np.asarray(
            rng.integers(0, 2, shape) if dtype.kind in "iub" else rng.normal(size=shape), dtype
        )
    return arrays


def session(model, optimized=False, without=()):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=set(without)
    )


def _newest_opset():
    """Return the newest opset that both onnx and ONNX Runtime know."""
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        try:
            session(parse("g (float x) => (float y) { y = Neg(x) }", opset))
        except Exception:
            continue
        return opset


NEWEST_OPSET = _newest_opset()


def stripped(model, but=""):
    """A copy that declares shapes on its inputs alone, and in the subgraphs of the operator `but`."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    graphs = [bare.graph]
    while graphs:
        graph = graphs.pop()
        del graph.value_info[:]
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        graphs += [a.g for node in graph.node if node.op_type != but for a in node.attribute if a.HasField("g")]
    return bare


def dims_of(info):
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in info.type.tensor_type.shape.dim]


def shapes(model):
    """The dims that the main graph declares, by value name."""
    return {info.name: dims_of(info) for info in [*model.graph.input, *model.graph.value_info, *model.graph.output]}


def op_counts(model):
    """Of the main graph and its subgraphs."""
    counts, graphs = Counter(), [model.graph]
    while graphs:
        nodes = graphs.pop().node
        counts.update(node.op_type for node in nodes)
        graphs += [a.g for node in nodes for a in node.attribute if a.HasField("g")]
    return counts


def evaluate(formula, sizes):
    """By Python itself, so that symdims' parser is not its own judge. None if `sizes` lacks a name."""
    if formula in sizes:
        return sizes[formula]
    for name in sorted(sizes, key=len, reverse=True):
        formula = re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w.])", f"({sizes[name]})", formula)
    if not re.fullmatch(r"(Min|Max|[-+*/%(), \d])+", formula):
        return None
    return eval(formula, {"Min": min, "Max": max})


def computed_tensors(model, feeds):
    """For each feed, every tensor that the main graph computes in ONNX Runtime."""
    probe = stripped(model, but="Loop")  # without a turn, its outputs get the sizes that its body declares
    outputs = {output.name for output in probe.graph.output}
    used = outputs | {name for node in probe.graph.node for name in node.input}
    names = [n for node in probe.graph.node for i, n in enumerate(node.output) if n and (i == 0 or n in used)]
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
    run = session(probe).run
    return (
        [{n: v for n, v in zip(names, run(names, each)) if isinstance(v, np.ndarray)} for each in feeds]
        if names
        else []
    )


def assert_claims_hold(model, feeds, exact=False):
    """Every dtype and dim that `model` declares is true on `feeds`. With `exact`, all are formulas of input dims."""
    claims = shapes(model)
    dtypes = {info.name: info.type.tensor_type.elem_type for info in [*model.graph.value_info, *model.graph.output]}
    for inputs, tensors in zip(feeds, computed_tensors(model, feeds)):
        sizes = {}
        for name, array in inputs.items():
            sizes |= {dim: n for dim, n in zip(claims[name] or (), np.shape(array)) if isinstance(dim, str)}
        for name, array in tensors.items():
            claim = claims.get(name)
            assert not exact or claim is not None, f"{name} has no shape"
            if dtypes.get(name):
                assert dtypes[name] == onnx.helper.np_dtype_to_tensor_dtype(array.dtype), f"{name} is {array.dtype}"
            if claim is None:
                continue
            failure = f"{name} is said to be {claim}, but is {array.shape} at {sizes}"
            assert len(claim) == array.ndim, failure
            for dim, size in zip(claim, array.shape):
                value = evaluate(dim, sizes) if isinstance(dim, str) else dim
                assert not exact or value is not None, f"{name} is only known as {claim}"
                if value is None and dim is not None:
                    value = sizes[dim] = size
                assert value in (None, size), failure


def check_inference(model, *feeds, exact=True, **options):
    """Infer `model`, check each claim on `feeds` (keywords for `feed`), and return the dims by value name."""
    assert feeds
    inferred = symdims.infer(model, **options)
    assert_claims_hold(inferred, [feed(model, **sizes) for sizes in feeds], exact)
    return shapes(inferred)


def assert_same_outputs(original, rewritten, feeds, tolerance=1e-4, optimized=True):
    """With ONNX Runtime's own optimizations off and, if `optimized`, on."""
    assert feeds
    names = [output.name for output in original.graph.output]
    assert [output.name for output in rewritten.graph.output] == names
    reference = session(stripped(original))
    for candidate in (session(rewritten, level) for level in {False, optimized}):
        for inputs in feeds:
            for name, expected, actual in zip(names, reference.run(names, inputs), candidate.run(names, inputs)):
                if isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
                    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
                    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)
                else:
                    np.testing.assert_equal(actual, expected, err_msg=name)


def check_optimization(model, *feeds, tolerance=1e-4, **options):
    """Optimize `model` and check outputs, claims and idempotence on `feeds` (keywords for `feed`)."""
    result = symdims.optimize(model, **options)
    arrays = [feed(model, **sizes) for sizes in feeds]
    assert_same_outputs(model, result, arrays, tolerance)
    assert_claims_hold(result, arrays)
    options.pop("dims", None)
    assert symdims.optimize(result, **options) == result
    return result
