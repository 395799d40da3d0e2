"""These types hold what is known about a value without running the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import REMEMBERED, Dim, Expr, product

DataType = ir.DataType
Size = TypeVar("Size")

MAX_INTEGER_ELEMENTS = 128  # Larger tensors are data, not sizes.
MAX_FLOAT_ELEMENTS = 16
INTEGER_RANGES: dict[DataType | None, tuple[int, int]] = {
    DataType.from_numpy(np.dtype(name)): (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
}
INTEGER_RANGES[DataType.BOOL] = (0, 1)
TRACKED_FLOATS = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16)
_ONLY_INT = frozenset([int])


class UnknownRank(Exception):
    """A rule needs the rank of a tensor that has none. The engine falls back."""


class Real(NamedTuple):
    """This float was computed from sizes, as `Cast(n) / 2` is.

    It equals `numerator/denominator`, provided that each of `peaks` fits the mantissa.
    """

    numerator: Dim
    denominator: Dim
    peaks: tuple[Dim, ...]
    rounded: bool = False  # then only its floor and ceiling are known


@dataclass(frozen=True, eq=False)
class Unknown:
    """This size depends on data. The engine gives it a symbol, which equal `key`s or one object share."""

    low: Dim = 0
    high: Dim | None = None
    key: Hashable = None


Element: TypeAlias = "int | Expr | float | Real"  # a bool is 0 or 1
Extremes: TypeAlias = "tuple[Element, Element]"


class Tensor(NamedTuple):
    """A `Tensor` says what holds of a tensor on every run. A field that is None claims nothing.

    `Shape(x)` of `x: float[batch, 4]` is `Tensor(INT64, shape=(2,), elements=(batch, 4))`.
    """

    dtype: DataType | None
    shape: tuple[Dim, ...] | None = None
    elements: tuple[Element, ...] | None = None  # in row-major order, if the tensor is small
    extremes: Extremes | None = None  # the least and greatest element, unless the tensor is empty
    columns: tuple[Extremes | None, ...] | None = None  # the same, for each position of the last axis
    numel: Dim | None = None  # the number of elements, where that is better known than the dims
    ramp: tuple[Dim, Dim] | None = None  # the first element and the step, of a vector that counts up or down

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The dims are the shape, for a rule that cannot go on without a rank."""
        if self.shape is None:
            raise UnknownRank
        return self.shape

    @property
    def open_dims(self) -> tuple[Dim | Unknown, ...]:
        """The dims of a rule's output, or of a sequence's `common`, may still be Unknown."""
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> Dim:
        """This is the number of elements."""
        return product(self.dims) if self.numel is None else self.numel

    @property
    def has_size(self) -> bool:
        return self.shape is not None or self.numel is not None

    @property
    def static(self) -> tuple[int, ...] | None:
        """This is the shape, if all dims are numbers."""
        if self.shape is None or not _ONLY_INT.issuperset(map(type, self.shape)):
            return None
        return self.shape  # type: ignore[return-value]

    @property
    def is_small(self) -> bool:
        """A tensor is small if its elements are few enough to track one by one."""
        static = self.static
        return static is not None and 0 <= math.prod(static) <= element_limit(self.dtype)

    @property
    def fill(self) -> Element | None:
        """This is the one value that every element has."""
        if self.elements:
            if self.elements.count(self.elements[0]) == len(self.elements):
                return self.elements[0]
        elif self.extremes and self.extremes[0] == self.extremes[1]:
            return self.extremes[0]
        return None

    @property
    def span(self) -> Extremes | None:
        """These are the least and the greatest element."""
        numbers = self.ints
        if numbers:
            return min(numbers), max(numbers)
        if self.extremes:
            return self.extremes
        fill = self.fill
        return None if fill is None else (fill, fill)

    @property
    def symbolic_ints(self) -> tuple[Dim, ...] | None:
        """These are the elements of an integer tensor, as numbers or formulas."""
        return self.elements if self.dtype in INTEGER_RANGES else None  # type: ignore[return-value]

    @property
    def ints(self) -> tuple[int, ...] | None:
        """These are the elements, if all are constant integers."""
        if self.elements is None or not _ONLY_INT.issuperset(map(type, self.elements)):
            return None
        return self.elements  # type: ignore[return-value]

    @property
    def array(self) -> NDArray[Any] | None:
        """This holds the elements as an array of Python objects."""
        if self.elements is None:
            return None
        return np.fromiter(self.elements, object, len(self.elements)).reshape(self.static)

    @property
    def as_size(self) -> Dim | Unknown:
        """This is the first element of an integer tensor, or a size that depends on data."""
        return self.symbolic_ints[0] if self.symbolic_ints else Unknown()

    def dims_with(self, axis: int, size: Size) -> list[Dim | Size]:
        """Return the dims, with `size` in the place of one."""
        return [*self.dims[:axis], size, *self.dims[axis + 1 :]]

    def with_dims(self, dims: Iterable[Dim | Unknown], dtype: DataType | None = None) -> Tensor:
        """Return a tensor of these dims with unknown elements. It keeps the dtype unless another is given."""
        return Tensor(self.dtype if dtype is None else dtype, tuple(dims))  # type: ignore[arg-type]

    def like(self, dtype: DataType | None = None) -> Tensor:
        """Return a tensor of the same shape with unknown elements."""
        return Tensor(self.dtype if dtype is None else dtype, self.shape, numel=self.numel)

    def rearranged(self, dims: Iterable[Dim | Unknown]) -> Tensor:
        """Return the same elements in the same order, under other dims."""
        result = self.with_dims(dims)
        if self.elements is not None and result.static is not None and result.size == len(self.elements):
            return Tensor(self.dtype, result.shape, self.elements)
        return Tensor(self.dtype, result.shape, None, self.span)

    def part(self, dims: Iterable[Dim | Unknown]) -> Tensor:
        """Return a tensor of these dims that holds some of the elements."""
        return self.with_dims(dims).filled(self.fill)

    def filled(self, fill: Element | None) -> Tensor:
        """Return this tensor with `fill` as every element. None leaves it as it is."""
        if fill is None:
            return self
        if self.is_small:
            return Tensor(self.dtype, self.shape, (fill,) * math.prod(self.static or ()))
        return Tensor(self.dtype, self.shape, None, (fill, fill))


class TensorSequence(NamedTuple):
    """This says what holds of an ONNX sequence on every run.

    `common` is the shape that its tensors share, with VARIES where they differ. It is None while there is no tensor.
    A sequence of `[n, 4]` and `[m, 4]` has the length 2, and `[VARIES, 4]` in common.
    """

    dtype: DataType | None
    length: Dim | None
    common: Tensor | None
    items: tuple[Tensor, ...] | None = None
    chunks: tuple[int, Dim, Dim] | None = None  # if cut from one tensor: the axis, the chunk size, the whole size


# An optional is described by its content. A map is a Tensor with the dtype of its values and no shape.
Info: TypeAlias = "Tensor | TensorSequence"

UNKNOWN = Tensor(None)
VARIES = Unknown()  # It marks an axis on which the tensors of a sequence, or the iterations of a loop, differ.


def element_limit(dtype: DataType | None) -> int:
    """Return how many elements of this dtype are tracked one by one, or -1 if not even an empty tensor's are."""
    if dtype in INTEGER_RANGES:
        return MAX_INTEGER_ELEMENTS
    if dtype in TRACKED_FLOATS:
        return MAX_FLOAT_ELEMENTS
    return -1


def ramp_of(dtype: DataType | None, first: Dim, step: Dim, length: Dim, rises: bool) -> Tensor:
    """Return a vector of integers that are `step` apart."""
    if isinstance(length, int) and length <= MAX_INTEGER_ELEMENTS:
        return Tensor(dtype, (length,), tuple(first + index * step for index in range(length)))
    last = first + (length - 1) * step
    return Tensor(dtype, (length,), extremes=(first, last) if rises else (last, first), ramp=(first, step))


def from_array(dtype: DataType | None, array: Any) -> Tensor:
    """Return a tensor for an object array of elements, or for one element."""
    if not isinstance(array, np.ndarray):
        return Tensor(dtype, (), (array,))
    return Tensor(dtype, array.shape, tuple(array.flat) if array.size <= element_limit(dtype) else None)


def from_constant(constant: ir.TensorProtocol) -> Tensor:
    """Return what is known of a stored tensor. The data of a large one is not read."""
    # Read the proto directly: onnx-ir takes several times as long, and a model has thousands of these.
    if type(constant) is ir.serde.TensorProtoTensor and constant.raw.HasField("raw_data"):
        proto = constant.raw
        shape = tuple(proto.dims)
        data = proto.raw_data if math.prod(shape) <= MAX_INTEGER_ELEMENTS else b""
        return _from_bytes(proto.data_type, shape, data)
    return _from_stored(constant.dtype, cast("tuple[int, ...]", constant.shape.dims), constant.numpy)


@lru_cache(REMEMBERED)
def _from_bytes(code: int, shape: tuple[int, ...], data: bytes) -> Tensor:
    dtype = DataType(code)
    return _from_stored(dtype, shape, lambda: np.frombuffer(data, dtype.numpy().newbyteorder("<")).reshape(shape))


def _from_stored(dtype: DataType, shape: tuple[int, ...], read: Callable[[], NDArray[Any]]) -> Tensor:
    if math.prod(shape) > element_limit(dtype):
        return Tensor(dtype, shape)
    elements = read().ravel().tolist()
    if dtype is DataType.BOOL:
        elements = map(int, elements)
    elif dtype in TRACKED_FLOATS and not all(map(is_plain_float, elements)):
        return Tensor(dtype, shape)
    return Tensor(dtype, shape, tuple(elements))


def is_plain_float(number: float) -> bool:
    """Return False for NaN and -0.0, which are not tracked because `==` misjudges them."""
    return number == number and (number != 0 or math.copysign(1, number) > 0)
