"""These rewrites follow axis maps across many nodes.

They run after the fusions, whose patterns they could break.
"""

from symdims._rewriter.worklist import RuleSet
from symdims._simplify.moves import repeats, selections, transposes

MOVES: RuleSet = {
    "transposes": [transposes.cancel_transposes],
    "selections": [selections.compute_only_what_is_read],
    "repeats": [repeats.compute_repeated_values_once],
}
