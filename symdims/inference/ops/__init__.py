"""Shape rules, by family. Importing this package registers them."""

from symdims.inference.ops import (  # noqa: F401
    attention,
    creation,
    elementwise,
    gathering,
    layout,
    linear,
    normalization,
    reductions,
    reshaping,
    sequences,
    slicing,
    windows,
)
