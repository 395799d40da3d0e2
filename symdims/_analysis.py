"""This module holds `Analysis`, through which users query what inference found."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import onnx_ir as ir

from symdims._algebra.condition import equals, evaluate, show_condition
from symdims._algebra.expr import Dim, substitute
from symdims._benchmark.fit import largest_fit
from symdims._cost.model import CostModel
from symdims._errors import SymdimsError
from symdims._files.collector import pausing_collector
from symdims._graph.walks import defined_values
from symdims._inference.annotations import Annotations
from symdims._inference.assumptions import checked_sizes, list_dims
from symdims._inference.facts import Basis, Fact
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable
from symdims._ort.hazards import hidden_shapes
from symdims._pipeline import ALL_STAGES, apply_transforms, infer_as_stated, rewrite
from symdims._report.costs import cost_of
from symdims._report.describe import count_nodes, describe, with_rewrites
from symdims._report.explain import explain, read_dim
from symdims._report.freeable import freeable_axes
from symdims._report.hints import hints
from symdims._report.records import Constraint, Cost, Fit, InputCheck, Report, Streamable
from symdims._report.streaming import streamable_dims
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Plan
from symdims._rewriter.worklist import Walk
from symdims._simplify import SIMPLIFICATIONS
from symdims._sizes.constraints import Constraints, simplest_constraints, violated
from symdims._sizes.ties import OneFreeDim
from symdims._sizes.valid_sizes import BEHIND_FORMULAS, ValidSizes, conditions_of, facts_that_apply
from symdims._verify.input_check import check_inputs
from symdims._verify.inputs.feeds import as_list


class Analysis:
    """An analysis answers questions about a model as it was when `symdims.analyze` returned."""

    def __init__(self, model: ir.Model, options: Options) -> None:
        self._nodes = count_nodes(model)
        apply_transforms(model, options)
        self._inferred = infer_as_stated(model, options.user_assumptions)
        self._annotations = Annotations(self._inferred, hidden_shapes(self._inferred))
        self._options = options
        self._values = {value.name: value for value in defined_values(model.graph) if value.name}
        self._constraints: dict[int, Constraints] = {}  # The key is the number of facts.

    @cached_property
    @pausing_collector
    def report(self) -> Report:
        """This holds all that `--report` writes. Its first use optimizes a copy of the model."""
        copy = Inference(self._inferred.model.clone(), self._inferred.user_assumptions)
        report = describe(self._annotations, self._nodes)
        found: list[tuple[Streamable, ...]] = []

        def look_for_streams(editor: Editor) -> Iterator[Plan]:
            """This stage changes nothing. It sees the model when it is simplified and not yet fused."""
            if not found and report.cache_bytes_per_token is None:
                found.append(tuple(streamable_dims(GraphFacts(editor))))
            return iter(())

        before_fusions = len(SIMPLIFICATIONS)
        stages = (*SIMPLIFICATIONS, Walk("streams", look_for_streams), *ALL_STAGES[before_fusions:])
        after, log, _ = rewrite(copy, self._options, stages)
        report = with_rewrites(report, after, log, self._options.target.name)
        report = dataclasses.replace(report, streamable=found[0] if found else ())
        report = dataclasses.replace(report, hints=tuple(hints(after.inferred, self._options)))
        if self._options.dynamic_axes or self._options.user_assumptions.dims:
            return report
        freeable = tuple(freeable_axes(self._inferred.model))
        return dataclasses.replace(report, freeable=freeable)

    @property
    def constraints(self) -> tuple[Constraint, ...]:
        """The model only runs if its input dims meet these conditions."""
        return tuple(self._constraints_of(self._inferred.facts))

    def shape(self, name: str) -> tuple[int | str, ...] | None:
        """Return the dims of the value `name`, or None if its rank is unknown or it is no tensor."""
        if name not in self._values:
            raise SymdimsError(f"the model has no value named {name!r}")
        return self._annotations.formulas(self._values[name])

    def equal(self, a: int | str, b: int | str) -> bool:
        """True if two numbers, names or formulas are proved equal. False only means not proved."""
        return self._inferred.table().equal(self._dim(a), self._dim(b))

    def explain(self, name: str) -> str:
        """Describe the chain of nodes that gave a value, a dim or a node its sizes."""
        return explain(name, self._annotations, self._constraints_of(self._inferred.facts))

    def violations(self, sizes: Mapping[str, int]) -> list[Constraint]:
        """Return the constraints, the user's assumptions and the pins that these sizes of input dims break.

        A condition on a dim that `sizes` leaves out is not judged.
        """
        sizes = self._checked(sizes)
        inferred = self._inferred
        stated = conditions_of(inferred.facts, {Basis.USER})
        for name, size in [*inferred.user_assumptions.dims.items(), *sizes.items()]:
            stated.append((equals(inferred.input_dims[name], size),))
        broken = [Constraint(show_condition(each), None) for each in stated if evaluate(each, sizes) is False]
        broken += violated(self._constraints_of(facts_that_apply(inferred.facts, sizes)), sizes)
        return broken

    def check_inputs(self, feeds: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> list[InputCheck]:
        """Say for each feed why the model fails on it, or else what shapes it gives and what it costs.

        A feed whose shapes are valid is run in a child process, since it may still fail on its data.

        Raises:
            SymdimsError: A feed lacks an input, or has another dtype, rank or fixed size than the model.
        """
        return check_inputs(self._inferred, as_list(feeds))

    def shapes(self, sizes: Mapping[str, int]) -> dict[str, tuple[int | None, ...]]:
        """Return the shape of each value of known rank. A dim that `sizes` leave open is None.

        Raises:
            SymdimsError: The sizes break a constraint or an assumption, so that the formulas do not apply.
        """
        table = self._table_at(sizes)

        def number(dim: Dim) -> int | None:
            size = table.simplify(dim)
            return size if isinstance(size, int) else None

        shapes = {}
        for name, value in self._values.items():
            dims = self._inferred[value].shape
            if dims is not None:
                shapes[name] = tuple(map(number, dims))
        return shapes

    def cost(self, sizes: Mapping[str, int] | None = None) -> Cost:
        """Count the multiply-adds and bytes of one run, as formulas of the dims left out.

        Raises:
            SymdimsError: The sizes break a constraint or an assumption.
        """
        return cost_of(self._cost_model.at(self._input_sizes(sizes or {})), self._annotations)

    def largest(self, name: str, sizes: Mapping[str, int] | None = None, *, memory: float) -> int:
        """Find the largest valid size of the input dim `name` that ONNX Runtime's CPU provider runs in `memory`.

        It runs the model a few times in a child process, and warns if it had to extrapolate.

        Args:
            sizes: The sizes of the other input dims. Those that are tied to these may be left out.
            memory: The bytes for the weights, the inputs and all that the session allocates.

        Raises:
            SymdimsError: No size fits, a dim lacks a size, or ONNX Runtime does not load the model.
        """
        self._checked({name: 0})
        fit = self._fit(name, sizes or {}, memory)
        if not fit.measured:
            warnings.warn(f"{name}={fit.size} is extrapolated: no run of that size could be made here", stacklevel=2)
        return fit.size

    def _fit(self, name: str | None, sizes: Mapping[str, int], memory: float, result: Analysis | None = None) -> Fit:
        """Find the largest size of the dim `name` that fits in `memory`.

        Without a `name`, the dim that has no size varies. If `result` is given, its model is measured.
        """
        if isinstance(memory, bool) or not isinstance(memory, Real) or not 0 <= memory < math.inf:
            raise SymdimsError(f"memory must be a number of bytes, such as 4 << 30, not {memory!r}")
        dim = OneFreeDim(self._inferred, self._input_sizes(sizes), name)
        return largest_fit(dim, (result or self)._cost_model, int(memory))

    @cached_property
    def _cost_model(self) -> CostModel:
        return CostModel(self._inferred)

    def _input_sizes(self, sizes: Mapping[str, int]) -> dict[str, Dim]:
        """Return each input dim as a number, or as a formula of those that `sizes` leaves out."""
        table = self._table_at(sizes)
        known = {**self._inferred.user_assumptions.dims, **self._checked(sizes)}
        # The table does not replace a name that only inequalities fix.
        dims = {}
        for name, dim in self._inferred.input_dims.items():
            dims[name] = substitute(table.simplify(dim), known)
        return dims | known

    def _table_at(self, sizes: Mapping[str, int]) -> EquivalenceTable:
        """Return what is known at `sizes`. Refuse sizes at which the formulas may not hold."""
        sizes = self._checked(sizes)
        dims = self._inferred.input_dims
        conditions = conditions_of(self._inferred.facts, BEHIND_FORMULAS)
        broken = list(map(str, self.violations(sizes)))
        for condition in conditions:
            if evaluate(condition, sizes) is False:
                broken.append(show_condition(condition))
        table = self._inferred.table().given(*(equals(dims[name], size) for name, size in sizes.items()))
        if table is not None and not broken:
            return table
        message = f"these sizes break {broken[0] if broken else 'what the model demands'}"
        advice = ValidSizes(dims, conditions).advice(sizes)
        if advice:
            message += f"; {advice}"
        raise SymdimsError(message)

    def _constraints_of(self, facts: list[Fact]) -> Constraints:
        if len(facts) not in self._constraints:
            self._constraints[len(facts)] = simplest_constraints(facts, self._inferred.input_dims)
        return self._constraints[len(facts)]

    def _checked(self, sizes: Mapping[str, int]) -> dict[str, int]:
        for name in sizes:
            if name not in self._inferred.input_dims:
                raise SymdimsError(f"{name!r} is not an input dim; {list_dims(self._inferred.input_dims)}")
        return checked_sizes(sizes)

    def _dim(self, dim: int | str) -> Dim:
        if isinstance(dim, str | Integral):
            meaning = read_dim(str(dim), self._annotations)
            if meaning is not None:
                return meaning
        raise SymdimsError(f"{dim!r} is neither a dim nor a formula of dims; {list_dims(self._inferred.input_dims)}")
