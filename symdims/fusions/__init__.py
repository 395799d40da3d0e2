"""Replace groups of nodes by fused operators. Internal; one module or package for each fusion."""

from symdims.fusions import _attention, _gelu, _norm, _rotary, _skip_norm
from symdims.fusions._fusion import Fusion

# In the order in which they run: later ones match what earlier ones emit.
FUSIONS: tuple[Fusion, ...] = (
    _norm.LAYER_FUSION,
    _norm.RMS_FUSION,
    _skip_norm.LAYER_FUSION,
    _skip_norm.RMS_FUSION,
    _gelu.FUSION,
    _gelu.BIAS_FUSION,
    _rotary.FUSION,
    _attention.FUSION,
)

# Emitted for `ort`, and slower on the CPU provider than what `cpu` emits in their place.
SLOWER_ON_CPU = frozenset({_skip_norm.SKIP_LAYER_NORM, _skip_norm.SKIP_RMS_NORM})
