"""A caller of streamed models that knows only what the manual says."""

import itertools

import numpy as np
import onnx
import pytest

import symdims
from tests.support import dims_of, session

WAYS = [(1,), (3, 1, 5, 2), (1 << 20,)]


def run(model, feed, optimized=True):
    runner = session(model, optimized)
    names = [each.name for each in runner.get_outputs()]
    taken = [each.name for each in runner.get_inputs()]
    return lambda more={}: dict(zip(names, runner.run(None, {name: (feed | more)[name] for name in taken})))


def first_state(model, step, feed):
    sizes = {dim: size for info in model.graph.input for dim, size in zip(dims_of(info), feed[info.name].shape)}
    state = {}
    for info in step.graph.input:
        if info.name.startswith("past."):
            shape = [dim if isinstance(dim, int) else sizes.get(dim, 0) for dim in dims_of(info)]
            state[info.name] = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type))
    return state


def in_pieces(model, once, step, feed, pieces, dim="seq"):
    """Return the outputs of each call, where the lengths of the pieces repeat `pieces`."""
    axes = {info.name: dims_of(info).index(dim) for info in model.graph.input if dim in dims_of(info)}
    length = next(feed[name].shape[axis] for name, axis in axes.items())
    ends = [*itertools.takewhile(lambda end: end < length, itertools.accumulate(itertools.cycle(pieces))), length]
    run_step = run(step, feed | (run(once, feed)() if once else {}))
    state = first_state(model, step, feed)
    calls = []
    for start, end in zip([0, *ends], ends):
        piece = {name: feed[name].take(range(start, end), axis) for name, axis in axes.items()}
        calls.append(run_step(piece | state | {"last": np.array(end == length)}))
        state = {name: calls[-1][name.replace("past.", "present.", 1)] for name in state}
    return calls


def check_stream(model, *feeds, axis=1, real=None, dim="seq", **options):
    """Stream `model`, and compare with the original. `axis` joins the outputs; None takes those of the last call.

    `real` gives the positions to compare for a feed. Returns the two models.
    """
    once, step = symdims.stream(model, dim, **options)
    for feed, pieces in itertools.product(feeds, WAYS):
        calls = in_pieces(model, once, step, feed, pieces, dim)
        for name, wanted in run(model, feed, optimized=False)().items():
            got = calls[-1][name] if axis is None else np.concatenate([call[name] for call in calls], axis)
            assert got.shape == wanted.shape
            where = ... if real is None else real(feed)
            np.testing.assert_allclose(got[where], wanted[where], rtol=1e-3, atol=1e-4)
    return once, step


def refusal(model, dim="seq", **options):
    with pytest.raises(symdims.SymdimsError, match="cannot stream") as error:
        symdims.stream(model, dim, **options)
    return str(error.value)


def interface(model):
    return {info.name: tuple(dims_of(info)) for info in model.graph.input}
