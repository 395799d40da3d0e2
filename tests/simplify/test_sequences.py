import pytest

from tests.simplify.support import FILLED, ops_left


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(("axis", "left"), [(1, "Concat Split"), (0, "Concat SequenceAt Slice SplitToSequence")])
def test_a_static_split_needs_no_sequence(opset, axis, left):
    text = f"""g (float[a,5] x) => (float[?,?] y) {{
        s = SplitToSequence<axis={axis}>(x, two)  p = SequenceAt(s, first)  q = SequenceAt(s, last)
        y = Concat<axis={axis}>(q, p) }}"""
    assert ops_left(text, FILLED, opset, two=2, first=0, last=-1) == left


@pytest.mark.parametrize(("new_axis", "left"), [(0, "Concat Sin"), (1, "Concat Sin Unsqueeze Unsqueeze")])
def test_a_listed_sequence_is_joined_directly(new_axis, left):
    text = f"""g (float[a,b] x) => (float[?,?{",?" * new_axis}] y) {{
        n = Sin(x)  s = SequenceConstruct(x, n)  y = ConcatFromSequence<axis=-1, new_axis={new_axis}>(s) }}"""
    assert ops_left(text) == left


@pytest.mark.parametrize(
    ("edits", "left"),
    [
        ("t = SequenceInsert(s, n, first)", "Concat Sin"),
        ("u = SequenceInsert(s, n)  t = SequenceErase(u, first)", "Concat Sin"),
        ("u = SequenceInsert(s, n, last)  t = SequenceErase(u)", "Concat Sin"),
        ("t = SequenceInsert(s, n, place)", "ConcatFromSequence SequenceConstruct SequenceInsert Sin"),
    ],
)
def test_a_sequence_is_edited_at_known_positions(edits, left):
    text = f"""g (float[a,b] x, int64 place) => (float[?,?] y) {{
        n = Sin(x)  s = SequenceConstruct(x, x)  {edits}  y = ConcatFromSequence<axis=0>(t) }}"""
    assert ops_left(text, FILLED, first=0, last=-1) == left


@pytest.mark.parametrize(("keepdims", "dims", "left"), [(0, "?", "Gather"), (1, "?,?", "Gather Unsqueeze")])
def test_any_row_is_read_without_a_sequence(keepdims, dims, left):
    text = f"""g (float[a,b] x, int64 place) => (float[{dims}] y) {{
        s = SplitToSequence<keepdims={keepdims}>(x)  y = SequenceAt(s, place) }}"""
    assert ops_left(text, [size | {"place": place} for size in FILLED for place in (0, -1)]) == left


@pytest.mark.parametrize("opset", [15, 18])
@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("optional(int64[1]) y", "y = Optional(one)"),
        ("bool y", "o = Optional(one)  y = OptionalHasElement(o)"),
        ("int64[2] z, optional(int64[2]) y", "z = Shape(x)  y = Optional(z)"),
        ("optional(float[?,?]) y, optional(float[?,?]) z", "y = Optional(x)  z = Optional(x)"),
    ],
)
def test_an_optional_is_not_replaced_by_its_content(outputs, body, opset):
    assert "Optional" in ops_left(f"g (float[a,b] x) => ({outputs}) {{ {body} }}", opset=opset, one=[1]).split()


def test_a_branch_goes_on_giving_an_optional():
    text = """g (bool c) => (optional(int64[1]) y) {
        y = If(c) <then_branch = t () => (optional(int64[1]) some) { some = Optional(one) },
                   else_branch = e () => (optional(int64[1]) none) { none = Optional<type=int64[1]>() }> }"""
    assert ops_left(text, [{"c": True}, {"c": False}], one=[1]) == "If Optional Optional"


def test_a_sequence_that_is_an_output_is_not_copied_by_identity():
    text = """g (float[a,b] x) => (seq(float[?,?]) y, seq(float[?,?]) z) {
        y = SequenceConstruct(x, x)  z = SequenceConstruct(x, x) }"""
    assert ops_left(text, opset=13) == "SequenceConstruct SequenceConstruct"
