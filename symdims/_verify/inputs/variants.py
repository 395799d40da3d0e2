"""This module changes the values of a feed in the ways that the models themselves point to.

Random values never cross a bound such as 255, never leave a detector without detections, and never
override an initializer. A rewrite that is wrong only there would pass.

Some faults stay out of reach: a threshold behind a norm or a table lookup, the thresholds between
the least and the greatest element of a constant, and an epsilon that is changed but too small to
matter at 1e-4, or that guards a value which zero inputs do not make 0.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Atom, symbols
from symdims._graph.walks import all_nodes, given_inputs
from symdims._inference.result import Inference
from symdims._sizes.solver import Sizes
from symdims._verify.inputs.boundary_sizes import COMPARING
from symdims._verify.inputs.feeds import Feed, lacks_numpy_type
from symdims._verify.inputs.input_space import InputSpace, shape_at
from symdims._verify.inputs.values import Role, keeps_values, role_of, tables_indexed_by
from symdims._verify.lineage import ancestors, element_sources, sizing

_BOUND_ATTRIBUTES = {"Clip": ("min", "max"), "ThresholdedRelu": ("alpha",), "Shrink": ("lambd",)}
# These give the operand from the result `y`: if the constant `k` comes second, and if it comes first.
_INVERSES: dict[str, tuple[Callable[[float, float], float], ...]] = {
    "Add": (lambda y, k: y - k, lambda y, k: y - k),
    "Sub": (lambda y, k: y + k, lambda y, k: k - y),
    "Mul": (lambda y, k: y / k, lambda y, k: y / k),
    "Div": (lambda y, k: y * k, lambda y, k: k / y),
}
_SIGNS = {"Neg": (-1,), "Abs": (1, -1), "Relu": (1,), "Clip": (1,)}
_BENT_AT_ZERO = {"Abs", "Celu", "Elu", "Gelu", "LeakyRelu", "PRelu", "Relu", "Selu", "Sign", "Softplus"}
_COUNTED_OPERANDS = {"NonZero": 0, "Compress": 1, "NonMaxSuppression": 1}
_FLOATS = {dtype for dtype in ir.DataType if dtype.is_floating_point()}
_MAX_THRESHOLD = 2**24  # Larger ones stand for infinity.
_MIN_SCALE, _MAX_SCALE, _MAX_FLOAT16_SCALE = 2**-50, 2**20, 2**10
_TINY = 2**-13  # This is nearly the least that float16 holds in full precision.
_SMALL, _LARGE = 0.01, 4  # These are the magnitudes of the ordinary runs.
_SATURATING = 20  # A Sigmoid of this is beyond any threshold.
_FEW_ELEMENTS = 8
_MAX_STORED = 2**22
_MAX_TRACED = 1000  # Each vector of constants on the way doubles the thresholds.


class Variant(NamedTuple):
    """Other values for some inputs of a feed. The first of `options` that the original runs is used."""

    label: str
    options: list[Feed]
    is_exact: bool = False  # Some values lie exactly on a threshold.
    is_owed: bool = False  # If the original runs no option, the verdict says so.
    is_last: bool = False  # It is a long shot, or may be slow, so it must displace no other run.
    is_degenerate: bool = False  # See `Trial`.


class _Threshold(NamedTuple):
    value: ir.Value
    number: float
    is_exact: bool = True  # No arithmetic stands between `value` and the comparison.


def around_thresholds(models: Sequence[Inference], feed: Feed) -> Iterator[Variant]:
    """Put values on both sides of each constant that a tensor is compared with.

    Where the tensor cannot be traced back to an input, the inputs that feed it are scaled instead.
    """
    traced: dict[tuple[str, float], bool] = {}
    untraced: dict[float, list[ir.Value]] = {}
    data: Feed = {}
    unscalable: set[str | None] = set()
    for shapes in models:
        graph = shapes.model.graph
        data |= _data(shapes, feed)
        unscalable.update(value.name for value in graph.inputs if _holds_indices(value, shapes))
        unscalable.update(name for name in sizing(graph) if name in data and not _is_bulk(data[name]))
        for value, number, is_exact in _thresholds(shapes):
            if value.name in data and value.graph is graph:
                traced[value.name, number] = is_exact or traced.get((value.name, number), False)
                continue
            for scale in _scales(number):
                untraced.setdefault(scale, []).append(value)
    for (name, number), is_exact in traced.items():
        for array in _near(number, data[name], is_exact):
            yield Variant(f"{name!r} around {number:.6g}", [{name: array}], is_exact)
    for scale, values in untraced.items():
        sources = {value.name for value in ancestors(values, step=element_sources)} - unscalable
        changes = _scaled({name: array for name, array in data.items() if name in sources}, scale)
        bulk = {name: array for name, array in changes.items() if _is_bulk(array)}
        if bulk:
            yield Variant(f"inputs of magnitude {scale:.2g}", [bulk])
        if len(bulk) < len(changes):  # The others may be settings, which the original rejects.
            yield Variant(f"all inputs of magnitude {scale:.2g}", [changes], is_last=True)


def empty_and_full(shapes: Inference, feed: Feed) -> Iterator[Variant]:
    """Move all elements to one side, so that a count such as the detections is 0 once and large once."""
    deciding: list[ir.Value] = []
    names: set[Atom] = set()
    for node in all_nodes(shapes.model.graph):
        position = _COUNTED_OPERANDS.get(node.op_type, len(node.inputs))
        deciding += filter(None, node.inputs[position : position + 1])
        names.update(*map(symbols, shapes[node.outputs[0]].shape or ()))
    # A count may also be a sum of comparisons, at which a Slice ends.
    origins = [origin.value for name, origin in shapes.origins.items() if name in names and not origin.declarable]
    sources = set(ancestors(deciding + origins, step=element_sources))
    if not sources:
        return
    # A mask is only emptied where it is itself what is counted, and not where it steers attention.
    counted = set(ancestors(deciding, lambda value: shapes[value].dtype not in _FLOATS, element_sources))
    data = _data(shapes, feed)
    bounds = [abs(each.number) for each in _thresholds(shapes) if each.value.name in data]
    distance = max(_SATURATING, 2 * max(bounds, default=0))
    deciding_sizes = sizing(shapes.model.graph)  # A large setting among these may take any memory.
    data = {name: array for name, array in data.items() if _is_bulk(array) or name not in deciding_sizes}
    low, high = {}, {}
    for value in filter(sources.__contains__, shapes.model.graph.inputs):
        name = value.name or ""
        array = feed.get(name)
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
            continue
        if array.dtype.kind == "f" and name in data:
            far = np.minimum(distance + np.abs(array, dtype=float), np.finfo(array.dtype).max)
            low[name], high[name] = np.array(-far, array.dtype), np.array(far, array.dtype)
        elif value in counted and (array.dtype.kind != "f" or role_of(value) is Role.MASK):
            low[name], high[name] = np.zeros_like(array), np.ones_like(array)
    for side, arrays in (("low", low), ("high", high)):
        for name in arrays:  # One input may hold the scores and another the threshold.
            yield Variant(f"{side} values in {name!r}", [{name: arrays[name]}])
        if len(arrays) > 1:
            yield Variant(f"{side} values in all inputs", [arrays])


def near_zero(shapes: Inference, feed: Feed) -> Iterator[Variant]:
    """Only here does a small epsilon count. Settings stay as they are, if there is other data."""
    floats = {name: array for name, array in _data(shapes, feed).items() if array.dtype.kind == "f"}
    data = {name: array for name, array in floats.items() if _is_bulk(array)} or floats
    if data:
        zeros = {name: np.zeros_like(array) for name, array in data.items()}
        yield Variant("inputs of 0", [zeros], is_last=True, is_degenerate=True)
        yield Variant(f"inputs of magnitude {_TINY:.2g}", [_scaled(data, _TINY)], is_last=True)


def not_finite(shapes: Inference, feed: Feed) -> Iterator[Variant]:
    """A model that tests an input for NaN or infinity expects to get some."""
    for value in shapes.model.graph.inputs:
        array = feed.get(value.name or "")
        for op_type, numbers in (("IsNaN", [np.nan]), ("IsInf", [np.inf, -np.inf])):
            if isinstance(array, np.ndarray) and any(node.op_type == op_type for node in value.consumers()):
                changed = array.copy()
                changed.flat[: len(numbers)] = numbers
                yield Variant(f"{numbers[0]} in {value.name!r}", [{value.name or "": changed}])


def overridden(space: InputSpace, sizes: Sizes) -> Iterator[Variant]:
    """Override the weights together. Each setting changes alone, since the original may reject it."""
    weights = {}
    for name, default in _defaults(space.overridable).items():
        if default.dtype.kind == "f" and default.size > _FEW_ELEMENTS:
            weights[name] = _others(default)[0]
        else:
            options = [{name: other} for other in _others(default) if not np.array_equal(other, default)]
            if options:
                yield Variant(f"another value for {name!r}", options, is_owed=True)
        dims = space.shapes[space.shapes.model.graph.initializers[name]].shape
        if dims is not None and shape_at(dims, sizes) != default.shape:
            options = [{name: np.resize(each, shape_at(dims, sizes))} for each in (*_others(default), default)]
            yield Variant(f"another shape for {name!r}", options)
    if weights:
        yield Variant("other values for the weights that are inputs", [weights], is_owed=True)


def lost_readers(space: InputSpace, rewritten: ir.Graph) -> dict[ir.Value, int]:
    """Return the overridable inputs that reach an output through fewer nodes than before, and through how many.

    That is a suspicion and no fault: a reader may have been a duplicate, or in a branch that never runs.
    """
    if not space.overridable:
        return {}
    before, after = _readers(space.shapes.model.graph), _readers(rewritten)
    return {value: after[value.name] for value in space.overridable if after[value.name] < before[value.name]}


def far_from_default(graph: ir.Graph, values: Iterable[ir.Value]) -> Iterator[Variant]:
    """Near its default, a limit may never be reached, and an epsilon has no effect."""
    deciding_sizes = sizing(graph)
    for number, (name, default) in itertools.product((1, 0, -1, 100), _defaults(values).items()):
        kinds = "fi" if number < 0 else "fiu"
        if default.dtype.kind in kinds and (number <= 1 or name not in deciding_sizes):
            yield Variant(f"{name!r} set to {number}", [{name: np.full_like(default, number)}])


def _data(shapes: Inference, feed: Feed) -> Feed:
    """Return the arrays of `feed` that are neither masks nor empty."""
    data = {}
    for value in shapes.model.graph.inputs:
        array = feed.get(value.name or "")
        if isinstance(array, np.ndarray) and array.size and role_of(value) not in (Role.MASK, Role.BIAS):
            data[value.name or ""] = array
    return data


def _holds_indices(value: ir.Value, shapes: Inference) -> bool:
    """Positions and lengths count too."""
    is_integer = value.dtype is not None and value.dtype.is_integer()
    return is_integer and (role_of(value) is not Role.DATA or bool(tables_indexed_by(value, shapes)))


def _is_bulk(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and array.size >= _FEW_ELEMENTS


def _thresholds(shapes: Inference) -> Iterator[_Threshold]:
    for node in all_nodes(shapes.model.graph):
        operands = given_inputs(node)
        for name in _BOUND_ATTRIBUTES.get(node.op_type, ()):
            bound = node.attributes.get_float(name)
            if bound is not None:
                yield from _traced_back(_Threshold(operands[0], bound), shapes)
        if node.op_type in _BENT_AT_ZERO and operands:  # As in `Relu(x - 255)`.
            bends = _traced_back(_Threshold(operands[0], 0), shapes)
            yield from (each for each in bends if abs(each.number) > _LARGE / 2)
        if node.op_type in COMPARING:
            constants = {value: _constants(value, shapes) for value in operands}
            for value, number in itertools.product(operands, itertools.chain(*constants.values())):
                if not constants[value]:
                    yield from _traced_back(_Threshold(value, number), shapes)


def _constants(value: ir.Value, shapes: Inference) -> list[float]:
    """Return the least and the greatest element, if they are known."""
    elements = shapes[value].elements or shapes[value].extremes
    node = value.producer()
    while not elements and node is not None and keeps_values(node) and node.inputs[0] is not None:
        value = node.inputs[0]
        elements, node = shapes[value].elements, value.producer()
    if elements:
        numbers = [each for each in elements if isinstance(each, int | float)]
        return sorted({min(numbers), max(numbers)}) if len(numbers) == len(elements) else []
    stored = shapes.stored(value)
    if stored is None or stored.size > _MAX_STORED or stored.dtype.numpy().kind not in "fiu":
        return []
    array = stored.numpy()
    finite = array[np.isfinite(array)]
    return sorted({finite.min().item(), finite.max().item()}) if finite.size else []


def _traced_back(threshold: _Threshold, shapes: Inference) -> Iterator[_Threshold]:
    """Yield the same threshold on the earliest values from which the compared one follows elementwise."""
    pending = [threshold]
    seen: set[_Threshold] = set()
    while pending and len(seen) < _MAX_TRACED:
        threshold = pending.pop()
        if abs(threshold.number) <= _MAX_THRESHOLD and threshold not in seen:
            seen.add(threshold)
            earlier = list(_on_operands(threshold, shapes))
            pending += earlier
            if not earlier:
                yield threshold


def _on_operands(threshold: _Threshold, shapes: Inference) -> Iterator[_Threshold]:
    value, number, is_exact = threshold
    node = value.producer()
    if node is None or not node.inputs or node.inputs[0] is None:
        return
    if keeps_values(node) or node.op_type in _SIGNS:
        for sign in _SIGNS.get(node.op_type, (1,)):
            yield _Threshold(node.inputs[0], sign * number, is_exact)
    for inverse, operand, other in zip(_INVERSES.get(node.op_type, ()), node.inputs, node.inputs[::-1]):
        divides_by_zero = node.op_type == "Div" and operand is not node.inputs[0] and number == 0
        if operand is not None and other is not None and not divides_by_zero:
            for constant in filter(None, _constants(other, shapes)):
                yield _Threshold(operand, inverse(number, constant), False)


def _near(number: float, like: NDArray[Any], is_exact: bool) -> list[NDArray[Any]]:
    """Return arrays with elements on both sides of `number`. A small input takes one value at a time."""
    if like.dtype.kind in "iu":
        limits = np.iinfo(like.dtype)
        nearest = round(number)
        values = np.clip([nearest + 1, nearest, nearest - 1, 2 * nearest + 3], limits.min, min(limits.max, 2**62))
    elif like.dtype.kind == "f" and 2 * abs(number) < float(np.finfo(like.dtype).max):
        offsets = [0.9, -0.7, 0.02, -0.02]
        if is_exact:  # After arithmetic, rounding would decide the side.
            offsets.append(0)
        values = number + (abs(number) or 1) * np.array(offsets)
    else:
        return []
    if like.size < _FEW_ELEMENTS:
        return [np.full_like(like, value) for value in values]
    drawn = np.random.default_rng(0).permutation(np.resize(values, like.size))
    return [drawn.reshape(like.shape).astype(like.dtype)]


def _scales(number: float) -> list[float]:
    """Scales are powers of 4, so that similar thresholds share a run."""
    magnitude = abs(number)
    wanted = [magnitude / 16]
    if magnitude >= _SMALL:  # The second allows for layers that shrink their input.
        wanted = [4 * magnitude, 256 * magnitude]
    kept = [min(scale, _MAX_SCALE) for scale in wanted if scale >= _MIN_SCALE and not _SMALL < scale <= _LARGE]
    return [4.0 ** round(math.log(scale, 4)) for scale in kept]


def _scaled(data: Feed, scale: float) -> Feed:
    """Scale each array as far as its type allows. Bytes are left out, since they span their range already."""
    scaled = {}
    for name, array in data.items():
        if array.dtype == np.float16:
            scaled[name] = np.array(array * min(scale, _MAX_FLOAT16_SCALE), array.dtype)
        elif array.dtype.kind == "f":
            scaled[name] = np.array(array * scale, array.dtype)
        elif array.dtype.kind in "iu" and array.dtype.itemsize > 1 and scale > 1:
            scaled[name] = np.array(np.minimum(array * scale, np.iinfo(array.dtype).max), array.dtype)
    return scaled


def _defaults(values: Iterable[ir.Value]) -> Feed:
    defaults = {}
    for value in values:
        if value.name and value.const_value is not None and not lacks_numpy_type(value):
            array = value.const_value.numpy()
            defaults[value.name] = array.astype(str).astype(object) if array.dtype.kind == "S" else array
    return defaults


def _others(default: NDArray[Any]) -> list[NDArray[Any]]:
    """Return other values, in the order in which they are tried. Floats keep their sign, as a variance must."""
    candidates: list[Any]
    if default.dtype.kind == "f":
        factors = np.random.default_rng(0).uniform(0.5, 0.8, default.shape)
        candidates = [np.where(default == 0, factors / 4, default * factors), np.where(default == 1, 1, default * 2)]
    elif default.dtype.kind in "iu":
        array = np.atleast_1d(default)
        candidates = [array + 1, array - 1, np.roll(array, 1), array[::-1], array * 2, array // 2, array * 0]
    elif default.dtype.kind == "b":
        candidates = [~default]
    else:
        candidates = [np.full(default.shape, "other")]
    return [np.array(each, default.dtype, order="C").reshape(default.shape) for each in candidates]


def _readers(graph: ir.Graph) -> Counter[str | None]:
    read = list(graph.outputs)
    for value in ancestors(graph.outputs, step=element_sources):
        read += element_sources(value)
    return Counter(value.name for value in read if value.graph is graph)
