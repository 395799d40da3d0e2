"""Seeded chains of blocks over `[batch, 4, seq]`. Some get one leak from the future or from the total length.

For a longer search: python -m tests.transforms.stream.random_signals FIRST LAST
"""

import itertools
import random
import sys

import numpy as np
import onnx

import symdims
from tests.support import feed, parse
from tests.transforms.stream.support import WAYS, in_pieces, run

END = 2**63 - 1


class Chain:
    """Each block takes the name of a tensor `[batch, 4, length]`, and returns that of another."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.weights = {}

    def model(self, y):
        text = f"g (float[batch,4,seq] x) => (float[?,?,?] y) {{ {' '.join(self.lines)} y = Identity({y}) }}"
        return parse(text, 18, **self.weights)

    def node(self, op, *inputs, **attributes):
        """An input is a name, the shape of a random weight, or a constant."""
        names = []
        for given in inputs:
            if not isinstance(given, str):
                self.weights[f"w{len(self.weights)}"] = np.float32(given) if isinstance(given, float) else given
                given = f"w{len(self.weights) - 1}"
            names.append(given)
        spelled = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in attributes.items())
        result = f"t{len(self.lines)}"
        self.lines.append(f"{result} = {op}{f'<{spelled}>' if spelled else ''}({', '.join(names)})")
        return result

    def pick(self, *choices):
        return self.random.choice(choices)

    def upto(self, most):
        return self.random.randint(0, most)

    # These keep the length.

    def same_conv(self, x):
        size, dilation = 1 + self.upto(3), self.pick(1, 1, 2, 3)
        both = (size - 1) * dilation
        before = self.pick(both, self.upto(both))
        if dilation == 1 and self.pick(True, False, False):
            return self.node("Conv", x, (4, 4, size), auto_pad=self.pick("SAME_UPPER", "SAME_LOWER"))
        y = self.node("Conv", x, (4, 2, size), (4,), group=2, dilations=[dilation], pads=[before, both - before])
        return self.node("Tanh", y)

    def padded_conv(self, x):
        before = self.upto(3)
        x = self.node("Pad", x, [0, 0, before, 0, 0, 3 - before], mode=self.pick("constant", "edge", "reflect"))
        return self.node("Tanh", self.node("Conv", x, (4, 4, 4)))

    def chomp(self, x):
        return self.node("Slice", self.node("Conv", x, (4, 4, 3), pads=[2, 2]), [0], [-2], [2])

    def shift(self, x):
        if self.pick(True, False):
            return self.node("Pad", x, self.pick([0, 0, 1, 0, 0, -1], [0, 0, -1, 0, 0, 1]), self.pick(0.0, 0.5))
        return self.node("Slice", self.node("Concat", self.per_row((1, 4, 2), x), x, axis=2), [0], [-2], [2])

    def recurrence(self, x, **attributes):
        op, gates = self.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        inputs = [self.node("Transpose", x, perm=[2, 0, 1]), (1, 4 * gates, 4), (1, 4 * gates, 4), (1, 8 * gates)]
        if self.pick(True, False):
            inputs += ["", self.node("Transpose", self.per_row((1, 1, 4), x), perm=[1, 0, 2])]
        y = self.node("Squeeze", self.node(op, *inputs, hidden_size=4, **attributes), [1])
        return self.node("Transpose", y, perm=[1, 2, 0])

    def running_sum(self, x, **attributes):
        return self.node("Sin", self.node("CumSum", x, np.int64(-1), exclusive=self.upto(1), **attributes))

    def channel_norm(self, x):
        y = self.node("Transpose", x, perm=[0, 2, 1])
        y = self.node("LayerNormalization", self.node("MatMul", y, (4, 4)), (4,), (4,), epsilon=0.1)
        return self.node("Transpose", y, perm=[0, 2, 1])

    def channel_statistic(self, x):
        return self.node("Sub", x, self.node(self.pick("ReduceMean", "ReduceMax", "ReduceL2"), x, [1]))

    def attention(self, x, diagonal=0, fill=-1e9):
        rows = self.node("Transpose", self.node("Tanh", x), perm=[0, 2, 1])
        scores = self.node("MatMul", self.node("MatMul", rows, (4, 4)), self.node("Tanh", x))
        length = self.node("Shape", x, start=2)
        ones = self.node("Expand", 1.0, self.node("Concat", length, length, axis=0))
        visible = self.node("Cast", self.node("Trilu", ones, np.int64(diagonal), upper=0), to=9)
        masked = self.node("Add", scores, self.node("Where", visible, 0.0, fill))
        return self.node("Transpose", self.node("MatMul", self.node("Softmax", masked), rows), perm=[0, 2, 1])

    def residual(self, x):
        y = x
        for _ in range(1 + self.upto(1)):
            y = self.pick(self.same_conv, self.padded_conv, self.chomp, self.shift, self.recurrence)(y)
        return self.node(self.pick("Add", "Mul"), x, y)

    def per_row(self, shape, x):
        return self.node("Expand", shape, self.node("Concat", self.node("Shape", x, end=1), [1, 1], axis=0))

    def half_length(self, x):
        return self.node("Div", self.node("Shape", x, start=2), [2])

    # These change it.

    def strided_conv(self, x):
        pads = [self.upto(3), self.upto(3)]
        return self.node("Conv", x, (4, 4, 1 + self.upto(3)), pads=pads, strides=[self.pick(1, 2, 3)])

    def transposed_conv(self, x):
        stride = self.pick(1, 2, 3)
        attributes = {"strides": [stride], "dilations": [self.pick(1, 1, 2)], "pads": [self.upto(2), self.upto(2)]}
        weight = (4, 4, 1 + self.upto(4))
        return self.node("ConvTranspose", x, weight, (4,), output_padding=[self.upto(stride - 1)], **attributes)

    def pool(self, x):
        size = 2 + self.upto(2)
        attributes = {
            "kernel_shape": [size],
            "strides": [self.pick(1, 2, 3)],
            "pads": [self.upto(size - 1), self.upto(1)],
        }
        if self.pick(True, False):
            return self.node("MaxPool", x, ceil_mode=self.upto(1), **attributes)
        return self.node("AveragePool", x, **{self.pick("ceil_mode", "count_include_pad"): self.upto(1)}, **attributes)

    def upsample(self, x, coordinates="half_pixel"):
        mode = self.pick("nearest", "linear")
        if coordinates == "half_pixel" and self.pick(True, False):
            coordinates = "asymmetric"
        attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
        if coordinates == "asymmetric":
            attributes["nearest_mode"] = "floor"
        times = self.pick(2, 3)
        if self.pick(True, False):
            return self.node("Resize", x, "", "", self.node("Mul", self.node("Shape", x), [1, 1, times]), **attributes)
        return self.node("Resize", x, "", np.float32([1, 1, times]), **attributes)

    def repeat(self, x):
        twice = self.node("Reshape", self.node("Expand", self.node("Unsqueeze", x, [3]), [1, 1, 1, 2]), [0, 4, -1])
        return self.node("Add", twice, self.node("ConvTranspose", x, (4, 4, 4), strides=[2], pads=[1, 1]))

    def stack(self, x):
        even = self.node("Mul", self.half_length(x), [2])
        pairs = self.node("Reshape", self.node("Slice", x, [0], even, [2]), [0, 4, -1, 2])
        return self.node("ReduceSum", self.node("Mul", pairs, (2,)), [3], keepdims=0)

    def trim(self, x):
        return self.node("Slice", x, [self.upto(2)], [self.pick(END, -1, -3)], [2], [self.pick(1, 1, 2)])

    def pad(self, x):
        return self.node(
            "Pad", x, [0, 0, self.upto(3), 0, 0, self.upto(3)], mode=self.pick("constant", "edge", "reflect")
        )

    def frame(self, x):
        return self.node("Concat", self.per_row((1, 4, 2), x), x, self.per_row((1, 4, 1), x), axis=2)


BLOCKS = [
    *("same_conv", "padded_conv", "chomp", "shift", "recurrence", "running_sum", "channel_norm", "channel_statistic"),
    *("attention", "residual", "residual", "strided_conv", "transposed_conv", "pool", "upsample", "repeat", "stack"),
    *("trim", "pad", "frame"),
]
LEAKS = {
    "mean": lambda chain, x: chain.node("Sub", x, chain.node("ReduceMean", x, [2])),
    "global pool": lambda chain, x: chain.node("Mul", x, chain.node("GlobalAveragePool", x)),
    "instance norm": lambda chain, x: chain.node("InstanceNormalization", x, (4,), (4,)),
    "softmax": lambda chain, x: chain.node("Softmax", x, axis=2),
    "backward recurrence": lambda chain, x: chain.recurrence(x, direction="reverse"),
    "backward sum": lambda chain, x: chain.running_sum(x, reverse=1),
    "flip": lambda chain, x: chain.node("Slice", x, [-1], [-END], [2], [-1]),
    "second half": lambda chain, x: chain.node("Slice", x, chain.half_length(x), [END], [2]),
    "last position": lambda chain, x: chain.node("Add", x, chain.node("Slice", x, [-1], [END], [2])),
    "length": lambda chain, x: chain.node("Div", x, chain.node("Cast", chain.node("Shape", x, start=2), to=1)),
    "twice in a row": lambda chain, x: chain.node("Concat", x, x, axis=2),
    "corners": lambda chain, x: chain.upsample(x, "align_corners"),
    "same with a stride": lambda chain, x: chain.node("Conv", x, (4, 4, 3), strides=[2], auto_pad="SAME_UPPER"),
    "peeking mask": lambda chain, x: chain.attention(x, diagonal=1),
    "weak mask": lambda chain, x: chain.attention(x, fill=-3.0),
}  # fmt: skip


def draw(seed):
    """Return a model and the names of its blocks. Every third seed has a leak."""
    chain = Chain(seed)
    names = [chain.pick(*BLOCKS) for _ in range(chain.random.randint(1, 4))]
    if seed % 3 == 2:
        names.insert(chain.upto(len(names)), chain.pick(*LEAKS))
    x = "x"
    for name in names:
        x = LEAKS[name](chain, x) if name in LEAKS else getattr(chain, name)(x)
    return chain.model(x), names


def judge(model, cases=((4, (9,)), (26, (1, 1, 3, 1, 5))), **options):
    """Return "right" or the reason for a refusal. A wrong result raises. A case is a length and its pieces."""
    try:
        once, step = symdims.stream(model, "seq", **options)
    except symdims.SymdimsError as error:
        return str(error)
    for length, pieces in cases:
        inputs = feed(model, batch=2, seq=length)
        try:
            wanted = run(model, inputs, optimized=False)()["y"]
        except Exception:
            assert length < cases[-1][0], "the original takes none of the inputs"
            continue
        got = np.concatenate([call["y"] for call in in_pieces(model, once, step, inputs, pieces)], 2)
        assert got.shape == wanted.shape, f"{length} in pieces of {pieces}: {got.shape} is not {wanted.shape}"
        np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-3, err_msg=f"{length} in pieces of {pieces}")
    return "right"


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        model, names = draw(seed)
        # A recurrence of the original ends the process if a short input leaves it no position.
        recurs = any(node.op_type in ("LSTM", "GRU", "RNN") for node in model.graph.node)
        may_abort = recurs and {"trim", "stack", "pool"} & set(names)
        lengths = (48, 61) if may_abort else (1, 2, 5, 24, 31)
        try:
            outcome = judge(
                model, list(itertools.product(lengths, WAYS)), target=("ort", "cpu", "onnx", "cpu")[seed % 4]
            )
        except Exception as error:
            outcome = f"WRONG {type(error).__name__} {' '.join(str(error).split())[:300]}"
            onnx.save(model, f"seed_{seed}.onnx")
        print(seed, names, outcome, flush=True)
