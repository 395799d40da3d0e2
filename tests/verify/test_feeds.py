import numpy as np
import pytest

import symdims
from symdims import SymdimsError
from symdims._verify import read_feeds, verify
from tests.support import parse

MODEL = parse("g (float[n,3] x, int64[n] i) => (float[n,3] y) { r = Gather(table, i) y = Add(x, r) }", table=(4, 3))
X, INDICES = np.ones((2, 3), np.float32), np.array([0, 3])


def test_one_feed_or_several():
    assert verify(MODEL, MODEL, {"x": X, "i": INDICES}).sizes == ({"n": 2},)
    result = verify(MODEL, MODEL, [{"x": X, "i": INDICES}, {"x": X[:1], "i": INDICES[:1]}])
    assert result and result.sizes == ({"n": 2}, {"n": 1})


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"x": X}, "the given inputs: input 'i' is missing"),
        ({"x": X, "i": INDICES, "j": X}, "'j' is not an input; the inputs are 'x', 'i'"),
        ({"x": X.astype(float), "i": INDICES}, "'x' is float64, but the model takes float32"),
        ({"x": X[0], "i": INDICES}, "'x' has rank 1, but the model takes rank 2"),
        ({"x": X.T, "i": INDICES}, r"'x' has shape \[3, 2\]"),
        ({"x": [[1], [2, 3]], "i": INDICES}, "'x' is not an array"),
        ({"x": X, "i": INDICES[:1]}, "'i' has n=1, but other axes make it 2"),
        ([{"x": X, "i": INDICES}, {"x": X, "i": INDICES + 1}], "feed 1: the original fails: Gather.*out of"),
        ([], "non-empty"),
        (X, "must be a mapping"),
        (3, "must be a mapping"),
    ],
)
def test_bad_feeds_name_their_cause(feeds, cause):
    with pytest.raises(SymdimsError, match=cause):
        verify(MODEL, MODEL, feeds)


def test_a_feed_must_keep_to_the_pins():
    with pytest.raises(SymdimsError, match="assumes n == 5"):
        verify(MODEL, symdims.optimize(MODEL, dims={"n": 5}), {"x": X, "i": INDICES})


def test_reading_one_feed_or_several(tmp_path):
    np.savez(tmp_path / "one.npz", **{"x:0": X})
    (feed,) = read_feeds(tmp_path / "one.npz")
    np.testing.assert_equal(feed, {"x:0": X})
    np.savez(tmp_path / "two.npz", **{"10:x:0": X, "2:x:0": X[:1], "2:i": INDICES})
    np.testing.assert_equal(read_feeds(tmp_path / "two.npz"), [{"x:0": X[:1], "i": INDICES}, {"x:0": X}])


def test_unreadable_files(tmp_path):
    np.save(tmp_path / "array.npy", X)
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.savez(tmp_path / "nothing.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "objects.npz").read_bytes()[:40])
    causes = {"array.npy": "not an .npz", "objects.npz": "'x' holds Python objects", "nothing.npz": "no arrays"}
    for name, cause in (causes | {"cut.npz": "zip", "missing.npz": "No such file"}).items():
        with pytest.raises(SymdimsError, match=f"cannot read .*{name}: .*{cause}"):
            read_feeds(tmp_path / name)
