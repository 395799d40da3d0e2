"""Try every fusion on a model, and keep count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._errors import SymdimsError
from symdims._rewriting.editor import Editor
from symdims.fusions import FUSIONS
from symdims.fusions._fusion import Declined, FusionSite, Target
from symdims.fusions._skip_norm import prevent_wrong_fusion

TARGETS: tuple[Target, ...] = get_args(Target)


@dataclass(frozen=True)
class Miss:
    fusion: str
    node: ir.Node
    reason: str
    unequal: tuple[tuple[Dim, Dim], ...]


class Fuser:
    def __init__(self, target: str, skip: str | Iterable[str]) -> None:
        if target not in TARGETS:
            raise SymdimsError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
        names = [fusion.name for fusion in FUSIONS]
        skipped = [skip] if isinstance(skip, str) else list(skip)
        for name in skipped:
            if name not in names:
                raise SymdimsError(f"cannot skip {name!r}: the fusions are {', '.join(dict.fromkeys(names))}")
        self.target: Target = target
        self._fusions = [fusion for fusion in FUSIONS if fusion.name not in skipped]
        self._fused: dict[ir.Node, str] = {}
        self._misses: list[Miss] = []

    def run(self, editor: Editor) -> None:
        self._misses = []
        nodes, edits = list(editor.nodes()), editor.edits
        for fusion in self._fusions:
            if editor.edits != edits:
                nodes, edits = list(editor.nodes()), editor.edits
            for node in nodes:
                if node.op_type in fusion.anchors and node.graph is not None:
                    try:
                        if (fused := fusion.apply(FusionSite(editor, node, self.target))) is not None:
                            self._fused[fused] = fusion.name
                    except Declined as declined:
                        self._misses.append(Miss(fusion.name, node, declined.reason, declined.unequal))
        for node in nodes:
            if node.op_type == "LayerNormalization" and node.graph is not None:
                prevent_wrong_fusion(FusionSite(editor, node, self.target))

    def counts(self, model: ir.Model) -> Counter[tuple[str, str]]:
        """By fusion and operator, the fused nodes that are still in `model`: one fusion may absorb another's."""
        return Counter((self._fused[n], n.op_type) for n in model.graph.all_nodes() if n in self._fused)

    @property
    def misses(self) -> list[Miss]:
        """Those of the last run."""
        return [miss for miss in self._misses if miss.node.graph is not None]
