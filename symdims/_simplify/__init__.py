"""Every simplification, by the name that `skip` takes, in the order in which they are tried on a node."""

from __future__ import annotations

from symdims._ort.guards import EARLY_GUARDS
from symdims._rewriter.worklist import GUARD, Stage, Walk
from symdims._simplify import (
    broadcasting,
    chains,
    chunks,
    constants,
    duplicates,
    elementwise,
    folding,
    indexing,
    loops,
    padding,
    reductions,
    regrouping,
    reshapes,
    sequences,
    sizes,
    slices,
    transposes,
    weights,
)
from symdims._simplify import exporter_idioms as spellings
from symdims._simplify import matmuls as products

SIMPLIFICATIONS: tuple[Stage, ...] = (
    Walk("constants", constants.share_initializers),
    Walk("constants", constants.lift_constants),
    {
        "unused": [constants.drop_unused],
        GUARD: EARLY_GUARDS,
        "constants": [constants.replace_known],
        "folding": folding.RULES,
        "branches": [constants.inline_decided_branch],
        "broadcasting": broadcasting.RULES,
        "slices": slices.RULES,
        "chunks": chunks.RULES,
        "elementwise": elementwise.RULES,
        "casts": [elementwise.shorten_cast],
        "reshapes": [*reshapes.RULES, *products.RULES, *regrouping.RULES],
        "indexing": indexing.RULES,
        "sequences": sequences.RULES,
        "transposes": transposes.RULES,
        "loops": loops.RULES,
        "spellings": [*spellings.RULES, *reductions.RULES],
        "weights": [*weights.RULES, *padding.RULES],
        "duplicates": duplicates.RULES,
    },
    Walk("folding", chains.fold_chains),
    Walk("sizes", sizes.share_sizes),
)
# These would hide patterns from the fusions, and so wait for them.
LAST_SIMPLIFICATIONS: tuple[Stage, ...] = ({"weights": weights.LAST_RULES}, Walk("folding", chains.fold_repeats))
