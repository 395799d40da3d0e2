"""What operators cost, where their axis maps do not say it. Each function is `function(op, result, *inputs)`."""

from __future__ import annotations

import os
from collections.abc import Callable

from symdims._algebra.expr import Dim
from symdims._child.version import runtime_version
from symdims._inference.rules import Function, ShapeRule
from symdims._inference.tensor import DataType, Tensor

Registry = dict[tuple[str, str], ShapeRule]

MACS: Registry = {}
SCRATCH: Registry = {}
HEAP: Registry = {}
WITHOUT_PRODUCTS: set[tuple[str, str]] = set()

THREADS = os.cpu_count() or 1
STRING_BYTES = 32


def macs(*op_types: str, domain: str = "") -> Callable[[Function], Function]:
    """Register the multiply-adds of an operator that has no axis map, or has one only for some of its forms."""
    return _registrar(MACS, domain, op_types)


def scratch(*op_types: str, domain: str = "") -> Callable[[Function], Function]:
    """Register the buffers, as a list of bytes, that ONNX Runtime's CPU kernel takes from the arena, in order.

    A small one matters too: it may open a region, to which the next run moves a large result.
    """
    return _registrar(SCRATCH, domain, op_types)


def heap(*op_types: str, domain: str = "") -> Callable[[Function], Function]:
    """Register the bytes that the kernel takes outside the arena, where they cannot reuse its free pages."""
    return _registrar(HEAP, domain, op_types)


def without_products(op_types: str, domain: str = "") -> None:
    """Declare that these operators, which have no axis map, have no multiply-adds."""
    WITHOUT_PRODUCTS.update((domain, op_type) for op_type in op_types.split())


def bytes_of(x: Tensor, count: Dim | None = None) -> Dim:
    """Of `count` elements of the type of `x`; by default, of all that it has."""
    bits = 8 * STRING_BYTES if x.dtype is DataType.STRING else (x.dtype or DataType.DOUBLE).bitwidth
    return ((x.size if count is None else count) * bits + 7) // 8


def has_recent_kernels() -> bool:
    """Whether the installed ONNX Runtime is one whose Softmax and GroupQueryAttention are known to save memory."""
    return runtime_version() >= (1, 32)


def _registrar(registry: Registry, domain: str, op_types: tuple[str, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        registry.update({(domain, op_type): ShapeRule.of(function) for op_type in op_types})
        return function

    return register
