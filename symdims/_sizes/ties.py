"""This module finds the input dims that follow from others, as `total` does from `past + seq`."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from symdims._algebra.condition import Condition, Relation, at_least, show_condition
from symdims._algebra.expr import Dim, Expr, split, substitute, symbol, symbols
from symdims._errors import SymdimsError
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._sizes.constraints import simplest_constraints
from symdims._sizes.solver import Sizes, Solver, names_in, substituted
from symdims._sizes.valid_sizes import BEHIND_FORMULAS, BINDING, ValidSizes, conditions_of

# Constraints tie dims in their simplest form. The range of a number type ties nothing.
_TYING_ASSUMPTIONS = BINDING - {Basis.DEMANDED, Basis.FITS}


class Ties:
    """Says which input dims follow from the `given` ones, and which need a size of their own.

    A limit ties too. Under `total >= past + seq`, `total` is the least that is allowed. If `total`
    is given, a part is the most that is allowed.
    """

    def __init__(self, inferred: Inference, given: Collection[str], bases: Collection[Basis] = BINDING) -> None:
        # Each dim follows by its equality from the given dims, the missing, and those before it.
        self.equalities: dict[str, Relation] = {}
        self.missing: list[str] = []

        dims = inferred.input_dims
        facts = (inferred.unpinned or inferred).facts  # The numbers of pins would hide a tie.
        conditions: list[Condition] = []
        for parts in simplest_constraints(facts, dims).values():
            conditions += parts
        conditions = ValidSizes(dims, conditions + conditions_of(facts, _TYING_ASSUMPTIONS)).conditions
        # An equality that always holds comes before one that is only an alternative or a limit.
        self._ranked = sorted(conditions, key=lambda each: len(each) > 1 or not each[0].exact)

        left = [name for name in dims if name not in given]
        while left:
            left.remove(self._determine_one(left))
        conditions += conditions_of(inferred.facts, bases)
        for equality in self.equalities.values():
            conditions.append((equality,))
        self.valid = ValidSizes(dims, conditions)

    def _determine_one(self, left: Sequence[str]) -> str:
        """Tie one of the dims that are `left` to the others, or else note one as missing."""
        for side in (1, -1):
            for name in left:
                for dim in self._determining(name, side):
                    if names_in(dim).intersection(left) <= {name}:
                        self.equalities[name] = Relation(dim, True)
                        return name
        # Of `total == past + seq`, ask for the parts.
        name = min(left, key=lambda name: any(_is_sum(name, dim) for dim in self._determining(name, 1)))
        self.missing.append(name)
        return name

    def _determining(self, name: str, side: int) -> Iterator[Dim]:
        """Yield formulas that give `name` one size if they are 0.

        They come from equalities, and from limits from below (`side` is 1) or from above (-1).
        """
        for condition in self._ranked:
            for dim, exact in condition:
                factor, _ = _linear(name, dim)
                # As an alternative, `total == 1` or `past + seq == 1` only says that it may broadcast.
                compares_dims = isinstance(dim, Expr) and len({each > 0 for _, each in dim.terms}) == 2
                is_limit = factor == side and compares_dims and (side < 0 or _is_sum(name, dim))
                is_equality = exact and factor and (compares_dims or len(condition) == 1)
                if is_limit or is_equality:
                    yield dim


class OneFreeDim:
    """One input dim varies, while the others keep their sizes or follow it."""

    def __init__(self, inferred: Inference, dims: Mapping[str, Dim], name: str | None) -> None:
        """`dims` has a number for each dim that is fixed. Without a `name`, the one left varies."""
        fixed = {each: dim for each, dim in dims.items() if isinstance(dim, int)}
        if name in fixed:
            raise SymdimsError(f"{name!r} cannot vary: it is {dims[name]} at these sizes")
        free = [each for each in dims if each not in fixed]
        if not free:
            raise SymdimsError("every input dim has a size: leave out the one whose largest size you want")
        if name is None:
            missing = Ties(inferred, fixed).missing
            if len(missing) > 1:
                raise SymdimsError(f"cannot tell what fits without the size of all but one of {', '.join(missing)}")
            name = (missing or free)[0]
        self.name = name
        ties = Ties(inferred, [*fixed, name], BEHIND_FORMULAS)
        if ties.missing:
            raise SymdimsError(f"cannot tell what fits without the size of {', '.join(ties.missing)}")

        formulas: dict[str, Dim] = {**fixed, name: symbol(name)}
        for follower, equality in ties.equalities.items():
            factor, rest = _linear(follower, equality.dim)
            formulas[follower] = substitute(-rest, formulas) // factor
        self._formulas = {each: formulas[each] for each in dims}

        # A constraint is named as the report spells it.
        self._texts: dict[Condition, str] = {}
        for constraint, parts in simplest_constraints(inferred.facts, inferred.input_dims).items():
            self._texts |= dict.fromkeys(parts, constraint.condition)
        conditions = [*self._texts, *ties.valid.conditions]
        for each in dims:
            conditions.append((at_least(symbol(each), 0),))
        self._valid = ValidSizes(inferred.input_dims, conditions)
        self._solver = Solver([name], [substituted(each, formulas) for each in self._valid.conditions])

    def sizes(self, size: int) -> Sizes:
        """Return the sizes of all input dims, where the free one has `size`."""
        sizes = {}
        for name, formula in self._formulas.items():
            value = substitute(formula, {self.name: size})
            if isinstance(value, int):
                sizes[name] = value
        return sizes

    def objection(self, size: int) -> str | None:
        """Return the condition that rules out `size`, if one does."""
        broken = self._valid.broken(self.sizes(size))
        if broken is None:
            return None
        return self._texts.get(broken, show_condition(broken))

    def nearest(self, size: int, step: int) -> int | None:
        return self._solver.nearest(self.name, size, step)


def _linear(name: str, dim: Dim) -> tuple[int, Dim]:
    """Write `dim` as `factor*name + rest`. The factor is 0 if `name` is not in it in that way."""
    if isinstance(dim, Expr):
        (atom,) = symbol(name).symbols
        factor, rest = split(dim, atom)
        if isinstance(factor, int) and atom not in symbols(rest):
            return factor, rest
    return 0, dim


def _is_sum(name: str, dim: Dim) -> bool:
    """True if `name` stands alone on its side of `dim == 0`."""
    factor, rest = _linear(name, dim)
    return isinstance(rest, int) or all(factor * coefficient < 0 for _, coefficient in rest.terms)
