"""Replace groups of nodes by fused operators. Internal; one module or package for each fusion."""

from symdims.fusions import attention, gelu, norm, rotary, skip_norm
from symdims.fusions.fusion import Fusion

# In the order in which they run: later ones match what earlier ones emit.
FUSIONS: tuple[Fusion, ...] = (
    norm.LAYER_FUSION,
    norm.RMS_FUSION,
    skip_norm.LAYER_FUSION,
    skip_norm.RMS_FUSION,
    gelu.FUSION,
    gelu.BIAS_FUSION,
    rotary.FUSION,
    attention.FUSION,
)

# Emitted for `ort`, and slower on the CPU provider than what `cpu` emits in their place.
SLOWER_ON_CPU = frozenset({skip_norm.SKIP_LAYER_NORM, skip_norm.SKIP_RMS_NORM})
