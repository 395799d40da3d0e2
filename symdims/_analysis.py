"""Query what inference found."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral, Real

import onnx_ir as ir

from symdims._algebra.condition import equals, evaluate, show_condition
from symdims._algebra.expr import Dim
from symdims._benchmark.fit import largest_fit
from symdims._cost.model import CostModel
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values
from symdims._inference.annotations import Annotations
from symdims._inference.assumptions import checked_sizes, list_dims
from symdims._inference.facts import Basis, Fact
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable
from symdims._pipeline import ALL_STAGES, apply_transforms, prepared, rewrite
from symdims._report.costs import cost_of, input_sizes
from symdims._report.describe import count_nodes, describe, with_rewrites
from symdims._report.explain import explain, read_dim
from symdims._report.freeable import freeable_axes
from symdims._report.hints import hints
from symdims._report.records import Constraint, Cost, Fit, Report
from symdims._rewriter.options import Options
from symdims._sizes.constraints import Demand, simplest_demands
from symdims._sizes.one_free_dim import OneFreeDim
from symdims._sizes.valid_sizes import ValidSizes, binding


class Analysis:
    """The facts about a model as it was when `symdims.analyze` returned this."""

    def __init__(self, model: ir.Model, options: Options) -> None:
        self._nodes = count_nodes(model)
        apply_transforms(model, options)
        self._inferred = Inference(model, options.user_assumptions)
        self._annotations = Annotations(self._inferred)
        self._context = options
        self._values = {value.name: value for value in defined_values(model.graph) if value.name}
        self._demands: dict[int, list[Demand]] = {}

    @cached_property
    def report(self) -> Report:
        """Everything that `--report` writes. For the fusions, first use optimizes a copy of the model."""
        copy = Inference(self._inferred.model.clone(), self._inferred.user_assumptions)
        after, log, _ = rewrite(copy, self._context, ALL_STAGES)
        report = with_rewrites(describe(self._annotations, self._nodes), after, log, self._context.target.name)
        is_as_given = not self._context.dynamic_axes and not self._context.user_assumptions.dims
        freeable = tuple(freeable_axes(prepared(self._inferred.model.clone()))) if is_as_given else ()
        return dataclasses.replace(report, hints=tuple(hints(after.inferred, self._context)), freeable=freeable)

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """What the model demands of its input dims."""
        return tuple(demand.constraint for demand in self._demands_of(self._inferred.facts))

    def shape(self, name: str) -> tuple[int | str, ...] | None:
        """The dims of the value `name`; None if its rank is unknown or it is no tensor."""
        if name not in self._values:
            raise SymdimsError(f"the model has no value named {name!r}")
        return self._annotations.formulas(self._values[name])

    def equal(self, a: int | str, b: int | str) -> bool:
        """Whether two dims (numbers, names or formulas) are proved equal. False does not mean that they differ."""
        return self._inferred.table().equal(self._dim(a), self._dim(b))

    def explain(self, name: str) -> str:
        """The chain of nodes that gave a value, a dim or a node its sizes, as text for people."""
        return explain(name, self._annotations, self._demands_of(self._inferred.facts))

    def violations(self, sizes: Mapping[str, int]) -> list[Constraint]:
        """The constraints, the user's assumptions and the pins that these sizes of input dims break.

        A condition on a dim that `sizes` leaves out is not judged.
        """
        sizes = self._checked(sizes)
        inferred = self._inferred
        stated = [fact.condition for fact in inferred.facts if fact.basis is Basis.USER]
        stated += [(equals(inferred.input_dims[name], size),) for name, size in inferred.user_assumptions.dims.items()]
        stated += [(equals(inferred.input_dims[name], size),) for name, size in sizes.items()]
        broken = [Constraint(show_condition(c), None) for c in stated if evaluate(c, sizes) is False]
        return broken + [d.constraint for d in self._demands_of(self._facts_valid_at(sizes)) if d.is_broken(sizes)]

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int | None, ...]]:
        """The shape of each value of known rank at these sizes of input dims. A dim they do not settle is None.

        Raises:
            SymdimsError: The sizes break a constraint or an assumption, so that the formulas do not apply.
        """
        table, inferred = self._table_at(sizes), self._inferred
        ranked = {name: dims for name, value in self._values.items() if (dims := inferred[value].shape) is not None}
        numbers = {dim: table.simplify(dim) for dims in ranked.values() for dim in dims}
        return {
            name: tuple(n if isinstance(n := numbers[d], int) else None for d in dims) for name, dims in ranked.items()
        }

    def cost(self, sizes: Mapping[str, int] | None = None) -> Cost:
        """The multiply-adds and bytes of one run: numbers, or formulas of the input dims that `sizes` leaves out.

        Raises:
            SymdimsError: The sizes break a constraint or an assumption.
        """
        sizes = self._checked(sizes or {})
        settled = input_sizes(self._inferred, self._table_at(sizes), sizes)
        return cost_of(self._meter.at(settled), self._annotations)

    def largest(self, name: str, sizes: Mapping[str, int] | None = None, *, memory: float) -> int:
        """Find the largest valid size of the input dim `name` that ONNX Runtime's CPU provider runs in `memory`.

        It runs the model a few times in a child process, and warns if it had to extrapolate.

        Args:
            sizes: Of the other input dims, but for those that a constraint or an assumption ties to these.
            memory: In bytes, for the weights, the inputs and all that the session allocates.

        Raises:
            SymdimsError: No size fits, a dim lacks a size, or ONNX Runtime does not load the model.
        """
        self._checked({name: 0})
        fit = self._fit(name, sizes or {}, memory)
        if not fit.measured:
            warnings.warn(f"{name}={fit.size} is extrapolated: no run of that size could be made here", stacklevel=2)
        return fit.size

    def _fit(self, name: str | None, sizes: Mapping[str, int], memory: float, result: Analysis | None = None) -> Fit:
        """Without a `name`, for the one dim that has no size. With the memory of a `result` of this model, if given."""
        if isinstance(memory, bool) or not isinstance(memory, Real) or not 0 <= memory < math.inf:
            raise SymdimsError(f"memory must be a number of bytes, such as 4 << 30, not {memory!r}")
        demands = self._demands_of(self._inferred.facts)
        dims = input_sizes(self._inferred, self._table_at(sizes), self._checked(sizes))
        return largest_fit(OneFreeDim(self._inferred, dims, demands, name), (result or self)._meter, int(memory))

    @cached_property
    def _meter(self) -> CostModel:
        return CostModel(self._inferred)

    def _table_at(self, sizes: Mapping[str, int]) -> EquivalenceTable:
        sizes = self._checked(sizes)
        inferred = self._inferred
        broken = [str(violation) for violation in self.violations(sizes)]
        broken += [show_condition(f.condition) for f in inferred.facts if evaluate(f.condition, sizes) is False]
        table = inferred.table().given(*(equals(inferred.input_dims[name], size) for name, size in sizes.items()))
        if broken or table is None:
            advice = ValidSizes(inferred.input_dims, binding(inferred.facts)).advice(sizes)
            cause = broken[0] if broken else "what the model demands"
            raise SymdimsError(f"these sizes break {cause}" + (advice and f"; {advice}"))
        return table

    def _facts_valid_at(self, sizes: Mapping[str, int]) -> list[Fact]:
        """Later facts may rest on one that the model does not enforce, so stop at the first such that is false."""
        facts = self._inferred.facts
        for index, fact in enumerate(facts):
            if evaluate(fact.condition, sizes) is False:
                excused = any(evaluate((equals(dim, 0),), sizes) for dim in fact.unchecked_if_empty)
                if fact.basis not in (Basis.DEMANDED, Basis.EXPORT) or excused:
                    return facts[:index]
        return facts

    def _demands_of(self, facts: list[Fact]) -> list[Demand]:
        if len(facts) not in self._demands:
            self._demands[len(facts)] = simplest_demands(facts, self._inferred.input_dims)
        return self._demands[len(facts)]

    def _checked(self, sizes: Mapping[str, int]) -> dict[str, int]:
        for name in sizes:
            if name not in self._inferred.input_dims:
                raise SymdimsError(f"{name!r} is not an input dim; {list_dims(self._inferred.input_dims)}")
        return checked_sizes(sizes)

    def _dim(self, dim: int | str) -> Dim:
        meaning = read_dim(str(dim), self._annotations) if isinstance(dim, str | Integral) else None
        if meaning is None:
            raise SymdimsError(
                f"{dim!r} is neither a dim nor a formula of dims; {list_dims(self._inferred.input_dims)}"
            )
        return meaning
