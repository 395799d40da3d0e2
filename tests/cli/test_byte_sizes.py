import argparse

import onnx
import pytest

from symdims._cli.command import main
from symdims._cli.values import byte_size
from tests.support import op_counts, parse


@pytest.mark.parametrize(
    ("text", "size"),
    [("0", 0), ("4096", 4096), ("12 b", 12), ("1MB", 10**6), ("4 GiB", 2**32), ("500m", 5 * 10**8), ("1.5ki", 1536)],
)
def test_a_size_is_read_as_people_type_it(text, size):
    assert byte_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1", "1.5", "1e6", "1iB", "1,000", "4 GB RAM", "9" * 5000])
def test_anything_else_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="expected a size"):
        byte_size(text)


@pytest.mark.parametrize(("limit", "left"), [("7kB", "Range"), ("8 KiB", "Identity")])
def test_the_flag_limits_folding(tmp_path, limit, left):
    paths = [str(tmp_path / name) for name in ("in.onnx", "out.onnx")]
    onnx.save(parse("g () => (int64[?] y) { y = Range(zero, n, one) }", zero=0, n=1000, one=1), paths[0])
    assert main([*paths, "--no-verify", "--fold-limit", limit]) == 0
    assert op_counts(onnx.load(paths[1])) == {left: 1}
    assert main([*paths, "--infer-only", "--fold-limit", "0"]) == 2
