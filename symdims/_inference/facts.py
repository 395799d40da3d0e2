"""These records hold what inference finds out besides the dims themselves."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import onnx_ir as ir

from symdims._algebra.condition import Condition
from symdims._algebra.expr import Dim


class Basis(Enum):
    """The basis of a fact says why its condition is taken to hold."""

    DEMANDED = "demanded"  # the model cannot run otherwise
    USER = "user"  # the user said so
    NONEMPTY = "nonempty"  # assumed: a rule is exact only for a non-empty tensor
    BRANCH = "branch"  # the same, but only for inputs on which the branch or body of its node runs
    EXPORT = "export"  # an axis was freed, and the fixed-size export holds nothing for other sizes
    FITS = "fits"  # assumed: a size passes through int32 or float32 unharmed


NONEMPTY_BASES = (Basis.NONEMPTY, Basis.BRANCH)


@dataclass(frozen=True)
class Fact:
    """A condition on dims with the reason for it, such as `n % 4 == 0`, which a Reshape demands.

    Facts are kept in the order found, and each may rest on the assumptions before it.
    """

    basis: Basis
    condition: Condition
    node: ir.Node | None = None  # None for the user's facts, and for those read from the model's metadata
    unchecked_if_empty: tuple[Dim, ...] = ()  # ONNX Runtime does not enforce it when one of these is 0


@dataclass(frozen=True)
class ShapeConflict:
    """The node that gives `value` cannot run as written."""

    value: ir.Value
    message: str


@dataclass(frozen=True)
class SymbolOrigin:
    """A symbol that is no input dim first appears in this value."""

    value: ir.Value
    index: int  # the axis, or for a name of an element, its position
    declarable: bool  # unknown for want of a rule, not because it depends on data
