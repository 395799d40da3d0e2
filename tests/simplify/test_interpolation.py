"""For the target `cpu`, a cubic Resize of a stored table becomes two MatMuls."""

import numpy as np
import pytest

from tests.simplify.support import simplified
from tests.support import op_counts, parse

# The table is 5 x 4. One axis or both may keep their size, grow or shrink.
SIZES = [{"a": a, "b": b} for a, b in [(5, 4), (5, 9), (2, 4), (1, 1), (11, 3)]]


def matmuls(attributes, table=(1, 16, 5, 4), **options):
    channels = np.shape(table)[1] if isinstance(table, np.ndarray) else table[1]
    body = f"s = Shape(x) y = Resize<{attributes}>(table, , , s)"
    model = parse(f"g (float[1, {channels}, a, b] x) => (float[?, ?, ?, ?] y) {{ {body} }}", 19, table=table)
    result = simplified(model, SIZES, **{"target": "cpu"} | options)
    return op_counts(result)["MatMul"]


@pytest.mark.parametrize("more", ["exclude_outside=0", "exclude_outside=1, cubic_coeff_a=-0.5", "antialias=1"])
@pytest.mark.parametrize(
    "mode", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
def test_a_cubic_resize_of_a_table_becomes_matmuls(mode, more):
    assert matmuls(f'mode="cubic", coordinate_transformation_mode="{mode}", {more}') == 2


def test_near_misses_stay():
    table = np.ones((1, 16, 5, 4), np.float32)
    table[0, 0, 0, 0] = np.inf
    assert not matmuls('mode="cubic"', table)
    assert not matmuls('mode="cubic"', (1, 3, 5, 4))
    assert not matmuls('mode="linear"')
    assert not matmuls('mode="cubic", axes=[0, 1, 2, 3]')
    assert not matmuls('mode="cubic"', target="ort")
    assert not matmuls('mode="cubic"', skip=["interpolation"])
