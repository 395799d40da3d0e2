"""One spelling for each dim."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from symdims._algebra.expr import Atom, Dim, Expr, size, substitute, symbol
from symdims._algebra.printer import PLAIN_NAME, show
from symdims._inference.declared import is_own_name
from symdims._inference.names import NamePool
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable, Source

_SAMPLE_SIZE = 5040
_FAR_SIZE = _SAMPLE_SIZE**32  # a long chain of strides takes every ordinary size to 1
_MAX_ALIKE = 4  # classes that one sample need not tell apart


class Spelling:
    """First wins: a number, else an input dim's name, else the shortest formula among those proved equal.

    A size without a formula takes the first name of its own that the model declares for it, or a fresh one.
    ONNX Runtime compares dims as text, so equal dims must be spelled alike.
    """

    def __init__(self, inferred: Inference, dims: Iterable[tuple[EquivalenceTable, Dim]], *, plain: bool) -> None:
        self.meanings: dict[str, Dim] = dict(inferred.input_dims)  # of every name in use, aliases included
        self.fresh: dict[str, Dim] = {}  # the names that are no formula of input dims
        self.formulas: dict[str, str] = {}  # with `plain`: the formula that each identifier stands for

        self._inferred, self._plain = inferred, plain
        self._pool = NamePool(inferred.model, reserved=inferred.input_dims)
        self._final_names: dict[str, Dim] = {}  # by provisional name
        self._texts: dict[Dim, str] = {}  # by the first member of a class
        self._inner_texts: defaultdict[EquivalenceTable, dict[Dim, str]] = defaultdict(dict)
        self._classes: dict[tuple[EquivalenceTable, Hashable], list[list[Dim]]] = {}
        self._class_by_member: dict[tuple[EquivalenceTable, Dim], list[Dim]] = {}
        self._far_prints: dict[tuple[EquivalenceTable, Dim], Hashable] = {}
        self._identifiers: dict[str, str] = {}

        for text, meaning in inferred.input_dims.items():
            first = self._class_of(meaning, inferred.table())[0]
            if isinstance(first, Expr) and first not in self._texts:
                self._texts[first] = self.of_input(text)
        for table, dim in dims:
            self._class_of(dim, table)

    def text(self, dim: Dim, table: EquivalenceTable | None = None, declared: int | str | None = None) -> int | str:
        """How `dim` is written. A size that has no name yet adopts the `declared` one, if that is free."""
        table = table or self._inferred.table()
        members = self._class_of(dim, table)
        first = members[0]
        if isinstance(first, int):
            return first
        # What a subgraph proves equal may differ outside it, so its choices are kept apart.
        is_shared = table is self._inferred.table() or first in self._texts
        texts = self._texts if is_shared and first not in self._inner_texts[table] else self._inner_texts[table]
        if first not in texts:
            best = min(members, key=size)
            assert isinstance(best, Expr)
            if unnamed := [name for name in best.symbols if self._is_unnamed(name)]:
                texts[first] = self._name(best, min(unnamed, key=lambda name: name.key), declared)
            else:
                texts[first] = self.identifier(show(self.renamed(best)))
                self.meanings.setdefault(texts[first], best)
        return texts[first]

    def of_input(self, text: str) -> str:
        """An input keeps its names, even one that lost: callers and free dimension overrides use them."""
        meaning = self._inferred.input_dims[text]
        if meaning == symbol(text):
            return text
        formula = self._inferred.metadata.formulas.get(text, text)
        return self.identifier(formula)

    def renamed(self, dim: Dim) -> Dim:
        """`dim` in the names that users see."""
        return substitute(dim, self._final_names)

    def is_free(self, declared: str) -> bool:
        """Whether `declared` is a name of its own that means nothing yet."""
        if declared in self.meanings or declared in self._inferred.metadata.formulas:
            return False
        return is_own_name(declared, self._inferred.input_dims)

    def _class_of(self, dim: Dim, table: EquivalenceTable) -> list[Dim]:
        """The dims seen so far that are proved equal to `dim`."""
        if isinstance(dim, int):
            return [dim]
        if (table, dim) not in self._class_by_member:
            simple = table.simplify(dim)
            classes = self._classes.setdefault((table, _fingerprint(simple, table, _SAMPLE_SIZE)), [])
            rivals = classes
            if len(classes) >= _MAX_ALIKE:
                far = self._far_print(simple, table)
                rivals = [members for members in classes if self._far_print(members[0], table) == far]
            members = next((members for members in rivals if table.equal(members[0], simple)), None)
            if members is None:
                classes.append(members := [])
            members.append(simple)
            self._class_by_member[table, dim] = members
        return self._class_by_member[table, dim]

    def _far_print(self, dim: Dim, table: EquivalenceTable) -> Hashable:
        if (table, dim) not in self._far_prints:
            self._far_prints[table, dim] = _fingerprint(dim, table, _FAR_SIZE)
        return self._far_prints[table, dim]

    def _is_unnamed(self, name: Atom) -> bool:
        return self._inferred.table().source(name.dim) is not Source.INPUT and name.name not in self._final_names

    def _name(self, dim: Expr, unnamed: Atom, declared: int | str | None) -> str:
        if isinstance(declared, str) and self.is_free(declared):
            name = declared
        else:
            producer = self._inferred.origins[unnamed].value.producer()
            name = self._pool.fresh("turn" if producer is None else producer.op_type.lower())
        if dim.atom is unnamed:
            self._final_names[unnamed.name] = symbol(name)
        self.fresh[name] = self.meanings[name] = dim
        return name

    def identifier(self, formula: str) -> str:
        if not self._plain or PLAIN_NAME.fullmatch(formula) or formula in self.fresh:
            return formula
        if formula not in self._identifiers:
            earlier = (name for name, text in self._inferred.metadata.formulas.items() if text == formula)
            name = next(earlier, None) or self._pool.fresh("dim")
            self._identifiers[formula], self.formulas[name] = name, formula
        return self._identifiers[formula]


def _fingerprint(dim: Dim, table: EquivalenceTable, near: int) -> Hashable:
    """A cheap key that dims share if the table can prove them equal: their value at one valid size."""
    if isinstance(dim, int):
        return dim
    sample = {}
    for name in dim.symbols:
        domain = table.domain(name)
        start = int(min(max(domain.low, domain.start, near), domain.high))
        sample[name.name] = start + (domain.residues[0] - start) % domain.period if domain.residues else start
    try:
        return dim.symbols, substitute(dim, sample)
    except ZeroDivisionError:
        return dim
