"""This lists every simplification by the name that `skip` takes, in the order in which they are tried."""

from __future__ import annotations

from symdims._ort.guards import EARLY_GUARDS
from symdims._rewriter.plan import GUARD
from symdims._rewriter.worklist import Stage, Walk
from symdims._simplify import (
    chains,
    concat_split,
    control_flow,
    convolutions,
    counting,
    elementwise,
    exporter_idioms,
    folding,
    gather_scatter,
    interpolation,
    matmuls,
    pads,
    reductions,
    redundancy,
    reshapes,
    sequences,
    sizes,
    slices,
    weights,
)

SIMPLIFICATIONS: tuple[Stage, ...] = (
    Walk("constants", redundancy.share_initializers),
    Walk("constants", redundancy.lift_constants),
    # Each layer of an export repeats the same shape arithmetic. Merged first, it is simplified only once.
    Walk("duplicates", redundancy.merge_duplicates_at_first),
    {
        "unused": [redundancy.drop_unused],
        GUARD: EARLY_GUARDS,
        "constants": [redundancy.replace_known],
        "folding": [folding.fold],
        "branches": [control_flow.inline_decided_branch],
        "broadcasting": elementwise.BROADCASTING_RULES,
        "slices": [pads.drop_empty_pad, *slices.RULES],
        "chunks": concat_split.RULES,
        "elementwise": elementwise.RULES,
        "casts": [elementwise.shorten_cast],
        "reshapes": [reshapes.merge_reshapes, *matmuls.RULES, reshapes.reshape_once],
        "indexing": [*gather_scatter.RULES, *exporter_idioms.INDEX_RULES, *counting.RULES],
        "sequences": sequences.RULES,
        "transposes": reshapes.TRANSPOSE_RULES,
        "loops": control_flow.LOOP_RULES,
        "spellings": [*exporter_idioms.RULES, *reductions.RULES],
        "weights": [weights.absorb_into_layer_before, pads.absorb_pad, pads.drop_rows_that_meet_zeros],
        "duplicates": [redundancy.merge_duplicate],
    },
    Walk("folding", folding.fold_chains),
    Walk("sizes", sizes.share_sizes),
)
# These would hide patterns from the fusions, and so wait for them.
LAST_SIMPLIFICATIONS: tuple[Stage, ...] = (
    {"weights": weights.LAST_RULES, "elementwise": chains.RULES},
    Walk("folding", folding.fold_repeats),
    {"convolutions": convolutions.RULES, "interpolation": interpolation.RULES},
)
