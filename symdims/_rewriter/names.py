"""New values and nodes get their names here."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import onnx_ir as ir

from symdims._graph.walks import all_nodes, defined_values


class NameGenerator:
    """This makes names that are new to a graph. It looks at the graph when it is first asked."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        self._serial = 0

    @cached_property
    def _counts(self) -> Counter[str | None]:
        named: list[ir.Value | ir.Node] = [*defined_values(self._graph), *all_nodes(self._graph)]
        return Counter(each.name for each in named)

    def fresh(self, stem: str) -> str:
        """Return a name that no value or node of the model has."""
        while True:
            self._serial += 1
            name = f"{stem}_{self._serial}"
            if name not in self._counts:
                return name

    def make_unique(self, *named: ir.Value | ir.Node) -> None:
        """Rename each of these whose name occurs more than once in the model."""
        for each in named:
            if each.name and self._counts[each.name] > 1:
                each.name = self.fresh(each.name)
