"""These are the rules of the operators that carry a state along a sequence."""

from __future__ import annotations

from symdims._algebra.expr import Dim, product
from symdims._ops.axis_maps import AxisSpec, equation
from symdims._ops.op import Op
from symdims._ops.registry import ANY, FLAG, MICROSOFT, axis_map, contrib, form, macs, rule
from symdims._ops.tensor import UNKNOWN, DataType, Tensor


def _recurrence(op: Op, x: Tensor, hidden: Dim, lengths: Tensor | None, initial: Tensor | None) -> list[Tensor]:
    """Return the output at all steps, the last hidden state and the last cell state."""
    directions = 2 if op.attr("direction") == "bidirectional" else 1
    if op.attr("layout", 0):
        batch, steps, _ = x.dims
        state = x.with_dims([batch, directions, hidden])
        return [x.with_dims([batch, steps, directions, hidden]), state, state]
    steps, batch, _ = x.dims
    for given, axis in ((lengths, 0), (initial, 1)):
        if given is not None and given.shape is not None:
            op.equal(batch, given.dims[axis])
    state = x.with_dims([directions, batch, hidden])
    return [x.with_dims([steps, directions, batch, hidden]), state, state]


@rule(
    "RNN",
    "GRU",
    "LSTM",
    known=form(
        8,
        activations=ANY,
        direction=ANY,
        hidden_size=ANY,
        layout=[0],
        linear_before_reset=FLAG,
        input_forget=FLAG,
        clip=ANY,
    ),
)
def recurrent(
    op: Op, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, lengths: Tensor | None, initial: Tensor | None
) -> list[Tensor]:
    if w.shape is not None:
        op.equal(x.dims[2], w.dims[2])
    return _recurrence(op, x, op.attr("hidden_size") or r.dims[2], lengths, initial)


@axis_map("RNN", "GRU", "LSTM")
def recurrent_axes(op: Op, y: Tensor, x: Tensor, w: Tensor, r: Tensor) -> AxisSpec | None:
    count = recurrent_macs(op, y, x, w, r)
    return None if op.attr("layout", 0) else equation("_b_,,,,b,_b_,_b_->__b_,_b_", macs=count)


@macs("RNN", "GRU", "LSTM")
@macs("DynamicQuantizeLSTM", domain=MICROSOFT)
def recurrent_macs(op: Op, y: Tensor, x: Tensor, w: Tensor, r: Tensor) -> Dim:
    return product(x.dims[:2]) * (w.size + r.size)


@contrib("DynamicQuantizeLSTM")
def quantized_lstm(
    op: Op, x: Tensor, w: Tensor, r: Tensor, bias: Tensor | None, lengths: Tensor | None, initial: Tensor | None
) -> list[Tensor]:
    return _recurrence(op, x, op.attr("hidden_size") or r.dims[1], lengths, initial)


@rule("CausalConvWithState")
@contrib("CausalConvWithState")
def causal_conv(op: Op, x: Tensor, weight: Tensor, bias: Tensor | None, past: Tensor | None) -> list[Tensor]:
    y = x.with_dims([*x.dims[:-1], op.attr("input_channels")]) if op.attr("input_channels") else x.like()
    if past is not None:
        return [y, past.like(), Tensor(x.dtype)]
    other_layouts = ("channels_last", "state_window", "state_length")
    if x.rank != 3 or any(map(op.attr, other_layouts)) or op.attr("state_channels_last") == 1:
        return [y, Tensor(x.dtype), Tensor(x.dtype)]
    return [y, x.with_dims([*x.dims[:2], (weight.dims[2] - 1) * op.attr("dilation", 1)])]


@axis_map("CausalConvWithState")
def causal_conv_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("b*,,,b*->b*")


@rule("LinearAttention")
@contrib("LinearAttention")
def linear_attention(op: Op, q: Tensor, k: Tensor, v: Tensor, past: Tensor | None) -> list[Tensor]:
    q_heads, heads = op.attr("q_num_heads"), op.attr("v_num_heads") or op.attr("kv_num_heads")
    batch, length, hidden = q.dims
    state = [heads, hidden // q_heads, v.dims[2] // heads]
    window = [op.attr("state_window")] if op.attr("state_window") else []
    typed = q if past is None else past
    return [
        q.with_dims([batch, length, max(q_heads, heads) * state[2]]),
        typed.with_dims([*window, batch, *state]),
        typed.with_dims([batch, length, *state]),
    ]


@axis_map("LinearAttention")
def linear_attention_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("b*,b*,b*,b*,b*,b*->b*")


@macs("LinearAttention")
@macs("LinearAttention", domain=MICROSOFT)
def linear_attention_macs(op: Op, y: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Dim:
    """Each step writes the state and reads it. The delta rule also reads it with the key."""
    passes = 2 if "delta" in op.attr("update_rule", "gated_delta") else 1
    return (y.size + passes * v.size) * (q.dims[2] // int(op.attr("q_num_heads")))


@contrib("GatedDeltaNet", dtypes=(0, DataType.FLOAT))
def gated_delta_net(
    op: Op,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    offsets: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    state: Tensor | None,
) -> list[Tensor]:
    if v is not None:
        y = q.with_dims([*q.dims[:-2], *v.dims[-2:]])
    else:  # packed into one tensor, so the state gives the heads
        y = q.with_dims([*q.dims[:-1], *(state or UNKNOWN).dims[1:3]])
    if state is None and v is not None and (offsets is not None or q.rank == 4):
        state = q.with_dims([q.dims[0] if offsets is None else offsets.dims[0] - 1, *v.dims[-2:], q.dims[-1]])
    return [y, (state or UNKNOWN).like(DataType.FLOAT), Tensor(DataType.FLOAT)]
