"""This module guesses what each input dim is for, and gives it a customary size to start from.

A wrong guess costs a run, and never a wrong verdict: the search then grows the sizes by the
formulas inside the model.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, symbol
from symdims._graph.walks import all_nodes
from symdims._inference.declared import declared_dims
from symdims._inference.result import Inference
from symdims._ops.tensor import TensorSequence
from symdims._sizes.solver import Sizes

_CACHE = re.compile("past|cache", re.IGNORECASE)
_ENCODER = re.compile(r"(\b|_)enc|encoder", re.IGNORECASE)
_SEQUENCE_AXES = {"Softmax": -1, "RNN": 0, "GRU": 0, "LSTM": 0}


class DimKind(Enum):
    BATCH = auto()
    CACHE = auto()
    TOTAL = auto()  # A mask's length, which covers the cache and the new tokens.
    WIDTH = auto()  # The head size of a cache, where it is a name and an output shows its size.
    PIXELS = auto()
    LENGTH = auto()


class Wishes(NamedTuple):
    """The dims of each kind take these sizes in order."""

    batch: tuple[int, ...]
    lengths: tuple[int, ...]
    cache: tuple[int, ...]
    pixels: tuple[int, ...]
    spare: int = 0  # A mask is this much longer than it needs to be.
    samples: int | None = None  # The length of a waveform, if it is not one of `lengths`.


class Tying(Enum):
    """These dims get one size, in case the model needs that and inference has not found it."""

    NONE = auto()
    KIND = auto()
    INNER = auto()  # Every dim but an input's last is a batch, as in a recurrent state.
    ALL = auto()


class Fallback(NamedTuple):
    """A way to depart from the wishes, if the model rejects them."""

    tying: Tying = Tying.NONE
    length: int | None = None  # A customary size for every length and image side.
    single: bool = False  # The batch is 1.
    integers: int | None = None  # The value of every integer that has no known role.


def _fallbacks() -> list[Fallback]:
    customary = (16, 64, 224, 256, 512, 384, 640, 1024, 16000)
    found = [Fallback(), Fallback(Tying.KIND), Fallback(Tying.INNER)]
    found += [Fallback(Tying.KIND, integers=1), Fallback(Tying.KIND, integers=0)]
    found += [Fallback(Tying.KIND, single=True), Fallback(Tying.ALL)]
    for length in customary:
        found += [Fallback(Tying.KIND, length), Fallback(Tying.INNER, length)]
    for length in (1, *customary):
        found.append(Fallback(Tying.INNER, length, single=True))
    return found


FALLBACKS = _fallbacks()
# One input of 128 tokens, 224 pixels a side, or a second of speech.
TYPICAL = Wishes((1,), (128,), (0,), (224,), samples=16000)
# One token after a cache of 128. A second length is an encoder's.
TYPICAL_STEP = TYPICAL._replace(lengths=(1, 128), cache=(128,))


class DimKinds:
    """Each free input dim gets its kind from the first input that has it. Masks are asked last."""

    def __init__(self, shapes: Inference) -> None:
        self._widths = _sizes_shown_by_outputs(shapes)
        self._sequences = _sequence_dims(shapes)
        self._last: set[Dim] = set()
        self._waveforms: set[Dim] = set()
        found: dict[str, DimKind] = {}
        for value in sorted(shapes.model.graph.inputs, key=is_mask):
            dims = input_shape(shapes, value)
            if not dims or value.const_value is not None:
                continue
            self._last.add(dims[-1])
            is_float = value.dtype is not None and value.dtype.is_floating_point()
            if is_float and not is_mask(value) and set(dims[1:-1]) <= {1}:
                self._waveforms.add(dims[-1])
            for axis, dim in enumerate(dims):
                name = name_of(dim)
                if name is not None and name not in found:
                    found[name] = self._kind(value, dims, axis, DimKind.CACHE in found.values())
        self.of = {name: found.get(name, DimKind.LENGTH) for name in free_names(shapes)}

    def named(self, *kinds: DimKind) -> list[str]:
        return [name for name, kind in self.of.items() if kind in kinds]

    def parts_of_total(self) -> list[str]:
        """Return the dims of the cache and of the new tokens."""
        return self.named(DimKind.CACHE)[:1] + self.named(DimKind.LENGTH)[:1]

    def wished(self, wishes: Wishes, fallback: Fallback) -> Sizes:
        """Return the size that each input dim should have, going by its kind. The sizes may not be valid."""
        is_tied = fallback.tying is not Tying.NONE
        options = {DimKind.BATCH: wishes.batch, DimKind.CACHE: wishes.cache}
        options |= {DimKind.PIXELS: wishes.pixels, DimKind.LENGTH: wishes.lengths}
        if fallback.single:
            options[DimKind.BATCH] = (1,)
        if fallback.length:
            options[DimKind.PIXELS] = options[DimKind.LENGTH] = (fallback.length,)
        total = wishes.cache[0] + options[DimKind.LENGTH][0]
        options[DimKind.TOTAL] = (total if is_tied else total + wishes.spare,)
        seen: Counter[DimKind] = Counter()
        sizes = {}
        for name, kind in self.of.items():
            if kind is DimKind.WIDTH:
                sizes[name] = self._widths[name]
                continue
            if fallback.tying is Tying.ALL:
                kind = DimKind.LENGTH
            elif fallback.tying is Tying.INNER and kind is DimKind.LENGTH and symbol(name) not in self._last:
                kind = DimKind.BATCH
            sizes[name] = options[kind][seen[kind] % len(options[kind])]
            if wishes.samples and not fallback.length and kind is DimKind.LENGTH and symbol(name) in self._waveforms:
                sizes[name] = wishes.samples
            if not is_tied:
                seen[kind] += 1
        return sizes

    def _kind(self, value: ir.Value, dims: tuple[Dim, ...], axis: int, has_cache: bool) -> DimKind:
        name, rank = name_of(dims[axis]) or "", len(dims)
        batch_axis = int(rank > 2 and dims[0] in self._sequences)  # As in [seq, batch, width].
        if dims[axis] not in self._sequences and ("batch" in name.lower() or (axis == batch_axis and rank > 1)):
            return DimKind.BATCH
        if is_mask(value):
            return DimKind.TOTAL if has_cache else DimKind.LENGTH
        words = f"{name} {value.name}"
        if _ENCODER.search(words):  # A cache of the encoder's keys is never empty.
            return DimKind.LENGTH
        if _CACHE.search(words) or _is_appended_to(value, axis, rank):
            return DimKind.WIDTH if axis == rank - 1 and name in self._widths else DimKind.CACHE
        if rank == 4 and _is_image_side(dims, axis):
            return DimKind.PIXELS
        return DimKind.LENGTH


def free_names(shapes: Inference) -> list[str]:
    """Return the input dims that are no formulas of others."""
    return [name for name, meaning in shapes.input_dims.items() if meaning == symbol(name)]


def name_of(dim: Dim) -> str | None:
    if isinstance(dim, Expr) and dim.atom is not None and not dim.atom.args:
        return dim.atom.name
    return None


def named_sizes(axes: Iterable[tuple[Dim, int]]) -> Sizes:
    """Read the input dims off axes, each given by its dim and its real size. The first with a name decides."""
    sizes: Sizes = {}
    for dim, size in axes:
        name = name_of(dim)
        if name is not None:
            sizes.setdefault(name, size)
    return sizes


def input_shape(shapes: Inference, value: ir.Value) -> tuple[Dim, ...] | None:
    """Return the shape of an input or of its items. A dim that varies among the items is given 2."""
    info = shapes.info(value)
    tensor = info.common if isinstance(info, TensorSequence) else info
    if tensor is None or tensor.shape is None:
        return None
    return tuple(dim if isinstance(dim, int | Expr) else 2 for dim in tensor.shape)


def is_mask(value: ir.Value) -> bool:
    return "mask" in (value.name or "").lower()


def _sequence_dims(shapes: Inference) -> set[Dim]:
    """Find the dims along which attention or a recurrence runs. None of them is a batch."""
    dims = set()
    for node in all_nodes(shapes.model.graph):
        if node.op_type in _SEQUENCE_AXES and node.inputs and node.inputs[0] is not None:
            shape = shapes[node.inputs[0]].shape
            if shape and not node.attributes.get_int("layout"):
                dims.add(shape[_SEQUENCE_AXES[node.op_type]])
    return dims


def _sizes_shown_by_outputs(shapes: Inference) -> Mapping[str, int]:
    """Find the names that an output declares where a number is inferred."""
    sizes = {}
    for value in shapes.model.graph.outputs:
        for name, size in zip(declared_dims(value) or (), shapes[value].shape or ()):
            if isinstance(name, str) and isinstance(size, int):
                sizes[name] = size
    return sizes


def _is_image_side(dims: tuple[Dim, ...], axis: int) -> bool:
    channels_first = axis >= 2 and isinstance(dims[1], int) and not isinstance(dims[3], int)
    return channels_first or (axis in (1, 2) and dims[3] in (1, 3))


def _is_appended_to(value: ir.Value, axis: int, rank: int) -> bool:
    for node, index in value.uses():
        if node.op_type == "Concat" and index == 0 and node.inputs[-1] is not value:
            if node.attributes.get_int("axis") in (axis, axis - rank):
                return True
    return False
