"""This transform renames input dims, before anything is inferred."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from symdims._algebra.condition import Relation, show_condition
from symdims._algebra.expr import Dim, substitute, symbol
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._algebra.printer import PLAIN_NAME, show
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values
from symdims._inference.annotate import with_dims
from symdims._inference.assumptions import Metadata, list_dims
from symdims._inference.declared import declared_dims, read_formula
from symdims._inference.facts import Basis
from symdims._inference.input_dims import InputDims
from symdims._ops.tensor import Tensor


def rename(model: ir.Model, renames: Mapping[str, str]) -> None:
    """Rename input dims, all at once, in the declared shapes and in the metadata.

    A renaming can say something new, for instance that two dims are equal. That is stored as an
    assumption of the user.
    """
    inputs = InputDims(model)
    meanings = inputs.meanings
    for name in renames:
        if name not in meanings:
            raise SymdimsError(f"cannot rename {name!r}: it is not an input dim; {list_dims(meanings)}")
    new_symbols = _new_symbols(renames)
    # If the model already uses one of these names, it means something else by it.
    fresh_names = set(renames.values()) - meanings.keys()

    def uses_fresh_name(text: str) -> bool:
        return not fresh_names.isdisjoint(PLAIN_NAME.findall(text))

    def rename_dim(dim: int | str | None) -> int | str | None:
        if not isinstance(dim, str):
            return dim
        if dim in renames:
            return renames[dim]
        if dim not in meanings and uses_fresh_name(dim):
            return None
        formula = read_formula(dim, meanings)
        if formula is None:
            return dim
        renamed = substitute(formula, new_symbols)
        return dim if renamed == formula else show(renamed)

    for value in defined_values(model.graph):
        dims = list(declared_dims(value) or ())
        if value.shape is None or not dims:
            continue
        tensor = inputs.infos.get(value)
        if isinstance(tensor, Tensor):
            # The user knows an unnamed input dim by the name that we gave it.
            for axis, dim in enumerate(dims):
                if dim not in meanings and not isinstance(dim, int):
                    dims[axis] = show(tensor.dims[axis])
        value.shape = with_dims(value.shape, tuple(map(rename_dim, dims)))

    metadata = Metadata.read(model)
    assumptions = []
    for basis, text in metadata.assumptions:
        if not uses_fresh_name(text):
            for condition in rename_in_condition(text, renames):
                assumptions.append((basis, condition))
    for equation in _implied_equations(meanings, renames):
        assumptions.append((Basis.USER, equation))
    metadata.assumptions = assumptions
    formulas = metadata.formulas.items()
    metadata.formulas = {name: str(rename_dim(text)) for name, text in formulas if name not in renames}
    metadata.write(model)


def rename_in_condition(condition: str, renames: Mapping[str, str]) -> list[str]:
    """Return the parts of `condition` in the new names. If it cannot be read, inference will report it."""
    new_symbols = _new_symbols(renames)
    try:
        old = parse_conditions(condition, renames)
        new = []
        for relations in old:
            new.append(tuple(Relation(substitute(dim, new_symbols), exact) for dim, exact in relations))
    except (ParseError, ZeroDivisionError):
        return [condition]
    if new == old:
        return [condition]
    return list(map(show_condition, new))


def _new_symbols(renames: Mapping[str, str]) -> dict[str, Dim]:
    return {old: symbol(new) for old, new in renames.items()}


def _implied_equations(meanings: Mapping[str, Dim], renames: Mapping[str, str]) -> list[str]:
    """Return the equations that the renaming asserts: of two dims that merge, or of a named formula."""
    equations = []
    new_names = {renames.get(old, old) for old in meanings}
    first_with_name: dict[str, str] = {}
    for old, meaning in meanings.items():
        new = renames.get(old, old)
        first = first_with_name.setdefault(new, old)
        # If both old names are still in use, the equation would be read in their new sense.
        if first != old and not {first, old} <= new_names:
            equations.append(f"{first} == {old}")
        if old in renames and meaning != symbol(old):
            formula = substitute(meaning, _new_symbols(renames))
            equations.append(f"{new} == {show(formula)}")
    return equations
