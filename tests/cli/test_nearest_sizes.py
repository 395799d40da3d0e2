import numpy as np
import pytest

from tests.support import TESTDATA, feed, load


def test_a_pin_against_an_assumption(run):
    status, _, err = run(TESTDATA / "corpus/bert.ts.onnx", "--dim", "seq=20", "--assume", "seq % 8 == 0")
    assert status == 2
    assert err.endswith("the nearest valid sizes are seq=16 (below) or seq=24 (above)\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "Add_1' cannot run: the model needs seq <= 64; the nearest valid size is seq=64 (below)"),
        (["--no-verify", "--benchmark"], "the nearest valid size is seq=64 (below)"),
        (["--assume", "seq % 12 == 0"], "the nearest valid size is seq=60 (below)"),
    ],
)
def test_inputs_of_a_wrong_size(run, options, cause):
    np.savez("feeds.npz", **feed(load("corpus/bert.ts"), batch=2, seq=70))
    status, _, err = run(TESTDATA / "corpus/bert.ts.onnx", "out.onnx", "--inputs", "feeds.npz", *options)
    assert status == 2
    assert cause in err
