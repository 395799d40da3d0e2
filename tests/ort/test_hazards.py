"""Where symdims does not ask onnx about a node, onnx has nothing else to say."""

import numpy as np
import onnx_ir as ir
import pytest

from symdims._inference.result import Inference
from symdims._ort.hazards import Hazards, onnx_disagrees
from tests.support import parse

_BOUNDS = [-(2**63), -(2**63) + 1, -(2**31), -9, -2, -1, -1, 0, 1, 3, 9, 2**31 - 1, 2**63 - 1]


def slicing(rng):
    start, end, step = rng.choice(_BOUNDS), rng.choice(_BOUNDS), rng.choice([-2, -1, -1, 1, 2, 3, 2**63 - 1])
    numbers = {"s": [start], "e": [end], "a": [1], "t": [step]}
    return f"float[2,{rng.integers(6)}] x", "Slice(x, s, e, a, t)", {k: np.int64(v) for k, v in numbers.items()}


def resizing(rng):
    x = f"float[1,2,{rng.choice([1, 3, 10, 2**24 + 1])},{rng.integers(1, 30)}] x"
    if rng.random() < 0.3:
        policy = rng.choice(["stretch", "not_larger"])
        sizes = np.int64([1, 2, *rng.integers(1, 20, 2)])
        return x, f'Resize<keep_aspect_ratio_policy="{policy}">(x, , , sizes)', {"sizes": sizes}
    return x, "Resize(x, , scales)", {"scales": np.float32([1, 1, *rng.choice([0.25, 0.5, 0.7, 1, 2, 16], 2)])}


def transposed_convolution(rng):
    stride, dilation, pad = rng.integers(1, 4, 3)
    padding = rng.choice([f"pads=[{pad - 1},0]", 'auto_pad="VALID"', 'auto_pad="SAME_UPPER"'])
    attributes = f"strides=[{stride}], dilations=[{dilation}], output_padding=[{rng.integers(stride)}], {padding}"
    node = f"ConvTranspose<{attributes}>(x, w)"
    return f"float[1,2,{rng.integers(3, 9)}] x", node, {"w": np.ones((2, 3, rng.integers(1, 4)), np.float32)}


@pytest.mark.parametrize("draw", [slicing, resizing, transposed_convolution])
def test_node_is_protected_exactly_where_onnx_disagrees(draw):
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(400):
        x, call, weights = draw(rng)
        inferred = Inference(ir.from_proto(parse(f"g ({x}) => (float y) {{ y = {call} }}", **weights)))
        (node,) = inferred.model.graph
        verdicts.add(disagrees := onnx_disagrees(inferred, node))
        assert (node.outputs[0] in Hazards(inferred).frozen) == disagrees, (x, call, weights)
    assert verdicts == {False, True}
