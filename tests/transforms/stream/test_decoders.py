"""Decoders without a cache give the same outputs piece by piece, and their near misses are refused."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from tests.support import NEWEST_OPSET, feed, load, op_counts, parse, stored_feeds
from tests.transforms.stream.support import check_stream, in_pieces, interface, refusal, run

TRIANGLE = np.tril(np.ones((16, 16), np.float32))
CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "last": np.int64(-1),
    "at0": [0],
    "at1": [1],
    "at01": [0, 1],
    "starts": [0, 0],
    "nothing": np.float32(0),
    "unit": np.float32(1),
}
POSITIONS = "r = Range(zero, n, one) rows = Unsqueeze(r, at1) columns = Unsqueeze(r, at0)"
SQUARE = "square = Concat<axis=0>(length, length)"
STORED = f"{SQUARE} part = Slice(table, starts, square, at01)"
FILLED = "masked = Where(visible, scores, fill)"


def decoder(mask, after="y = Identity(h2)", inputs="", outputs="float[?,?,?] y", fill=-1e9, opset=18, **weights):
    """Two layers of attention, whose `mask` makes `masked` out of `scores`."""
    lines = mask.split("\n")
    shared = " ".join(lines[:-1])
    layers = []
    for source, result in ("x", "h1"), ("h1", "h2"):
        own = f"""k = MatMul({source}, w) keys = Transpose<perm=[0,2,1]>(k) scores = MatMul({source}, keys) {lines[-1]}
            weights = Softmax<axis=-1>(masked) mixed = MatMul(weights, {source}) {result} = Add(mixed, {source})"""
        for name in "k =", "(k)":
            own = own.replace(name, name.replace("k", f"k{result}"))
        for name in "keys", "scores", "masked", "weights", "mixed", "kept":
            own = own.replace(name, f"{name}{result}")
        layers.append(own)
    text = f"""g (float[batch,seq,4] x{inputs}) => ({outputs}) {{
        shape = Shape(x) n = Gather(shape, one) length = Unsqueeze(n, at0) {shared} {" ".join(layers)} {after} }}"""
    constants = CONSTANTS | {"fill": np.float32(fill), "w": (4, 4)} | weights
    return parse(text, opset, **{name: value for name, value in constants.items() if name in text})


def feeds_of(model):
    return [feed(model, batch=2, seq=11, memory_length=3), feed(model, batch=1, seq=1, memory_length=2)]


def by_ranges(comparison="LessOrEqual"):
    return f"{POSITIONS} visible = {comparison}(columns, rows)\n{FILLED}"


def by_trilu(offset):
    return f"{SQUARE} full = Expand(fill, square) bias = Trilu(full, {offset})\nmasked = Add(scores, bias)"


BY_TABLE = f"{STORED} visible = Greater(part, nothing)\n{FILLED}"
BY_PRODUCT = (
    f"{STORED} gaps = Sub(unit, part) bias = Mul(gaps, fill)\nkept = Mul(scores, part) masked = Add(kept, bias)"
)
BY_SUMS = f"""{SQUARE} ones = Expand(unit, square) rows = CumSum(ones, zero) columns = CumSum(ones, one)
    visible = LessOrEqual(columns, rows)\n{FILLED}"""
WITH_ALIBI = f"""{POSITIONS} distance = Sub(columns, rows) far = Cast<to=1>(distance) later = Greater(far, nothing)
    bias = Where(later, fill, far)\nmasked = Add(scores, bias)"""
WITH_RISING_BIAS = f"""{POSITIONS} later = Greater(columns, rows) low = Where(later, fill, nothing)
    rising = Cast<to=1>(columns) bias = Add(low, rising)\nmasked = Add(scores, bias)"""
WINDOW = f"""{POSITIONS} earlier = LessOrEqual(columns, rows) gap = Sub(rows, columns) near = Less(gap, width)
    visible = And(earlier, near)\n{FILLED}"""
FROM_THE_END = f"""{POSITIONS} visible = LessOrEqual(columns, rows) back = Neg(length)
    bias = Slice(slopes, back, far, at0)\nkept = Add(scores, bias) masked = Where(visible, kept, fill)"""
LEAKY_TRIANGLE = TRIANGLE.copy()
LEAKY_TRIANGLE[9, 14] = 1
FAR = [2**63 - 1]

CAUSAL = {
    "ranges": decoder(by_ranges()),
    "an old opset": decoder(by_ranges(), opset=13),
    "an infinite fill": decoder(by_ranges(), fill=-np.inf),
    "Trilu": decoder(by_trilu("one")),
    "a stored triangle": decoder(BY_TABLE, table=TRIANGLE),
    "a fill by multiplication": decoder(BY_PRODUCT, fill=-1e4, table=TRIANGLE),
    "sums of ones": decoder(BY_SUMS),
    "ALiBi": decoder(WITH_ALIBI),
    "a bias that rises with the key": decoder(WITH_RISING_BIAS),
    "a sliding window": decoder(WINDOW, width=np.int64(3)),
    "ALiBi from a table's end": decoder(FROM_THE_END, slopes=np.arange(-15, 1, dtype=np.float32) / 4, far=FAR),
}
NOT_CAUSAL = {
    "no mask": decoder("masked = Identity(scores)"),
    "the mask is the wrong way round": decoder(by_ranges("GreaterOrEqual")),
    "the first query sees no key, and so all": decoder(by_ranges("Less")),
    "a weak fill": decoder(by_ranges(), fill=-3),
    "Trilu leaves the next key": decoder(by_trilu("two"), two=np.int64(2)),
    "one element of the triangle": decoder(BY_TABLE, table=LEAKY_TRIANGLE),
    "a rising bias overtakes the fill": decoder(WITH_RISING_BIAS, fill=-1e4),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_causal_masks(name):
    once, step = check_stream(CAUSAL[name], *feeds_of(CAUSAL[name]))
    assert once is None
    assert interface(step)["past.key.1"] == ("batch", "past_seq", 4)


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_masks_that_let_later_keys_through(name):
    assert "Softmax 'weightsh1'" in refusal(NOT_CAUSAL[name])


def test_any_other_bias_from_a_tables_end_is_refused():
    assert "Slice 'bias' counts positions from the end" in refusal(decoder(FROM_THE_END, slopes=(16,), far=FAR))


@pytest.mark.parametrize(
    "after, culprit",
    [
        ("mean = ReduceMean(h2, at1) y = Sub(h2, mean)", "'mean'|'y'"),
        ("end = Gather<axis=1>(h2, lasts) y = Add(h2, end)", "Add 'y'"),
        ("count = Cast<to=1>(n) y = Div(h2, count)", "Div 'y' depends on the total length"),
        ("down = Range(n, zero, last) p = Gather(places, down) y = Add(h2, p)", "'down' counts positions from the end"),
        ("y = Softmax<axis=1>(h2)", "Softmax 'y'"),
        ("turned = Transpose<perm=[0,2,1]>(weightsh2) y = MatMul(turned, h2)", "MatMul 'y'"),
        ("y = Identity(weightsh2)", "output 'y' does not grow at the end of one axis"),
    ],
)
def test_what_reads_the_future_or_the_total_is_named(after, culprit):
    with pytest.raises(symdims.SymdimsError, match=culprit):
        symdims.stream(decoder(by_ranges(), after, lasts=[-1], places=(32, 4)), "seq")


def test_an_element_that_inference_has_named_is_no_size():
    text = """g (int64[1,seq] ids) => (int64[1,seq] y) { end = Slice(ids, back, far, at1) y = Add(ids, end) }"""
    assert "Add 'y'" in refusal(parse(text, back=[-1], far=FAR, at1=[1]))


def test_a_number_without_a_formula_still_depends_on_the_length():
    after = """count = Cast<to=1>(n) root = Sqrt(count) whole = Cast<to=7>(root) row = Gather(places, whole)
        y = Add(h2, row)"""
    assert "depends on the total length" in refusal(decoder(by_ranges(), after, places=(9, 4)))
    after = "half = Mod(n, step) odd = Pow(step, half) row = Gather(places, odd) y = Add(h2, row)"
    assert "depends on the total length" in refusal(decoder(by_ranges(), after, places=(9, 4), step=np.int64(2)))


@pytest.mark.parametrize(
    "after",
    [
        "count = Cast<to=1>(length) t = Transpose<perm=[0,2,1]>(x) y = Conv<pads=[2,0]>(t, kernel, count)",
        "pair = Concat<axis=0>(length, length) both = Cast<to=1>(pair) y = Slice(both, at0, length)",
    ],
)
def test_the_length_is_no_weight_and_no_table(after):
    model = decoder(by_ranges(), after, outputs="float[] y", kernel=(1, 4, 3))
    assert "'y' depends on the total length" in refusal(model)


def test_a_mask_is_proved_for_all_positions_behind_a_prefix():
    """The table limits the input to 12 positions, but attention has 21."""

    def prefixed(limit):
        text = f"""g (float[1,seq,4] x) => (float[?,?,?] y) {{
            length = Shape<start=1, end=2>(x) own = Slice(places, at0, length) placed = Add(x, own)
            h = Concat<axis=1>(prefix, placed) shape = Shape(h) n = Gather(shape, one) {POSITIONS}
            earlier = LessOrEqual(columns, rows) late = Greater(rows, limit) visible = Or(earlier, late)
            scores = Einsum<equation="bqd,bkd->bqk">(h, h) {FILLED} weights = Softmax(masked)
            y = MatMul(weights, h) }}"""
        return parse(text, places=(12, 4), prefix=(1, 9, 4), limit=np.int64(limit), fill=np.float32(-1e9), **CONSTANTS)

    assert "Softmax 'weights'" in refusal(prefixed(13))
    check_stream(prefixed(21), feed(prefixed(21), seq=12))


def test_a_softmax_that_is_spelled_out():
    text = f"""g (float[batch,seq,4] x) => (float[?,?,?] y) {{ shape = Shape(x) n = Gather(shape, one) {POSITIONS}
        visible = LessOrEqual(columns, rows) scores = Einsum<equation="bqd,bkd->bqk">(x, x) {FILLED}
        top = ReduceMax(masked, at2) lowered = Sub(masked, top) powers = Exp(lowered) total = ReduceSum(powers, at2)
        weights = Div(powers, total) y = Einsum<equation="bqk,bkd->bqd">(weights, x) }}"""
    model = parse(text, fill=np.float32(-1e9), at2=[2], **CONSTANTS)
    check_stream(model, *feeds_of(model))


def test_heads_that_are_stacked_along_the_batch_get_an_axis_of_their_own():
    text = f"""g (float[batch,seq,4] x) => (float[?,?,?] y) {{ shape = Shape(x) n = Gather(shape, one) {POSITIONS}
        visible = LessOrEqual(columns, rows) a, b = Split<axis=2, num_outputs=2>(x) heads = Concat<axis=0>(a, b)
        keys = Transpose<perm=[0,2,1]>(heads) scores = MatMul(heads, keys) {FILLED} weights = Softmax(masked)
        mixed = MatMul(weights, heads) c, d = Split<axis=0, num_outputs=2>(mixed) y = Concat<axis=2>(c, d) }}"""
    model = parse(text, fill=np.float32(-1e9), **CONSTANTS)
    _, step = check_stream(model, *feeds_of(model))
    assert interface(step)["past.key.0"] == ("batch", 2, "past_seq", 2)


def fused(call, opset):
    text = f"""g (float[batch,seq,8] x, int64[batch,seq] mask) => (float[?,?,?] y) {{
        shape = Shape(x) n = Gather(shape, one) {POSITIONS} earlier = LessOrEqual(columns, rows)
        flags = Cast<to=9>(mask) real = Unsqueeze(flags, at12) visible = And(earlier, real)
        any_key = GreaterOrEqual(rows, zero) unpadded = And(any_key, real)
        narrow = Where(visible, nothing, fill) bias = Expand(narrow, heads)
        h = {call.replace("X", "x")} y = {call.replace("X", "h")} }}"""
    return parse(text, opset, fill=np.float32(-1e9), at12=[1, 2], heads=[1, 2, 1, 1], **CONSTANTS)


STANDARD = "Attention<q_num_heads=2, kv_num_heads=2"
MULTI_HEAD = "com.microsoft.MultiHeadAttention<num_heads=2"


@pytest.mark.parametrize(
    "call, is_causal",
    [
        (f"{STANDARD}>(X, X, X, visible)", True),
        (f"{STANDARD}>(X, X, X, bias)", True),
        (f"{STANDARD}, is_causal=1>(X, X, X, unpadded)", True),
        (f"{STANDARD}>(X, X, X, unpadded)", False),
        (f"{STANDARD}>(X, X, X)", False),
        (f"{MULTI_HEAD}, unidirectional=1>(X, X, X)", True),
        (f'{MULTI_HEAD}>(X, X, X, "", "", bias)', True),
        (f"{MULTI_HEAD}>(X, X, X)", False),
    ],
)
def test_fused_operators(call, is_causal):
    opset = 23 if call.startswith(STANDARD) else 18
    if opset > NEWEST_OPSET:
        pytest.skip("this ONNX Runtime has no standard Attention")
    model = fused(call, opset)
    if is_causal:
        check_stream(model, padded_feed(model), real=lambda feed: feed["mask"] == 1)
    else:
        assert "Attention 'h'" in refusal(model)


def test_a_model_with_a_cache_is_told_apart():
    assert "has a cache already" in refusal(load("corpus/llama.ts"))
    assert "step model already" in refusal(symdims.stream(CAUSAL["ranges"], "seq")[1])


def test_the_last_position_is_given_for_all_input_so_far():
    model = decoder(by_ranges(), "end = Gather<axis=1>(h2, last) y = Tanh(end)", outputs="float[?,?] y")
    check_stream(model, *feeds_of(model), axis=None)


def test_a_table_limits_the_total_and_fails_beyond_it():
    model = decoder(by_ranges(), "rows2 = Slice(places, at0, length) y = Add(h2, rows2)", places=(8, 4))
    once, step = check_stream(model, feed(model, batch=2, seq=8))
    assert '"seq <= 8"' in step.metadata_props[0].value
    for pieces in (1,), (7, 2):
        with pytest.raises(Exception, match="out of data bounds"):
            in_pieces(model, once, step, feed(model, batch=2, seq=9), pieces)


def test_the_runtime_does_not_turn_the_lookup_in_a_table_into_a_slice():
    """Its one remaining row would be added to both positions of the last piece."""
    model = load("causal/captioner.dynamo")
    once, step = symdims.stream(model, "seq")
    with pytest.raises(Exception, match="out of data bounds"):
        in_pieces(model, once, step, feed(model, batch=1, seq=65, enc_seq=3), (63, 2))


def padded(after="y = Identity(h2)", **weights):
    mask = f"""{POSITIONS} earlier = LessOrEqual(columns, rows) flags = Cast<to=9>(mask) real = Unsqueeze(flags, at1)
        visible = And(earlier, real)\n{FILLED}"""
    return decoder(mask, after, inputs=", int64[batch,seq] mask", **weights)


def padded_feed(model):
    return feed(model, batch=3, seq=7, mask=[[0, 0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0], [1, 0, 1, 1, 0, 1, 1]])


def test_rows_may_be_padded_on_either_side():
    model = padded()
    once, step = check_stream(model, padded_feed(model), real=lambda feed: feed["mask"] == 1)
    assert interface(step)["past.mask.0"] == ("batch", "past_seq")
    assert symdims.verify(model, (once, step), padded_feed(model))


def test_what_a_padded_query_has_seen_may_not_reach_real_positions():
    """A query on the left padding has no key, and so takes the mean of all, later ones included."""
    assert "reads padded positions" in refusal(padded("y = CumSum(h2, one)"))
    assert "mixes the rows" in refusal(padded("mean = ReduceMean(h2, at0) y = Add(h2, mean)"))
    pairs = "a = Unsqueeze(x, at1) b = Unsqueeze(h2, at0) both = Add(a, b) y = ReduceSum<keepdims=0>(both, at1)"
    assert "Add 'both' mixes the rows" in refusal(padded(pairs))
    third_layer = "s = MatMul(x, keysh1) m = Where(earlier, s, fill) p = Softmax<axis=-1>(m) y = MatMul(p, h2)"
    assert "MatMul 'y' reads padded positions" in refusal(padded(third_layer))


@pytest.mark.parametrize("comparison", ["Equal(mask, two)", "Greater(mask, one)", "Less(one, mask)"])
def test_an_input_with_a_third_number_is_no_padding_mask(comparison):
    """Every query sees the keys that are marked with 2."""
    mask = f"""{POSITIONS} earlier = LessOrEqual(columns, rows) flags = Cast<to=9>(mask) real = Unsqueeze(flags, at1)
        marked = {comparison} shared = Unsqueeze(marked, at1) wanted = Or(earlier, shared) visible = And(wanted, real)
        {FILLED}"""
    assert "Softmax 'weightsh1'" in refusal(decoder(mask, inputs=", int64[batch,seq] mask", two=np.int64(2)))


def test_a_padded_query_gets_no_nan_for_lack_of_later_keys():
    """Padding is -inf and the future only very low, so in the original such a query finds a later key."""
    mask = f"""{POSITIONS} earlier = LessOrEqual(columns, rows) flags = Cast<to=9>(mask) real = Unsqueeze(flags, at1)
        \nkept = Where(earlier, scores, fill) masked = Where(real, kept, never)"""
    model = decoder(mask, inputs=", int64[batch,seq] mask", never=np.float32(-np.inf))
    for target in "onnx", "cpu":
        check_stream(model, padded_feed(model), real=lambda feed: feed["mask"] == 1, target=target)


def test_padded_positions_that_are_zeroed_may_be_read():
    zeroed = "floats = Cast<to=1>(mask) gate = Unsqueeze(floats, at2) clean = Mul(h2, gate) y = CumSum(clean, one)"
    model = padded(zeroed, at2=[2])
    check_stream(model, padded_feed(model))


def test_padding_may_be_told_by_a_token():
    mask = f"""{POSITIONS} later = Greater(columns, rows) is_pad = Equal(ids, seven) pads = Unsqueeze(is_pad, at1)
        hidden = Or(later, pads)\nmasked = Where(hidden, fill, scores)"""
    after = "words = Gather(vocabulary, ids) y = Add(h2, words)"
    model = decoder(mask, after, inputs=", int64[batch,seq] ids", seven=np.int64(7), vocabulary=(9, 4))
    given = feed(model, batch=2, seq=5, ids=[[7, 7, 0, 1, 8], [3, 1, 0, 7, 7]])
    assert symdims.verify(model, check_stream(model, given, real=lambda feed: feed["ids"] != 7), given)


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
def test_grouped_heads_are_held_once_and_attention_is_fused(target):
    model = load("causal/llama.dynamo")
    feeds = stored_feeds("causal/llama.dynamo")[:3]
    _, step = check_stream(model, *feeds, real=lambda feed: feed["attention_mask"] == 1, target=target)
    assert interface(step)["past.key.1"] == interface(step)["past.value.1"] == ("batch", 2, "past_seq", 8)
    assert op_counts(step).get("MultiHeadAttention", 0) == (0 if target == "onnx" else 2)


@pytest.mark.parametrize("name", ["mistral.dynamo", "minigpt_early.ts14", "minigpt_sdpa.dynamo23"])
def test_exports(name):
    if "23" in name and NEWEST_OPSET < 23:
        pytest.skip("this ONNX Runtime has no standard Attention")
    check_stream(load(f"causal/{name}"), *stored_feeds(f"causal/{name}")[:3])


@pytest.mark.parametrize("name", ["t5.dynamo", "whisper.dynamo", "captioner.dynamo"])
def test_cross_attention_reads_the_once_model_as_it_is(name):
    model = load(f"causal/{name}")
    once, step = check_stream(model, *stored_feeds(f"causal/{name}")[:2])
    readers = [node.op_type for node in step.graph.node if {"once.key.0", "once.value.1"} & set(node.input)]
    assert set(readers) - {"Shape"} == {"MultiHeadAttention"}
    assert interface(step)["once.key.0"] == ("batch", 4, "enc_seq", 8)
    weights = [{w.raw_data for w in each.graph.initializer if len(w.raw_data) > 1000} for each in (once, step)]
    assert len(weights[0] & weights[1]) == (name == "t5.dynamo")  # Its two embeddings are one table.


def test_the_state_may_be_reordered_along_the_batch():
    """The heads of this export are merged with the batch."""
    model = load("causal/captioner.dynamo")
    given = feed(model, batch=3, seq=5, enc_seq=4)
    once, step = symdims.stream(model, "seq")
    (prompt,) = in_pieces(model, once, step, given | {"input_ids": given["input_ids"][:, :4]}, [4])
    order = [2, 0, 2]
    held = {name.replace("present.", "past."): array for name, array in prompt.items()} | run(once, given)()
    chosen = {name: array[order] for name, array in (held | given).items()}
    got = run(step, chosen)({"input_ids": chosen["input_ids"][:, 4:]})["y"]
    np.testing.assert_allclose(got, run(model, chosen)()["y"][:, 4:], atol=1e-4)


def test_it_composes_with_keep_pins_and_renames():
    model = load("causal/whisper.dynamo")
    options = {"keep": "logits[:, -1:]", "dims": {"batch": 1, "seq": "tokens"}}
    once, step = symdims.stream(model, "tokens", **options)
    assert interface(step)["past.key.0"] == (1, 4, "past_tokens", 8)
    assert symdims.verify(model, (once, step))


def test_it_composes_with_a_freed_batch():
    model = symdims.optimize(load("causal/whisper.dynamo"), dims={"batch": 1}, target="onnx", skip="attention")
    once, step = symdims.stream(model, "seq", dynamic_axes={"input_ids": {0: "n"}, "encoder_hidden_states": {0: "n"}})
    result = symdims.verify(model, (once, step))
    assert result
    assert max(sizes["n"] for sizes in result.sizes) > 1


def test_a_freed_length_is_not_verified_by_streaming_it():
    model = load("causal/minigpt_early.ts14")
    del model.graph.value_info[:]
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[1].dim_value = 13
    result = symdims.verify(model, symdims.stream(model, "seq", dynamic_axes={"input_ids": {1: "seq"}}))
    assert result.status == "not verified"
    assert "only takes seq=13" in result.message


def test_outputs_that_never_move_verify_nothing():
    model = decoder(by_ranges(), "size = Abs(h2) down = Neg(size) y = Relu(down)")
    assert symdims.verify(model, symdims.stream(model, "seq")).status == "not verified"


def test_the_original_is_left_as_it_is():
    model = ir.from_proto(CAUSAL["ranges"])
    before = ir.to_proto(model)
    _, step = symdims.stream(model, "seq")
    assert isinstance(step, ir.Model)
    assert ir.to_proto(model) == before


@pytest.mark.parametrize(
    "dim, options, cause",
    [
        ("length", {}, "the input dims are 'batch', 'seq'"),
        ("seq", {"dims": {"seq": 4}}, "pinned to 4"),
        ("seq", {"pack": True}, "packed"),
        ("seq", {"opset": 13}, "opset 14"),
    ],
)
def test_bad_requests(dim, options, cause):
    assert cause in refusal(decoder(by_ranges(), opset=13), dim, **options)


def test_two_names_for_the_dim_must_become_one():
    model = decoder(by_ranges(), "y = Concat<axis=2>(h2, z)", inputs=", float[batch,other,4] z")
    assert "give them one name" in refusal(model)
    assert "z" in interface(symdims.stream(model, "seq", dims={"other": "seq"})[1])


def test_verification_finds_a_state_that_is_not_carried():
    model = CAUSAL["ranges"]
    _, step = symdims.stream(model, "seq", target="onnx")
    assert symdims.verify(model, (None, step))
    producer = next(node for node in step.graph.node if "present.key.0" in node.output)
    producer.input[0], producer.input[1] = producer.input[1], producer.input[0]
    result = symdims.verify(model, (None, step))
    assert result.status == "mismatch"
    assert "in pieces that end at" in result.message


def test_verification_asks_for_the_once_model():
    model = load("causal/whisper.dynamo")
    with pytest.raises(symdims.SymdimsError, match="give its once model too"):
        symdims.verify(model, symdims.stream(model, "seq")[1])
    with pytest.raises(symdims.SymdimsError, match="no step model"):
        symdims.verify(model, (None, onnx.ModelProto.FromString(model.SerializeToString())))


def test_inspecting_tells_what_can_be_streamed():
    (found,) = symdims.analyze(load("causal/mistral.dynamo")).report.streamable
    assert (found.dim, found.look_ahead, found.refusal) == ("seq", 0, None)
    assert found.share > 0.98
    (missed,) = symdims.analyze(load("causal/not_weak.ts")).report.streamable
    assert "blocks.0/Softmax" in missed.refusal


@pytest.mark.parametrize("name", ["bert.dynamo", "llama.ts"])
def test_an_encoder_and_a_decoder_with_a_cache_get_no_hint(name):
    assert not symdims.analyze(load(f"corpus/{name}")).report.streamable
