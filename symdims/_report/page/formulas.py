"""This module turns formulas into data, which formulas.js evaluates with exact integers."""

from __future__ import annotations

from symdims._algebra.condition import Condition
from symdims._algebra.expr import Atom, Dim, all_terms


class FormulaTable:
    """Each distinct formula and atom is one entry, which refers to its parts by their indices.

    `2*n + 1` is `{"terms": [["2", i], ["1"]]}`, where entry `i` is `{"name": "n"}`. `n//4` is
    `{"op": "floor_div", "args": [j, k]}`. Coefficients are text, since JavaScript rounds large numbers.
    """

    def __init__(self) -> None:
        self.entries: list[dict[str, object]] = []
        self._indices: dict[Dim | Atom, int] = {}

    def index(self, formula: Dim | Atom) -> int:
        if formula not in self._indices:
            entry = self._entry(formula)
            self._indices[formula] = len(self.entries)
            self.entries.append(entry)
        return self._indices[formula]

    def relations(self, condition: Condition) -> list[dict[str, object]]:
        """Return the alternatives of `condition`. Each says that a formula is 0, or at least 0."""
        return [{"formula": self.index(dim), "exact": exact} for dim, exact in condition]

    def _entry(self, formula: Dim | Atom) -> dict[str, object]:
        if not isinstance(formula, Atom):
            terms = [[str(factor), *map(self.index, atoms)] for atoms, factor in all_terms(formula)]
            return {"terms": terms}
        if formula.args:
            return {"op": formula.kind.name.lower(), "args": list(map(self.index, formula.args))}
        if formula.is_private:
            return {"name": None}  # No field gives it a size.
        return {"name": formula.name}
