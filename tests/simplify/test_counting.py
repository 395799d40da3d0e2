"""Differences of positions are constants, unless the positions do not count up evenly."""

import numpy as np
import pytest

from tests.support import check_optimization, feed, op_counts, parse


def packed_sequences(before_first, start=0):
    """This is `CumSum(diff(positions, prepend=positions[:, :1] - before_first) != 1)`."""
    text = """g (float[batch,seq] x) => (float[?,?] y) {
        shape = Shape(x) n = Gather(shape, one) r = Range(zero, n, one) positions = Expand(r, shape)
        first = Slice(positions, start, behind, at1) before = Sub(first, gap) all = Concat<axis=1>(before, positions)
        later = Slice(all, at1, far, at1) earlier = Slice(all, at0, back, at1) steps = Sub(later, earlier)
        is_next = Equal(steps, one) is_new = Not(is_next) flags = Cast<to=7>(is_new) numbers = CumSum(flags, one)
        floats = Cast<to=1>(numbers) y = Add(x, floats) }"""
    scalars = {"zero": np.int64(0), "one": np.int64(1), "gap": np.int64(before_first)}
    return parse(text, at0=[0], at1=[1], far=[2**63 - 1], back=[-1], start=[start], behind=[start + 1], **scalars)


@pytest.mark.parametrize("before_first, start, sums", [(1, 0, 0), (2, 0, 1), (1, 1, 1)])
def test_the_search_for_packed_sequences(before_first, start, sums):
    model = packed_sequences(before_first, start)
    result = check_optimization(model, feed(model, batch=2, seq=5), feed(model, batch=1, seq=2))
    assert op_counts(result).get("CumSum", 0) == sums
