import pytest

import symdims
from tests.support import assert_claims_hold, check_inference, feed, parse, session, shapes

SIZES = [{"n": n, "m": m} for n, m in ((1, 1), (1, 4), (3, 2), (9, 5))]
WITH_EMPTY = [*SIZES, {"n": 0, "m": 3}, {"n": 2, "m": 0}]


def branching(condition, then_body, else_body):
    return parse(f"""g (float[n] x, float[m] w, bool flag) => (float[?] y) {{
        n = Size(x) m = Size(w) {condition}
        y = If(c) <then_branch = a () => (float[?] p) {{ {then_body} }},
                   else_branch = b () => (float[?] q) {{ {else_body} }}> }}""")


def looping(body, scanned="", declared="[?]"):
    """Runs `n` turns, carrying `acc` from `w` on."""
    extra = (", float[?,?] all", ", all", f", float{declared} each") if scanned else ("", "", "")
    if scanned and not declared:
        extra = (*extra[:2], ", float[] each")
    return parse(f"""g (float[n] x, float[m] w) => (float[?] y{extra[0]}) {{
        n = Size(x)
        y{extra[1]} = Loop(n, , w) <body = b (int64 i, bool go, float[?] acc) => (bool on, float[?] next{extra[2]}) {{
            on = Identity(go) {body} {scanned} }}> }}""")


def test_a_comparison_of_sizes_gives_a_formula():
    model = branching("c = Less(n, m)", "p = Identity(x)", "q = Identity(w)")
    check_inference(model, *WITH_EMPTY)


def test_a_branch_knows_its_condition():
    model = branching("c = Equal(n, m)", "p = Identity(w)", "q = Identity(x)")
    assert check_inference(model, *WITH_EMPTY)["y"] == ["n"]


def test_what_a_branch_demands_stays_in_it():
    model = branching("c = Identity(flag)", "p = PRelu(x, x) s = MatMul(x, w)", "q = Identity(w)")
    dims = check_inference(model, {"n": 2, "m": 3, "flag": False}, {"n": 2, "m": 2, "flag": True})
    assert dims["y"] == ["m"]
    assert dims["x"] == ["n"]


def test_a_broadcast_in_one_branch_says_nothing_of_the_other():
    two = "two = Constant<value = int64 {2}>() c = Less(n, two)"
    model = branching(two, "p = Add(x, w)", "q = Identity(x)")
    check_inference(model, {"n": 1, "m": 4}, {"n": 2, "m": 5}, {"n": 0, "m": 1}, exact=False)


def test_a_branch_that_never_runs_adds_no_assumption():
    risky = "s = Shape(w) p = Reshape(x, s)"
    model = branching("c = Less(n, n)", risky, "q = Identity(x)")
    assert not symdims.infer(model).metadata_props


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("next = Relu(acc)", "m"),
        ("next = Concat<axis = 0>(acc, w)", "m*(n + 1)"),
        ("next = Identity(x)", None),
    ],
)
def test_carried_sizes(body, expected):
    dims = check_inference(looping(body), *WITH_EMPTY, allow_empty=True)
    assert expected is None or dims["y"] == [expected]


def test_a_size_that_doubles_gets_a_name():
    dims = check_inference(looping("next = Concat<axis = 0>(acc, acc)"), *WITH_EMPTY, exact=False)
    assert dims["y"] == ["loop_0"]


def test_scanned_outputs_are_empty_without_a_turn():
    assert check_inference(looping("next = Relu(acc)", "each = Neg(acc)"), *WITH_EMPTY)["all"] == ["n", "m*Min(n, 1)"]


def test_without_a_turn_the_rank_of_a_scanned_output_is_what_the_body_declares():
    model = looping("next = Relu(acc)", "s = Squeeze(acc) each = Neg(s)", declared="")
    inputs = feed(model, n=0, m=3)
    assert session(model).run(["all"], inputs)[0].shape == (0,)
    inferred = symdims.infer(model, allow_empty=True)
    assert session(inferred).run(["all"], inputs)[0].shape == (0,)
    assert not any(shapes(inferred)["all"])


# Each gives what the body declares for the carried value, for the item and inside, and then its nodes.
UNPROVED = {
    "a number for a name": ("[?]", "[5]", "", "each = Neg(w)"),
    "another number": ("[?]", "[5]", "", "each = Neg(k)"),
    "another rank": ("[?]", "[1,3]", "", "each = Neg(k)"),
    "a rank that depends on the sizes": ("[?]", "[4]", "", "each = Squeeze(w)"),
    "a size that depends on data": ("[?]", "[1,4]", "", "at = NonZero(w)  each = Cast<to=1>(at)"),
    "the carried value": ("[5]", "[?]", "", "each = Neg(acc)"),
    "an inner value": ("[?]", "[]", "<float[5] t>", "t = Identity(w)  each = Neg(t)"),
    "before a true number": ("[?]", "[3]", "<float[5] t>", "s = Shape(k) a = Abs(s) t = Reshape(k, a) each = Neg(t)"),
}


@pytest.mark.parametrize(
    "case, in_function",
    [*((case, False) for case in UNPROVED), ("a number for a name", True), ("an inner value", True)],
)
def test_an_unproved_declaration_goes_on_shaping_the_output_of_no_iteration(case, in_function):
    carried, item, inner, nodes = UNPROVED[case]
    loop = f"""n = Size(x)
        y, all = Loop(n, , w) <body = b (int64 i, bool go, float{carried} acc)
            => (bool on, float[?] next, float{item} each) {inner} {{ on = Identity(go)  next = Relu(acc)  {nodes} }}>"""
    text = "g (float[n] x, float[m] w, float[3] k) => (float[?] y, float[] all)"
    if in_function:
        text += '{ y, all = local.f(x, w, k) } <domain: "local", opset_import: ["": 17]> f (x, w, k) => (y, all)'
    model = parse(f"{text} {{ {loop} }}", 17)
    feeds = [feed(model, n=n, m=4) for n in (0, 2)]
    for function in (symdims.infer, symdims.optimize):
        result = function(model)
        assert_claims_hold(result, feeds)
        assert function(result) == result
        for optimized in (False, True):
            original, rewritten = session(model, optimized), session(result, optimized)
            for inputs in feeds:
                assert rewritten.run(["all"], inputs)[0].shape == original.run(["all"], inputs)[0].shape


def scanning(state):
    return parse(f"""g (float[n,m] x, float[k] w) => (float[?] y, float[?,?] all) {{
        y, all = Scan(w, x) <num_scan_inputs = 1,
            body = b (float[?] acc, float[?] row) => (float[?] next, float[?] each) {{
            next = {state} each = Neg(row) }}> }}""")


def test_the_state_of_a_scan_keeps_its_shape():
    model = scanning("Add(acc, row)")
    dims = check_inference(model, {"n": 2, "m": 1, "k": 3}, {"n": 1, "m": 4, "k": 4})
    assert (dims["y"], dims["all"]) == (["k"], ["n", "m"])
    for turns in (1, 2):
        with pytest.raises(Exception, match=r"(?i)shape"):
            session(model).run(None, feed(model, n=turns, m=3, k=1))


def test_each_item_of_a_mapped_sequence_has_its_own_size():
    model = parse("""g (float[n] x, float[m] w) => (float[?] y, int64 count) {
        items = SequenceConstruct(x, w)
        mapped = SequenceMap(items) <body = b (float[?] item) => (float[?] out) { out = Relu(item) }>
        y = ConcatFromSequence<axis = 0>(mapped)
        count = SequenceLength(mapped) }""")
    assert check_inference(model, *WITH_EMPTY, exact=False)["y"] == ["concatfromsequence_0"]


def test_a_spelling_that_holds_in_a_branch_stays_in_it():
    model = parse(
        """g (float[n] x, bool flag) => (float[?] y, float[?] z) {
        s = Shape(x) half = Div(s, two) even = Mul(half, two)
        z = If(flag) <then_branch = a () => (float[?] p) { e = ConstantOfShape(even) r = Reshape(x, pairs) p = Neg(x) },
                      else_branch = b () => (float[?] q) { q = Neg(x) }>
        y = ConstantOfShape(even) }""",
        two=[2],
        pairs=[-1, 2],
    )
    assert check_inference(model, {"n": 3, "flag": False}, {"n": 4, "flag": True})["y"] == ["2*(n//2)"]


@pytest.mark.parametrize("condition", ["Equal(width, one)", "Identity(flag)"])
@pytest.mark.parametrize("node", ["Squeeze(b, one)", "MatMul(b, square)"])
def test_a_branch_that_cannot_run_does_not_keep_the_model_from_loading(condition, node):
    model = parse(
        f"""g (float[n,8] x, bool flag) => (float[] y) {{
        s = Shape<end = 1>(x) rows = Add(s, s) target = Concat<axis = 0>(rows, last) a = Reshape(x, target)
        b = Concat<axis = 1>(a, a) width = Shape<start = 1>(b) c = {condition}
        y = If(c) <then_branch = t () => (float[] p) {{ p = {node} }},
                   else_branch = e () => (float[] q) {{ q = Identity(b) }}> }}""",
        one=[1],
        last=[-1],
        square=(3, 3),
    )
    inferred = symdims.infer(model)
    assert session(inferred).run(None, feed(model, n=3, flag=False))[0].shape == (6, 8)
    assert shapes(inferred)["b"] == ["2*n", "8"]
    assert symdims.infer(inferred) == inferred


def test_results_that_are_equal_in_each_branch_share_a_name():
    text = """g (float[past] cache, float[seq] x, bool use_cache) => (float[?] k, float[?] v, float[?] w) {
        k, v, w = If(use_cache) <
            then_branch = a () => (float[?] a1, float[?] a2, float[7] a3) {
                a1 = Concat<axis=0>(cache, x) a2 = Neg(a1) a3 = Neg(cache) },
            else_branch = b () => (float[?] b1, float[?] b2, float[?] b3) { b1 = Neg(x) b2 = Abs(x) b3 = Relu(x) }> }"""
    sizes = [{"past": 2, "seq": 3, "use_cache": flag} for flag in (True, False)]
    dims = check_inference(parse(text), *sizes, exact=False)
    assert dims["k"] == dims["v"] != dims["w"]
    report = symdims.analyze(parse(text)).report
    assert [each.cases for each in report.fresh_dims] == [
        "past + seq if use_cache, else seq",
        "past if use_cache, else seq",
    ]
    assert [(each.value, each.within.op_type) for each in report.corrections] == [("a3", "If")]
