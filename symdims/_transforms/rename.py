"""Change what the user asked for about a model's interface, before anything is inferred."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

import onnx_ir as ir

from symdims._algebra.condition import Relation, show_condition
from symdims._algebra.expr import Dim, substitute, symbol
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._algebra.printer import PLAIN_NAME, show
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values
from symdims._inference.annotate import with_dims
from symdims._inference.assumptions import Metadata, list_dims
from symdims._inference.declared import InputDims, declared_dims, read_formula
from symdims._inference.facts import Basis
from symdims._inference.names import NamePool
from symdims._inference.table import EquivalenceTable
from symdims._ops.tensor import Tensor


def freeze(model: ir.Model) -> None:
    """Make constants of the initializers that are listed as inputs."""
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 4)


def rename(model: ir.Model, renames: Mapping[str, str]) -> None:
    """Rename input dims, all at once. What that says beyond the model is stored as the user's assumption."""
    inputs = InputDims(model, NamePool(model), EquivalenceTable())
    meanings = inputs.meanings
    if unknown := [name for name in renames if name not in meanings]:
        raise SymdimsError(f"cannot rename {unknown[0]!r}: it is not an input dim; {list_dims(meanings)}")
    symbols: dict[str, Dim] = {old: symbol(new) for old, new in renames.items()}
    taken_over = set(renames.values()) - meanings.keys()  # what the model says in these names is about something else

    def renamed(dim: int | str | None) -> int | str | None:
        if not isinstance(dim, str) or dim in renames:
            return renames.get(dim, dim) if isinstance(dim, str) else dim
        if taken_over.intersection(PLAIN_NAME.findall(dim)) and dim not in meanings:
            return None
        formula = read_formula(dim, meanings)
        return dim if formula is None or (new := substitute(formula, symbols)) == formula else show(new)

    for value in defined_values(model.graph):
        if value.shape is not None and (dims := declared_dims(value)):
            if isinstance(info := inputs.infos.get(value), Tensor):  # with the names that unnamed dims are given
                dims = [old if old in meanings or isinstance(old, int) else show(d) for old, d in zip(dims, info.dims)]
            value.shape = with_dims(value.shape, tuple(map(renamed, dims)))

    stored = Metadata.read(model)
    kept = [(basis, text) for basis, text in stored.assumptions if taken_over.isdisjoint(PLAIN_NAME.findall(text))]
    stored.assumptions = [(basis, new) for basis, text in kept for new in restated(text, renames)]
    stored.formulas = {name: str(renamed(text)) for name, text in stored.formulas.items() if name not in renames}
    first: dict[str, str] = {}
    remaining = {renames.get(old, old) for old in meanings}  # an equation of these would be read in their new sense
    for old, meaning in meanings.items():
        if (other := first.setdefault(renames.get(old, old), old)) != old and not {other, old} <= remaining:
            stored.assumptions.append((Basis.USER, f"{other} == {old}"))
        if old in renames and meaning != symbol(old):
            stored.assumptions.append((Basis.USER, f"{renames[old]} == {show(substitute(meaning, symbols))}"))
    stored.write(model)


def restated(condition: str, renames: Mapping[str, str]) -> list[str]:
    """In the new names. One that cannot be read stays, for inference to report."""
    symbols = {old: symbol(new) for old, new in renames.items()}
    with suppress(ParseError, ZeroDivisionError):
        old = parse_conditions(condition, renames)
        new = [tuple(Relation(substitute(dim, symbols), exact) for dim, exact in each) for each in old]
        return [condition] if new == old else list(map(show_condition, new))
    return [condition]
