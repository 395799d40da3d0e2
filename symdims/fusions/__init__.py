"""Replace groups of nodes by fused operators. Internal; one module or package for each fusion."""

from symdims.fusions.fusion import Fusion

# In the order in which they run: later ones match what earlier ones emit.
FUSIONS: tuple[Fusion, ...] = ()
