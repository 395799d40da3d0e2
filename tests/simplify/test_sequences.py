import pytest

from tests.simplify.support import FILLED, ops_left


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(("axis", "left"), [(1, "Concat Split"), (0, "Concat SequenceAt SequenceAt SplitToSequence")])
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
