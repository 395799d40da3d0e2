"""Every axis map against ONNX Runtime: some positions of a parallel factor give the same positions of the result."""

import itertools
import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from symdims._inference.result import Inference
from symdims._ops import BROADCASTING, ELEMENTWISE, VARIADIC
from symdims._ops.axis_maps import locate
from symdims._ops.registry import OPERATORS
from tests.ops.operator_cases import model_of
from tests.ops.row_map_cases import row_cases
from tests.support import feed, session, stripped

X = "float[3,4,5] x"
IMAGE = "float[3,4,5,6] x"
QKV = "float[3,4,16] q, float[3,5,16] k, float[3,5,16] v"
HEADS = "float[3,2,4,8] q, float[3,2,5,8] k, float[3,2,5,8] v"
PAST = "float[3,2,6,8] pk, float[3,2,6,8] pv"
TABLES = {"cos": (9, 4), "sin": (9, 4)}
OPERANDS = {"bool": "And Or Xor Not", "uint8": "BitwiseNot BitwiseAnd BitwiseOr BitwiseXor BitShift"}
ATTRIBUTES = {"Cast": "<to=6>", "BitShift": '<direction="LEFT">', "Mod": "<fmod=1>"}
REDUCTIONS = "Sum Prod Max Min L1 L2 LogSum LogSumExp Mean SumSquare"


def case(parallel, inputs, node, opset=21, **weights):
    """`parallel` lists the sizes of the factors that the map must find."""
    model = model_of(
        inputs, node, opset, **{name: np.array(v) if type(v) is list else v for name, v in weights.items()}
    )
    return pytest.param(model, parallel, id=model.graph.node[-1].op_type)


def elementwise(op):
    dtype = next((name for name, ops in OPERANDS.items() if op in ops.split()), "float")
    if op == "Where":
        return case("3 4 5", f"bool[4,1] c, {X}, float[5] b", "y = Where(c, x, b)")
    if op not in (*BROADCASTING, "PRelu"):
        return case("3 4 5", f"{dtype}[3,4,5] x", f"y = {op}{ATTRIBUTES.get(op, '')}(x)", 24 if op == "Swish" else 21)
    third = ", x" * (op in VARIADIC)
    return case("3 4 5", f"{dtype}[3,4,5] x, {dtype}[4,1] b", f"y = {op}{ATTRIBUTES.get(op, '')}(x, b{third})")


CASES = [
    *map(elementwise, (*ELEMENTWISE, "IsNaN", "IsInf", "Identity", "PRelu", "Clip", "Dropout")),
    case("3 4 5", f"{X}, double[7] b", "y = CastLike(x, b)"),
    *(case("3 4 5", X, f"y = @{op}(x)") for op in ("Gelu", "QuickGelu", "FastGelu")),
    *(case("3 4 5", f"{X}, float[5] b", f"y = @{op}(x, b)") for op in ("BiasGelu", "FastGelu")),
    case("60", X, "y = Reshape(x, t)", t=[6, 2, 5]),
    case("60", X, "y = Flatten<axis=2>(x)"),
    case("60", X, "y = Unsqueeze(x, t)", t=[1]),
    case("15", "float[3,1,5] x", "y = Squeeze(x, t)", t=[1]),
    case("3 4 5", X, "y = Transpose<perm=[1,2,0]>(x)"),
    case("2 3 4 5", "float[3,1,5] x", "y = Expand(x, t)", t=[2, 1, 4, 1]),
    case("2 3 4 5 6", X, "y = Tile(x, t)", t=[2, 1, 6]),
    case("3 5", f"{X}, float[3,2,5] b", "y = Concat<axis=1>(x, b)"),
    case("3", "float[3,8,2,2] x", "y = DepthToSpace<blocksize=2>(x)"),
    case("3", "float[3,8,2,2] x", "y = SpaceToDepth<blocksize=2>(x)"),
    case("2 3 4 6", f"{X}, float[2,1,5,6] b", "y = MatMul(x, b)"),
    case("3 4", f"{X}, float[5] b", "y = MatMul(x, b)"),
    case("3 5", f"{X}, float[4] b", "y = MatMul(b, x)"),
    case("3 5", "float[4,3] a, float[5,4] b, float[5] c", "y = Gemm<transA=1, transB=1>(a, b, c)"),
    case("3 5", "float[3,4] a, float[4,5] b, float[3,1] c", "y = Gemm(a, b, c)"),
    case("2 3 4", f"{X}, float[3,2,5] b", 'y = Einsum<equation="...ik,...jk->...ji">(x, b)'),
    *(case("3 5", X, f"y = {op}<axis=1>(x)") for op in ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")),
    case("3", X, "y = Softmax<axis=1>(x)", 12),
    case("3 4", f"{X}, float[5] w", "y, m, d = LayerNormalization(x, w, w)"),
    case("3", f"{X}, float[4,5] w", "y = RMSNormalization<axis=1>(x, w)", 23),
    case("3 4", f"{X}, float[5] w", "y = SimplifiedLayerNormalization(x, w)"),
    case("3 4", f"{X}, float[4,5] s, float[5] w", "y = @SkipLayerNormalization(x, s, w, w, w)"),
    case("3 4", f"{X}, float[3,4,5] s, float[5] w", "y = @SkipSimplifiedLayerNormalization(x, s, w)"),
    case("3 4 5", f"{X}, float[4] w, float[4] v", "y = BatchNormalization<epsilon=9.0>(x, w, w, w, v)"),
    case("3 4", f"{X}, float[4] w", "y = InstanceNormalization(x, w, w)"),
    case("3", f"{X}, float[4] w", "y = GroupNormalization<num_groups=2>(x, w, w)"),
    case("3", IMAGE, "y = LRN<size=3>(x)"),
    *(case("3 5", X, f"y = Reduce{op}(x, t)", t=[1]) for op in REDUCTIONS.split()),
    case("4 5", X, "y = ReduceMean<axes=[0], keepdims=0>(x)", 17),
    *(case("3 5", X, f"y = {op}<axis=1>(x)") for op in ("ArgMax", "ArgMin")),
    case("3 5", X, "y = CumSum(x, t)", t=np.array(1)),
    case("3 5", X, "y = Slice(x, s, e, a)", s=[1], e=[3], a=[1]),
    case("4 5", X, "y = Slice<starts=[1], ends=[3]>(x)", 9),
    case("3 5", X, "y, z = Split<axis=1>(x, t)", t=[1, 3]),
    case("3 5", X, 'y = Pad<mode="reflect">(x, t)', t=[0, 1, 0, 0, 2, 0]),
    case("3 4", X, 'y = Pad(x, t, "", a)', t=[1, 2], a=[-1]),
    case("4 5", X, "y = Pad<pads=[1,0,0,0,0,0]>(x)", 10),
    case("2 3 5 6", f"{X}, int64[2,6] i", "y = Gather<axis=1>(x, i)"),
    case("3 5 6", f"{X}, int64[3,6,5] i", "y = GatherElements<axis=1>(x, i)"),
    case("5 6", f"{X}, int64[2,6,5] i", "y = GatherElements<axis=1>(x, i)"),
    case("3 5 6", f"{X}, int64[3,6,1] i", "y = GatherND<batch_dims=1>(x, i)"),
    case("5", f"{X}, int64[1,2] i, float[1,5] u", "y = ScatterND(x, i, u)"),
    case("3 5", f"{X}, int64[3,1,5] i, float[3,1,5] u", "y = ScatterElements<axis=1>(x, i, u)"),
    case("3", X, "y = Trilu(x)"),
    case("3 5", X, "y, i = TopK<axis=1>(x, k)", k=[2]),
    case("2 3", f"{IMAGE}, float[2,4,2,2] w, float[2] b", "y = Conv(x, w, b)"),
    case("3", f"{IMAGE}, float[6,2,2,2] w", "y = Conv<group=2>(x, w)"),
    case("3", f"{IMAGE}, float[4,2,2,2] w", "y = ConvTranspose(x, w)"),
    *(case("3 4", IMAGE, f"y = {op}Pool<kernel_shape=[2,2]>(x)") for op in ("Average", "Lp", "Max")),
    *(case("3 4", IMAGE, f"y = Global{op}Pool(x)") for op in ("Average", "Lp", "Max")),
    case("3 4", IMAGE, 'y = Resize<mode="linear">(x, "", s)', s=np.array([1, 1, 2, 1.5], np.float32)),
    case("3 4 6", IMAGE, 'y = Resize(x, "", "", s)', s=[3, 4, 7, 6]),
    case("2 3 4 7", f"{IMAGE}, float[3,7,2,2] g", "y = GridSample(x, g)"),
    *(
        case("4", f"{X}, float[1,4,2] h", f'y, z = {op}<hidden_size=2>(x, w, r, "", "", h)', w=(1, n, 5), r=(1, n, 2))
        for op, n in (("RNN", 2), ("GRU", 6), ("LSTM", 8))
    ),
    case("3 4 5", f"{X}, float[4] s", "y = QuantizeLinear(x, s)"),
    case("3 4 5", "uint8[3,4,5] x, float s", "y = DequantizeLinear(x, s)"),
    case("3 4 6", "uint8[3,4,5] x, uint8[5,6] w, uint8 a, uint8[6] b", "y = MatMulInteger(x, w, a, b)"),
    case("3 4", "float[3,4,16] x, uint8[2,1,8] w", "y = @MatMulNBits<K=16,N=2,bits=4,block_size=16>(x, w, s)", s=(2,)),
    case("3 4", f"{HEADS}, float[4,5] m", "y = Attention(q, k, v, m)", 23),
    case("3", HEADS, "y = Attention<is_causal=1>(q, k, v)", 23),
    case("3 4", f"{QKV}, {PAST}", 'y, a, b = Attention<q_num_heads=2,kv_num_heads=2>(q, k, v, "", pk, pv)', 23),
    case("3 4", f"{QKV}, float[3,2,4,5] m", 'y = @MultiHeadAttention<num_heads=2>(q, k, v, "", "", m)'),
    case("3 4", f"{QKV}, int32[3,5] m", 'y = @MultiHeadAttention<num_heads=2>(q, k, v, "", m)'),
    case("3 4", f"{QKV}, {PAST}", 'y, a, b = @MultiHeadAttention<num_heads=2>(q, k, v, "", "", "", pk, pv)'),
    case("3", "float[3,4,16] q", "y = @MultiHeadAttention<num_heads=2, unidirectional=1>(q, q, q)"),
    case("2 3 4", "float[3,2,4,8] x, int64[3,4] p", "y = RotaryEmbedding(x, cos, sin, p)", 23, **TABLES),
    case("3 4", "float[3,4,16] x, float[3,4,4] c", "y = RotaryEmbedding<num_heads=2>(x, c, c)", 23),
    case("3 4", "float[3,2,4,8] x, int64[3,4] p", "y = @RotaryEmbedding(x, p, cos, sin)", **TABLES),
    case("3", "float[3,4,16] x, int64[1] p", "y = @RotaryEmbedding(x, p, cos, sin)", **TABLES),
]
LINEAR = 'q_num_heads=2, kv_num_heads=2, update_rule="gated_delta"'
STATES = "float[3,4,16] q, float[3,2,8,8] past, float[3,4,2] decay, float[3,4,2] beta"
NGRAMS = 'mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0, ngram_counts=[0], ngram_indexes=[0,1]'
WORDS = np.array([["a", "b", "ab"], ["ba", "a", ""]], object)
BOXES = np.array([[0, 0, 0, 3, 3], [2, 1, 1, 4, 4]], np.float32)
OFFSETS = "float[3,8,4,5] offset, float[3,4,4,5] mask"
CASES += [
    case("3", "float[3,8,4] x", "y = Col2Im<strides=[2,2]>(x, image, block)", image=[4, 4], block=[2, 2]),
    case("3", f"{IMAGE}, {OFFSETS}", "y = DeformConv(x, w, offset, b, mask)", 22, w=(3, 4, 2, 2), b=(3,)),
    case("3", "float[3,2,3] theta", "y = AffineGrid(theta, size)", size=[3, 7, 4, 5]),
    case("2 4", IMAGE, "y = RoiAlign<output_height=2>(x, boxes, at)", boxes=BOXES[:, 1:], at=[2, 0]),
    case("2 4", IMAGE, "y = MaxRoiPool<pooled_shape=[2,2]>(x, boxes)", boxes=BOXES),
    case("3 5", X, "y = CenterCropPad<axes=[1]>(x, t)", t=[2]),
    case("3 5", X, "y = Compress<axis=1>(x, flags)", flags=[True, False, True]),
    case("3 5", X, "y = CumProd(x, t)", 26, t=np.array(1)),
    case("3 4 5", X, "y = BitCast<to=6>(x)", 26),
    case("3 4", "float[3,4,2,2] x", "y = Det(x)"),
    case("3 4", "float[3,4,8,1] x", "y = DFT<onesided=1>(x)"),
    case("3 5", "float[3,4,5,2] x", "y = DFT(x)", 17),
    case("4", IMAGE, "y = MeanVarianceNormalization(x)"),
    case("3 4", IMAGE, "y = MeanVarianceNormalization<axes=[2,3]>(x)"),
    case("3 5", f"{X}, int64[3,1,5] i, float[3,1,5] u", "y = Scatter<axis=1>(x, i, u)", 10),
    case("3", f"{X}, float[3,1,5] u", "y = TensorScatter(x, u, at)", 24, at=[2, 0, 3]),
    *(
        case("3", f"{X}, int64[3,5] t", f'y = {op}Loss<reduction="none">(x, t, w)', w=(4,))
        for op in ("NegativeLogLikelihood", "SoftmaxCrossEntropy")
    ),
    case("3", "int64[3,6] x", f"y = TfIdfVectorizer<{NGRAMS}, pool_int64s=[0,1]>(x)"),
    case("2 3", "", 'y = RegexFullMatch<pattern="a.*">(words)', words=WORDS),
    case("2 3", "", "y = StringConcat(words, ends)", words=WORDS, ends=WORDS[0]),
    case("3", f"{X}, float[3,4,2] past", 'y, state = CausalConvWithState(x, w, "", past)', 27, w=(4, 1, 3)),
    case("3", STATES, f"y, state = LinearAttention<{LINEAR}>(q, q, q, past, decay, beta)", 27),
]
CASES += row_cases(case)


class Node:
    """The model's one node, with an array for each input and its results from ONNX Runtime."""

    def __init__(self, model):
        self.model, (self.proto,) = model, model.graph.node
        arrays = feed(model) | {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
        self.arrays = [arrays.get(name) for name in self.proto.input]
        self.results = self.run(self.arrays)
        known = Inference(ir.from_proto(model))
        self.axes = known.axis_map(known.model.graph[0])

    def run(self, arrays, attributes=()):
        model = stripped(self.model)
        graph, (node,) = model.graph, model.graph.node
        del graph.input[:], graph.initializer[:], node.input[:]
        for index, array in enumerate(arrays):
            node.input.append("" if array is None else f"in{index}")
            if array is not None:
                graph.initializer.append(onnx.numpy_helper.from_array(array, f"in{index}"))
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(onnx.helper.make_attribute(*pair) for pair in dict(attributes).items())])
        return session(model).run(None, {})


def taken(array, factor, picks):
    if factor is None:
        return array
    axis, outer, inner = locate(array.shape, factor)
    part = array.reshape(-1, factor.size, factor.stride)[:, picks]
    return part.reshape(*array.shape[:axis], outer * len(picks) * inner, *array.shape[axis + 1 :])


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert a.shape == b.shape
        if a.dtype == object:
            np.testing.assert_array_equal(a, b)
        else:
            np.testing.assert_allclose(a.astype(float), b.astype(float), 1e-4, 1e-5)


@pytest.mark.parametrize(("model", "parallel"), CASES)
def test_some_positions_of_a_parallel_factor_give_the_same_positions(model, parallel):
    node = Node(model)
    axes, slot, shape = node.axes, node.axes.outputs[0], node.results[0].shape
    factors = [factor for factor in slot.values() if factor.size != 1]
    assert " ".join(map(str, sorted(factor.size for factor in factors))) == parallel
    if axes.spec.moves and factors[0].size == math.prod(shape):  # of a reshape, whose every part is parallel
        factors = [factors[0]._replace(size=5, stride=1), factors[0]._replace(size=3, stride=factors[0].size // 3)]
    for factor, picks in itertools.product(factors, ([1], [1, 0], [0, 1, 1, 0, 1, 0, 0])):
        followed = axes.follow(slot, factor)
        arrays = [taken(array, part, picks) for array, part in zip(node.arrays, followed.inputs)]
        expected = [taken(array, part, picks) for array, part in zip(node.results, followed.outputs)]
        if (target := axes.spec.target) is not None:
            dims = np.array(expected[0].shape)
            arrays[target] = dims // arrays[0].shape if node.proto.op_type == "Tile" else dims
            if node.proto.op_type == "AffineGrid":
                arrays[target] = np.array([dims[0], 1, *dims[1:-1]])
        assert_close(node.run(arrays), expected)


@pytest.mark.parametrize(("model", "parallel"), CASES)
def test_a_node_that_ignores_the_order_of_its_axes_does_so(model, parallel):
    node = Node(model)
    renumber, rank = node.axes.spec.renumber, max(np.ndim(array) for array in node.arrays)
    assert renumber or node.proto.op_type not in (*ELEMENTWISE, "Concat", "Split", "Slice", "Pad", "ReduceMean")
    for perm in ([1, 0, *range(2, rank)], [*range(1, rank), 0]) if renumber else ():
        if (changes := renumber(np.argsort(perm).tolist(), rank)) is None:
            continue
        arrays = [*node.arrays, *[None] * 4]
        for index, term in enumerate(node.axes.spec.inputs):
            if term:
                arrays[index] = arrays[index].reshape(*[1] * (rank - arrays[index].ndim), *arrays[index].shape)
                arrays[index] = arrays[index].transpose(perm)
        for index in filter(lambda place: isinstance(place, int), changes):
            arrays[index] = np.array(changes[index], np.int64 if arrays[index] is None else arrays[index].dtype)
        count = max(index for index, array in enumerate(arrays) if array is not None) + 1
        actual = node.run(arrays[:count], {name: value for name, value in changes.items() if isinstance(name, str)})
        if node.results[0].ndim == rank:
            assert_close(actual, [result.transpose(perm) for result in node.results])


def test_every_map_has_a_case():
    assert {(each.values[0].graph.node[0].domain, each.id) for each in CASES} == {
        key for key, record in OPERATORS.items() if record.axis_map
    }


def test_an_axis_that_may_be_broadcast_is_mixed():
    known = Inference(ir.from_proto(model_of("float[a,b] x, float[a,c] z", "y = Add(x, z)")))
    assert [str(factor.size) for factor in known.axis_map(known.model.graph[0]).outputs[0].values()] == ["a"]
