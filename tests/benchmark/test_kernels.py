"""Kernels and values that take more memory than their tensors, against what ONNX Runtime really takes."""

import json
import os
import sys

import numpy as np
import pytest

from tests.benchmark.measure import share_of_budget
from tests.ops.operator_cases import model_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

BUDGET = 150 * 10**6
VECTOR, IMAGE = "float[n] x", "float[1,4,n,64] x"
ROWS = """s = Shape<end=1>(x)  k = Squeeze(s)
    y = Loop(k, "")<body = b (int64 i, bool c) => (bool d, float[4] o) { d = Identity(c)  o = Gather(x, i) }>"""
GROWING = """y = Loop(k, "", x)<body = b (int64 i, bool c, float[?,256] h) => (bool d, float[?,256] o) { """
GROWING += "d = Identity(c)  o = Concat<axis=0>(h, x) }>"
SVM = 'y = %SVMRegressor<kernel_type="RBF", kernel_params=[1.,0.,3.], n_supports=32, rho=[0.], '
SVM += f"coefficients={[1.0] * 32}, support_vectors={[1.0] * 32}>(x)"
GRU = {"w": (1, 48, 4), "r": (1, 48, 16), "b": (1, 96)}


def scales(*factors):
    return {"s": np.array(factors, np.float32)}


CASES = {
    "a small buffer opens a region": ("float[1,1,n] x", "y = Conv(x, w)", {"w": (64, 1, 3)}),
    "scan outputs": ("float[n,4] x", ROWS, {}),
    "a carried value that grows": ("float[n,256] x", GROWING, {"k": 40}),
    "strings": ("int64[n] x", "m = Mul(x, k)\n y = Cast<to=8>(m)", {"k": 10**18}),
    "NonMaxSuppression": ("float[1,n,4] x, float[1,1,n] s", "y = NonMaxSuppression(x, s, k)", {"k": [1]}),
    "antialias": (IMAGE, 'y = Resize<mode="linear", antialias=1>(x, "", s)', scales(1, 1, 0.25, 4)),
    "GridSample": ("float[1,1,8,8] x, float[1,n,8,2] g", "y = GridSample(x, g)", {}),
    "a wide batch": ("float[1,n,4] x", "y = GRU<hidden_size=16>(x, w, r, b)", GRU),
    "support vectors": ("float[n,1] x", SVM, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_real_peak_is_within_the_budget(name, tmp_path):
    inputs, node, weights = CASES[name]
    share = share_of_budget(model_of(inputs, node, **weights), "n", {}, BUDGET, tmp_path)
    assert 0.4 <= share <= 1  # A size that depends on data gets room that this run does not use.


def test_a_table_in_attributes_is_held_several_times(tmp_path):
    nodes = 'r = Relu(x)\n y = %LabelEncoder<keys_int64s=[0], values_strings=["0"]>(k)'
    model = model_of("float[n] x, int64[1] k", nodes)
    model.graph.output.add(name="r")
    keys, texts = model.graph.node[1].attribute
    keys.ints.extend(range(1, 250_000))
    texts.strings.extend(b"%d" % key for key in keys.ints[1:])
    assert 0.45 <= share_of_budget(model, "n", {}, BUDGET, tmp_path) <= 1


def test_each_thread_holds_the_scores_of_its_trees(tmp_path):
    trees, zeros = [*range(64)], [0] * 64
    lists = dict.fromkeys(("nodeids", "featureids", "truenodeids", "falsenodeids"), zeros)
    lists |= {"treeids": trees, "modes": ["LEAF"] * 64, "values": [0.0] * 64}
    nodes = ", ".join(f"nodes_{name}={json.dumps(items)}" for name, items in lists.items())
    leaves = f"target_treeids={trees}, target_nodeids={zeros}, target_ids={zeros}, target_weights={[1.0] * 64}"
    model = model_of("float[n,2] x", f"y = %TreeEnsembleRegressor<n_targets=2, {nodes}, {leaves}>(x)")
    assert share_of_budget(model, "n", {}, BUDGET, tmp_path, threads=os.cpu_count()) <= 1
