"""Names for new values and nodes."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import onnx_ir as ir

from symdims._graph.walks import all_nodes, defined_values


class Names:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._serial = 0

    @cached_property
    def _counts(self) -> Counter[str | None]:
        return Counter([v.name for v in defined_values(self._graph)] + [node.name for node in all_nodes(self._graph)])

    def fresh(self, stem: str) -> str:
        """A name that no value or node of the model has."""
        while True:
            self._serial += 1
            if (name := f"{stem}_{self._serial}") not in self._counts:
                return name

    def make_unique(self, *named: ir.Value | ir.Node) -> None:
        for each in named:
            if each.name and self._counts[each.name] > 1:
                each.name = self.fresh(each.name)
