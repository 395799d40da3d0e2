"""Choose the one text that is written for each dim."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from symdims._algebra.expr import Atom, Dim, Expr, size, substitute, symbol
from symdims._algebra.printer import PLAIN_NAME, show
from symdims._inference.declared import NamePool, is_own_name
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable, SymbolSource

_SAMPLE_SIZE = 5040
_HUGE_SIZE = _SAMPLE_SIZE**32  # A long chain of strides takes every ordinary size to 1.
_MAX_ALIKE = 4  # One sample need not tell this many classes apart.


class DimNamer:
    """Gives dims that are proved equal the same text, since ONNX Runtime compares dims as text.

    It prefers a number, then an input dim's name, then the shortest formula among those proved equal. So
    `4*(n//4)` is written `n` if the model needs `n % 4 == 0`. A size without a formula takes the first name
    of its own that the model declares for it, or a fresh one such as `nonzero_0`.
    """

    def __init__(
        self, inferred: Inference, shapes: Iterable[tuple[EquivalenceTable, tuple[Dim, ...]]], *, plain: bool
    ) -> None:
        self.meanings = dict(inferred.input_dims)  # of every name in use, aliases included
        self.fresh: dict[str, Dim] = {}  # the names that are no formula of input dims
        self.formulas: dict[str, str] = {}  # with `plain`, the formula that each identifier stands for

        self._inferred, self._plain = inferred, plain
        self._main = inferred.table()
        self._pool = NamePool(inferred.model, reserved=inferred.input_dims)
        self._public: dict[str, Dim] = {}  # the symbol that users see for each private one
        self._identifiers: dict[str, str] = {}
        # A class is a list of dims that are proved equal. Its first member stands for it.
        self._texts: defaultdict[EquivalenceTable, dict[Dim, str]] = defaultdict(dict)
        self._classes: defaultdict[Hashable, list[list[Dim]]] = defaultdict(list)  # by table and fingerprint
        self._class_by_member: dict[Hashable, list[Dim]] = {}
        self._huge_fingerprints: dict[Hashable, Hashable] = {}

        for name, meaning in inferred.input_dims.items():
            first = self._class_of(meaning, self._main)[0]
            if isinstance(first, Expr) and first not in self._texts[self._main]:
                self._texts[self._main][first] = self.input_name(name)
        # The shortest member can only be picked once the classes are complete.
        for table, dims in shapes:
            for dim in dims:
                self._class_of(dim, table)

    def text(self, dim: Dim, table: EquivalenceTable | None = None, declared: int | str | None = None) -> int | str:
        """Return how `dim` is written. A size that has no name yet adopts the `declared` one, if that is free."""
        table = table or self._main
        members = self._class_of(dim, table)
        first = members[0]
        if isinstance(first, int):
            return first
        # What a subgraph proves equal may differ outside it, so it follows the main graph but never leads it.
        texts = self._texts[table]
        if first not in texts and first in self._texts[self._main]:
            texts = self._texts[self._main]
        if first not in texts:
            best = min(members, key=size)
            assert isinstance(best, Expr)
            unnamed = list(filter(self._is_unnamed, best.symbols))
            if unnamed:
                texts[first] = self._give_name(best, min(unnamed, key=lambda name: name.key), declared)
            else:
                texts[first] = self.identifier(show(self.renamed(best)))
                self.meanings.setdefault(texts[first], best)
        return texts[first]

    def input_name(self, name: str) -> str:
        """An input keeps its names, even one that equals another: callers and free dimension overrides use them."""
        if self._inferred.input_dims[name] == symbol(name):
            return name
        return self.identifier(self._inferred.metadata.formulas.get(name, name))

    def identifier(self, formula: str) -> str:
        """Return `formula`, or with `plain` an identifier that stands for it."""
        if not self._plain or PLAIN_NAME.fullmatch(formula) or formula in self.fresh:
            return formula
        if formula not in self._identifiers:
            earlier = (name for name, text in self._inferred.metadata.formulas.items() if text == formula)
            name = next(earlier, None) or self._pool.fresh("dim")
            self._identifiers[formula] = name
            self.formulas[name] = formula
        return self._identifiers[formula]

    def renamed(self, dim: Dim) -> Dim:
        """Return `dim` in the names that users see."""
        return substitute(dim, self._public)

    def is_free(self, declared: str) -> bool:
        """Return whether `declared` is a name of its own that means nothing yet."""
        if declared in self.meanings or declared in self._inferred.metadata.formulas:
            return False
        return is_own_name(declared, self._inferred.input_dims)

    def _class_of(self, dim: Dim, table: EquivalenceTable) -> list[Dim]:
        """Return the dims seen so far that are proved equal to `dim`."""
        if isinstance(dim, int):
            return [dim]
        if (table, dim) not in self._class_by_member:
            self._class_by_member[table, dim] = self._join_class(table.simplify(dim), table)
        return self._class_by_member[table, dim]

    def _join_class(self, dim: Dim, table: EquivalenceTable) -> list[Dim]:
        """Add `dim` to its class, and return that. Proofs are slow, so fingerprints rule out most classes first."""
        classes = self._classes[table, _fingerprint(dim, table, _SAMPLE_SIZE)]
        is_crowded = len(classes) >= _MAX_ALIKE
        for members in classes:
            if is_crowded and self._huge_fingerprint(members[0], table) != self._huge_fingerprint(dim, table):
                continue
            if table.equal(members[0], dim):
                members.append(dim)
                return members
        classes.append([dim])
        return classes[-1]

    def _huge_fingerprint(self, dim: Dim, table: EquivalenceTable) -> Hashable:
        if (table, dim) not in self._huge_fingerprints:
            self._huge_fingerprints[table, dim] = _fingerprint(dim, table, _HUGE_SIZE)
        return self._huge_fingerprints[table, dim]

    def _is_unnamed(self, name: Atom) -> bool:
        return self._main.source(name.dim) is not SymbolSource.INPUT and name.name not in self._public

    def _give_name(self, dim: Expr, unnamed: Atom, declared: int | str | None) -> str:
        """Name `dim` as declared, or after the operator at which its symbol `unnamed` arises."""
        if isinstance(declared, str) and self.is_free(declared):
            name = declared
        else:
            producer = self._inferred.origins[unnamed].value.producer()
            name = self._pool.fresh("turn" if producer is None else producer.op_type.lower())
        if dim.atom is unnamed:
            self._public[unnamed.name] = symbol(name)
        self.fresh[name] = self.meanings[name] = dim
        return name


def _fingerprint(dim: Dim, table: EquivalenceTable, near: int) -> Hashable:
    """Return a cheap key that dims share if the table can prove them equal: their value at one valid size."""
    if isinstance(dim, int):
        return dim
    sample = {}
    for name in dim.symbols:
        domain = table.domain(name)
        number = int(min(max(domain.low, domain.start, near), domain.high))
        if domain.residues:
            number += (domain.residues[0] - number) % domain.period
        sample[name.name] = number
    try:
        return dim.symbols, substitute(dim, sample)
    except ZeroDivisionError:
        return dim
