import pytest

from tests.simplify.random_models import SIZES, random_model
from tests.simplify.support import simplified
from tests.support import feed, session, stripped


def runnable_sizes(model):
    original, sizes = session(stripped(model)), []
    for size in SIZES:
        try:
            original.run(None, feed(model, **size))
        except Exception:  # a computed 0 in a Reshape, or a -1 beside one
            continue
        sizes.append(size)
    return sizes


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 15, 21])
@pytest.mark.parametrize("seed", range(12))
def test_outputs_stay_at_every_size_that_the_original_takes(seed, opset):
    model = random_model(seed, opset)
    simplified(model, runnable_sizes(model))
