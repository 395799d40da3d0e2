"""Axis maps."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from symdims._algebra.expr import Dim, product
from symdims._inference.axes import Regrouped, Terms, along, apart_from, axis_map, equation, in_any_order
from symdims._inference.ops.contrib import MICROSOFT
from symdims._inference.ops.elementwise import ELEMENTWISE, is_inactive
from symdims._inference.ops.layout import RESHAPES, constant_axes, permutation
from symdims._inference.ops.reductions import _COMBINE, _OTHERS
from symdims._inference.ops.slicing import cuts
from symdims._inference.rules import Op
from symdims._inference.tensor import INTEGER_RANGES, DataType, Tensor

# --- elementwise


@axis_map(*ELEMENTWISE, "IsNaN", "IsInf", "Identity", "PRelu")
def elementwise_axes(op: Op, y: Tensor, *inputs: Tensor) -> Terms:
    checks = op.type in ("Div", "Mod") and y.dtype in INTEGER_RANGES
    moves = op.type in ("Identity", "Cast") and y.dtype is inputs[0].dtype
    return Terms(["..."] * len(inputs), ["..."], moves=moves, checks=checks, renumber=in_any_order)


@axis_map("Clip", "CastLike", "Dropout")
def first_operand_axes(op: Op, y: Tensor, *inputs: Tensor) -> Terms | None:
    is_random = op.type == "Dropout" and not is_inactive(op, *inputs)
    return None if is_random else equation("...->...", renumber=in_any_order)


# --- activations


@axis_map("Gelu", "QuickGelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def activation_axes(op: Op, y: Tensor, x: Tensor, bias: Tensor | None) -> Terms:
    return equation("...->...", renumber=in_any_order) if bias is None else equation("...c,c->...c")


# --- layout


@axis_map(*RESHAPES)
def reshape_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    """One factor spans all, so that each of its parts is parallel."""
    flat = Regrouped([product(y.dims)], "n")
    return Terms([flat], [flat], target=1 if op.type == "Reshape" else None, moves=True)


@axis_map("Transpose")
def transpose_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return Terms([range(x.rank)], [permutation(op, x)], moves=True)


@axis_map("Expand")
def expand_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return equation("...->...", target=1, moves=True)


@axis_map("Tile")
def tile_axes(op: Op, y: Tensor, x: Tensor, repeats: Tensor) -> Terms | None:
    if repeats.symbolic_ints is None:
        return None
    labels = [label for axis in range(x.rank) for label in (axis, axis - x.rank)]
    dims = [dim for pair in zip(repeats.symbolic_ints, x.dims) for dim in pair]
    return Terms(["..."], [Regrouped(dims, labels)], target=1, moves=True)


@axis_map("Concat")
def concat_axes(op: Op, y: Tensor, *parts: Tensor) -> Terms:
    return along(op, op.axis(y, 1), *parts)


@axis_map("DepthToSpace", "SpaceToDepth")
def block_axes(op: Op, y: Tensor) -> Terms:
    return equation("b*->b*")


# --- linear


def product_terms(y: Tensor, a: Tensor, b: Tensor, text: str = "{},{}") -> Terms:
    """Of a MatMul, whose operands stand in `text` among the node's others."""
    rows, columns = "m" * (a.rank > 1), "n" * (b.rank > 1)
    operands = text.format(f"...{rows}k", f"...k{columns}")
    return equation(f"{operands}->...{rows}{columns}", macs=y.size * a.dims[-1])


@axis_map("MatMul")
def matmul_axes(op: Op, y: Tensor, a: Tensor, b: Tensor) -> Terms:
    return product_terms(y, a, b)


@axis_map("Gemm")
def gemm_axes(op: Op, y: Tensor, a: Tensor, b: Tensor) -> Terms | None:
    left, right = "km" if op.attr("transA") else "mk", "nk" if op.attr("transB") else "kn"
    return equation(f"{left},{right},mn->mn", macs=y.size * b.dims[right.index("k")]) if a.rank == 2 else None


# --- einsum


@axis_map("Einsum")
def einsum_axes(op: Op, y: Tensor, *inputs: Tensor) -> Terms | None:
    text = op.attr("equation").replace(" ", "")
    if "->" not in text or len(inputs) > 2:
        return None
    terms = equation(text)
    labels = [str(term).replace("...", "") for term in terms.inputs]
    if any(len(set(each)) < len(each) for each in labels) or ("..." in text and "..." not in str(terms.outputs[0])):
        return None
    sizes = {k: d for t, x in zip(terms.inputs, inputs) for k, (d, *_) in _lettered(str(t), x) if d != 1}
    depth = product(size for label, size in sizes.items() if label not in str(terms.outputs[0]))
    return terms._replace(macs=y.size * depth if len(inputs) == 2 else 0)


def _lettered(term: str, x: Tensor) -> list[tuple[str, tuple[Dim, ...]]]:
    from symdims._inference.ops.einsum import _by_label

    return [pair for pair in _by_label(term, x) if pair[0] != "."]


# --- normalization


@axis_map("Softmax", "LogSoftmax", "Hardmax")
def softmax_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    if op.version >= 13:
        return along(op, op.axis(x, -1), x)
    labels = apart_from(range(op.axis(x, 1), x.rank), x.rank)
    return Terms([labels], [labels])


@axis_map("LpNormalization")
def lp_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return along(op, op.axis(x, -1), x)


@axis_map("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    labels = apart_from(range(op.axis(x, -1), x.rank), x.rank)
    return Terms([labels] * 3, [labels])


@axis_map("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization_axes(op: Op, y: Tensor) -> Terms:
    return equation("..._,..._->..._")


@axis_map("BatchNormalization")
def batch_normalization_axes(op: Op, y: Tensor, x: Tensor) -> Terms | None:
    return equation("bc...,c,c,c,c->bc...") if op.output_count == 1 and x.rank > 1 else None


@axis_map("InstanceNormalization")
def instance_normalization_axes(op: Op, y: Tensor) -> Terms:
    return equation("bc*,c,c->bc*")


@axis_map("GroupNormalization", "LRN")
def per_image_axes(op: Op, y: Tensor) -> Terms:
    return equation("b*->b*")


# --- reductions


@axis_map(*_COMBINE, *_OTHERS, "ArgMax", "ArgMin")
def reduce_axes(op: Op, y: Tensor, x: Tensor, axes_input: Tensor | None) -> Terms | None:
    is_single = op.type in ("ArgMax", "ArgMin")
    if not (given := [op.attr("axis", 0)] if is_single else constant_axes(op, x, axes_input)):
        return None
    axes = op.axes(given, x)
    labels = apart_from(axes, x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any]:
        moved = [to[axis] for axis in axes]
        return {"axis": moved[0]} if is_single else {"axes" if axes_input is None else 1: moved}

    kept = labels if op.attr("keepdims", 1) else [label for label in labels if label is not None]
    return Terms(["..." if op.type in ("ReduceSum", "ReduceMean") else labels], [kept], renumber=renumber)


@axis_map("CumSum")
def cumulative_axes(op: Op, y: Tensor, x: Tensor, axis: Tensor) -> Terms | None:
    if not axis.ints:
        return None
    (mixed,) = op.axes(axis.ints, x)
    labels = apart_from([mixed], x.rank)
    return Terms([labels], [labels], renumber=lambda to, _: {1: to[mixed]})


# --- slicing


@axis_map("Slice")
def slice_axes(op: Op, y: Tensor, x: Tensor, *bounds: Tensor | None) -> Terms | None:
    if (made := cuts(op, x, *bounds)) is None:
        return None
    labels = apart_from([cut.axis for cut in made], x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        is_int64 = all(bound is None or bound.dtype is DataType.INT64 for bound in bounds)
        return {3 if bounds else "axes": [to[cut.axis] for cut in made]} if is_int64 else None

    return Terms([labels], [labels], renumber=renumber)


@axis_map("Split")
def split_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return along(op, op.axis(x), x)


@axis_map("Pad")
def pad_axes(op: Op, y: Tensor, x: Tensor, pads: Tensor | None, _: Tensor | None, axes: Tensor | None) -> Terms | None:
    amounts = op.attr("pads") if pads is None else pads.symbolic_ints
    if amounts is None or (axes is not None and axes.ints is None):
        return None
    padded = range(x.rank) if axes is None else op.axes(axes.ints or (), x)
    widths = {axis: pair for axis, *pair in zip(padded, amounts, amounts[len(padded) :]) if pair != [0, 0]}
    labels = apart_from(widths, x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        if axes is not None:
            return {3: [to[axis] for axis in padded]}
        moved = {to[axis]: pair for axis, pair in widths.items()}
        listed = [moved.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank)]
        return {"pads": listed} if pads is None else {1: listed} if pads.ints else None

    return Terms([labels], [labels], renumber=renumber)


# --- gathering


@axis_map("Gather")
def gather_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Terms:
    axis, own = op.axis(data), list(range(indices.rank))
    labels = apart_from([axis], data.rank)
    return Terms([labels, own], [[*labels[:axis], *own, *labels[axis + 1 :]]], checks=True)


@axis_map("GatherElements")
def gather_elements_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Terms:
    axis = op.axis(data)
    return Terms(
        [apart_from([axis], data.rank), "..."], ["..."], checks=True, renumber=lambda to, _: {"axis": to[axis]}
    )


@axis_map("GatherND")
def gather_nd_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor) -> Terms | None:
    batch, depth = op.attr("batch_dims", 0), indices.dims[-1]
    if not isinstance(depth, int):
        return None
    own: list[Hashable] = list(range(indices.rank - 1))
    rest = apart_from((), data.rank)[batch + depth :]
    return Terms([[*own[:batch], *[None] * depth, *rest], [*own, None]], [[*own, *rest]], checks=True)


@axis_map("ScatterND")
def scatter_nd_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor, updates: Tensor) -> Terms | None:
    if not isinstance(depth := indices.dims[-1], int):
        return None
    labels = apart_from(range(depth), data.rank)
    return Terms([labels, "", apart_from(range(indices.rank - 1), updates.rank)], [labels], checks=True)


@axis_map("ScatterElements")
def scatter_elements_axes(op: Op, y: Tensor, data: Tensor, indices: Tensor, updates: Tensor) -> Terms | None:
    axis = op.axis(data)
    is_whole = all(op.table.equal(a, b) for i, (a, b) in enumerate(zip(data.dims, indices.dims)) if i != axis)
    return along(op, axis, data, indices, updates, checks=True) if is_whole else None


@axis_map("Trilu")
def trilu_axes(op: Op, y: Tensor) -> Terms:
    return equation("...__->...__")


@axis_map("TopK")
def top_k_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return along(op, op.axis(x, -1), x)


# --- windows


@axis_map("Conv")
def conv_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> Terms:
    text = "bc*,nc*,n->bn*" if op.attr("group", 1) == 1 else "b*->b*"
    return equation(text, macs=y.size * product(weight.dims[1:]))


@axis_map("ConvTranspose")
def conv_transpose_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor) -> Terms:
    return equation("b*->b*", macs=x.size * product(weight.dims[1:]))


@axis_map("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def pool_axes(op: Op, y: Tensor) -> Terms | None:
    """The indices of a MaxPool count through all axes."""
    return equation("bc*->bc*") if op.output_count == 1 else None


@axis_map("Resize")
def resize_axes(op: Op, y: Tensor, x: Tensor, *inputs: Tensor | None) -> Terms | None:
    first = 1 + (op.version >= 11)
    scales, sizes = (None if t is None or t.shape == (0,) else t for t in (*inputs[first - 1 :], None, None)[:2])
    mode = op.attr("coordinate_transformation_mode", "")
    if op.attr("axes") or op.attr("keep_aspect_ratio_policy", "stretch") != "stretch" or mode.startswith("tf_"):
        return None
    if sizes is not None:
        labels = apart_from([axis for axis in range(x.rank) if not op.table.equal(x.dims[axis], y.dims[axis])], x.rank)
        return Terms([labels], [labels], target=3)
    if scales is None or (factors := scales.elements) is None:
        return None
    labels = apart_from([axis for axis, factor in enumerate(factors) if factor != 1], x.rank)

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        """The kernels interpolate along the last two of four axes."""
        moved = [dict(zip(to, factors)).get(axis, 1.0) for axis in range(rank)]
        is_plain = all(isinstance(factor, float) for factor in moved) and (inputs[0] is None or inputs[0].shape == (0,))
        return {first: moved} if is_plain and rank == 4 and moved[:2] == [1, 1] else None

    return Terms([labels], [labels], renumber=renumber)


# --- images


@axis_map("GridSample")
def grid_sample_axes(op: Op, y: Tensor) -> Terms:
    return equation("bc*,b..._->bc...")


# --- recurrent


@axis_map("RNN", "GRU", "LSTM")
def recurrent_axes(op: Op, y: Tensor, x: Tensor, w: Tensor, r: Tensor) -> Terms | None:
    macs = product(x.dims[:2]) * (w.size + r.size)
    return None if op.attr("layout", 0) else equation("_b_,,,,b,_b_,_b_->__b_,_b_", macs=macs)


# --- quantized


@axis_map("QuantizeLinear", "DequantizeLinear")
def quantize_axes(op: Op, y: Tensor, x: Tensor, scale: Tensor) -> Terms | None:
    if op.attr("block_size"):
        return None
    own = "" if scale.size == 1 else [op.axis(x, 1) - x.rank]
    return Terms(["...", own, own], ["..."])


@axis_map("MatMulInteger")
def matmul_integer_axes(op: Op, y: Tensor, a: Tensor, b: Tensor, *zeros: Tensor | None) -> Terms | None:
    a_zero, b_zero = (*zeros, None, None)[:2]
    is_plain = (a_zero is None or a_zero.size == 1) and (b_zero is None or b_zero.rank < 2)
    return product_terms(y, a, b, "{},{},,n") if is_plain else None


@axis_map("MatMulNBits", domain=MICROSOFT)
def matmul_packed_axes(op: Op, y: Tensor, a: Tensor) -> Terms:
    return equation("..._->..._", macs=y.size * a.dims[-1])


# --- attention


def _attention_macs(q: Tensor, y: Tensor, keys: Dim) -> Dim:
    return (q.size + y.size) * keys


@axis_map("Attention")
def attention_axes(op: Op, y: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Tensor | None, past: Tensor | None) -> Terms:
    keys = k.dims[-2] + (0 if past is None else past.dims[2])
    s, t = "_" if op.attr("is_causal") else "s", "t" if past is None and op.output_count == 1 else "_"
    queries, values = (f"b_{s}_", f"b_{t}_") if q.rank == 4 else (f"b{s}_", f"b{t}_")
    text = f"{queries},{values},{values},b_{s}{t},b*,b*->{queries},b*,b*,b_{s}_"
    return equation(text, macs=_attention_macs(q, y, keys), gate=3)


@axis_map("MultiHeadAttention", domain=MICROSOFT)
def multi_head_axes(
    op: Op, y: Tensor, q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Tensor | None
) -> Terms | None:
    _, padding, _, past = (*rest, *[None] * 4)[:4]
    if k is None or v is None:
        return None
    keys = k.dims[-2] + (0 if past is None else past.dims[2])
    s, t = "_" if op.attr("unidirectional") else "s", "t" if past is None and op.output_count == 1 else "_"
    values = f"b_{t}_" if k.rank == 4 else f"b{t}_"
    padded = f"b{s}_" if padding is not None and padding.rank == 3 else "b*"
    text = f"b{s}_,{values},{values},,{padded},b_{s}{t},b*,b*->b{s}_,b*,b*,b_{s}_"
    return equation(text, macs=_attention_macs(q, y, keys), gate=5)


@axis_map("RotaryEmbedding")
def rotary_axes(op: Op, y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None) -> Terms:
    own = "bhs_" if x.rank == 4 else "bs_"
    return equation(f"{own},bs_,bs_->{own}" if positions is None else f"{own},,,bs->{own}")


@axis_map("RotaryEmbedding", domain=MICROSOFT)
def contrib_rotary_axes(op: Op, y: Tensor, x: Tensor, positions: Tensor) -> Terms | None:
    """A single position is where every row starts."""
    own = "b_s_" if x.rank == 4 else "bs_"
    is_listed = positions.rank == 2 and all(map(op.table.equal, positions.dims, (x.dims[0], x.dims[-2])))
    return equation(f"{own},bs->{own}" if is_listed else "b*->b*") if is_listed or positions.size == 1 else None
