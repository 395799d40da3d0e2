import symdims
from tests.support import assert_same_outputs, feed, parse


def test_no_assumption_answers_a_test_of_a_name_that_it_makes_equal():
    """Unless `b` is 0 and so copies `a`, the Reshape makes the two one name."""
    text = """g (float[a,b] x, float[a,2] z) => (y, is_filled) {
        n = Shape<start=1>(x)  target = Concat<axis=0>(n, n)  r = Reshape(x, target)  y = Concat<axis=1>(r, z)
        m = Shape<start=1>(x)  is_filled = Greater(m, zero) }"""
    model = parse(text, zero=[0])
    assert_same_outputs(model, symdims.optimize(model), [feed(model, a=n, b=n) for n in (0, 2)], optimized=False)
