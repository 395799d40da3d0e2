"""Every simplification, by the name that `skip` takes, in the order in which they are tried on a node."""

from __future__ import annotations

from symdims._rewriting.worklist import GUARD, Stage, Walk
from symdims._simplify import (
    broadcasting,
    chunks,
    constants,
    duplicates,
    elementwise,
    folding,
    indexing,
    portable,
    reshapes,
    sequences,
    sizes,
    slices,
    transposes,
)

SIMPLIFICATIONS: tuple[Stage, ...] = (
    Walk("constants", constants.share_initializers),
    {
        "unused": [constants.drop_unused],
        GUARD: [portable.end_backward_slice_at_front, portable.drop_idle_ceil_mode],
        "constants": [constants.replace_known],
        "folding": [folding.fold],
        "branches": [constants.inline_decided_branch],
        "broadcasting": [broadcasting.drop_single_tile, broadcasting.make_target_constant, broadcasting.drop_expansion],
        "slices": [slices.drop_empty_pad, slices.simplify_slice, slices.merge_slices],
        "chunks": [
            chunks.drop_empty_parts,
            chunks.absorb_inner_concats,
            chunks.undo_concat,
            chunks.take_part,
            chunks.drop_empty_chunks,
        ],
        "elementwise": [
            elementwise.drop_copy,
            elementwise.drop_inactive_dropout,
            elementwise.drop_double_negation,
            elementwise.drop_neutral_operand,
            elementwise.drop_decided_choice,
            elementwise.swap_instead_of_negating,
        ],
        "casts": [elementwise.shorten_cast],
        "reshapes": [reshapes.merge_reshapes, reshapes.multiply_unflattened],
        "indexing": [indexing.drop_gather, indexing.reshape_gather, indexing.take_updates, indexing.skip_overwritten],
        "sequences": [sequences.take_item, sequences.concat_items, sequences.split_into_tensors],
        "transposes": [transposes.merge_transposes, transposes.transpose_without_regrouping],
        "duplicates": [duplicates.merge_duplicate],
    },
    Walk("sizes", sizes.share_sizes),
)
