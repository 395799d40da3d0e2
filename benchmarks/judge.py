"""Hold a tool's result against what the original model really does. Uses no part of symdims."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from benchmarks.feeds import Feed
from benchmarks.formulas import evaluate
from benchmarks.isolation import one_line
from benchmarks.runtime import Shapes, session

Claim = list[int | str | None] | None

_TOLERANCE_BY_BYTES = {2: 2e-2, 4: 1e-3, 8: 1e-9}
_QUANTIZED_TOLERANCE = 3e-2  # a last-bit difference can move a value by a whole step


@dataclass
class Verdict:
    exact: set[str]
    false: dict[str, str] = field(default_factory=dict)  # by tensor, what is wrong


def judge_claims(model: onnx.ModelProto, feeds: Sequence[Feed], truth: Sequence[Shapes]) -> Verdict:
    """A tensor is exact when each dim is a number, or a formula of input dims, that is true on every feed."""
    graph = model.graph
    claims = {info.name: _claim(info) for info in [*graph.input, *graph.value_info, *graph.output]}
    verdict = Verdict(exact=set(truth[0]))
    for feed, shapes in zip(feeds, truth):
        given: dict[str, int] = {}
        for name, array in feed.items():
            for dim, size in zip(claims.get(name) or [], array.shape):
                if isinstance(dim, str) and given.setdefault(dim, size) != size:
                    verdict.false.setdefault(name, f"{name}: {dim} is both {given[dim]} and {size}")
        seen = dict(given)
        for name, shape in shapes.items():
            claim = claims.get(name)
            if claim is None or None in (_size(dim, given) for dim in claim):
                verdict.exact.discard(name)
            if claim is not None and not _holds(claim, shape, seen):
                verdict.false.setdefault(name, f"{name}: says {claim}, is {list(shape)}")
    verdict.exact -= verdict.false.keys()
    return verdict


def judge_rewrite(
    model: onnx.ModelProto | Path, feeds: Sequence[Feed], expected: Sequence[Mapping[str, np.ndarray]], quantized: bool
) -> str:
    """Say why `model` is broken, or return "" if its outputs are right and it also runs with default options."""
    try:
        plain, default = session(model), session(model, optimized=True)
        for feed, outputs in zip(feeds, expected):
            for (name, wanted), actual in zip(outputs.items(), plain.run(list(outputs), feed)):
                if not is_close(wanted, actual, quantized):
                    return f"{name} differs"
            default.run(None, feed)
    except Exception as error:  # ONNX Runtime's errors have no common base
        return one_line(error)
    return ""


def _claim(info: onnx.ValueInfoProto) -> Claim:
    if not info.type.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in info.type.tensor_type.shape.dim
    ]


def _size(dim: int | str | None, sizes: Mapping[str, int]) -> object:
    return evaluate(dim, sizes) if isinstance(dim, str) else dim


def _holds(claim: Sequence[int | str | None], shape: tuple[int, ...], seen: dict[str, int]) -> bool:
    """A name that is no formula takes the first size that it meets, in `seen`, and must keep it."""
    if len(claim) != len(shape):
        return False
    for dim, size in zip(claim, shape):
        if isinstance(dim, str) and evaluate(dim, seen) is None:
            seen[dim] = size
    return all(_size(dim, seen) in (None, size) for dim, size in zip(claim, shape))


def is_close(expected: np.ndarray, actual: np.ndarray, quantized: bool) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    tolerance = _QUANTIZED_TOLERANCE if quantized else _TOLERANCE_BY_BYTES[expected.itemsize]
    ordinary = np.abs(expected[np.abs(expected) < 1e4])  # mask fill values set no scale
    scale = float(ordinary.max(initial=0.01))
    return np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
