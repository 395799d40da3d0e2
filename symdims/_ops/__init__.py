"""This package has a module for each family of operators. Importing it fills the records of `registry`."""

from symdims._ops import (  # noqa: F401
    activations,
    attention,
    classical,
    creation,
    einsum,
    elementwise,
    gathering,
    generation,
    images,
    layout,
    linear,
    normalization,
    quantized,
    recurrent,
    reductions,
    reshaping,
    resizing,
    selection,
    sequences,
    signal,
    slicing,
    strings,
    training,
    windows,
)
from symdims._ops.registry import Trait, having

# Rewrites match operators by name, so each trait is also a list of names.
BROADCASTING = having(Trait.BROADCASTS)
COMMUTATIVE = having(Trait.COMMUTATIVE)
ELEMENTWISE = having(Trait.ELEMENTWISE)
KEEP_ORDER = having(Trait.KEEPS_ORDER)
MOVES = having(Trait.MOVES)
RANDOM = having(Trait.RANDOM)  # An active Dropout is random too.
REPEATS = having(Trait.REPEATS)
RESHAPES = having(Trait.RESHAPES)
VARIADIC = having(Trait.VARIADIC)
