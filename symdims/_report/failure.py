"""This module finds out why the model does not run at some sizes, without running it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from symdims._algebra.condition import Condition, equals, evaluate, show_condition
from symdims._algebra.expr import Dim
from symdims._algebra.printer import number_or_text
from symdims._errors import SymdimsError
from symdims._graph.walks import all_nodes, given_inputs
from symdims._inference.facts import Basis, Fact
from symdims._inference.first_pass import FirstPass, InputShapes
from symdims._inference.input_dims import InputDims
from symdims._inference.result import Inference
from symdims._ops.tensor import Tensor
from symdims._report.freeable import baked_dims
from symdims._report.parting import parting_sizes
from symdims._report.records import Failure, NodeOperand, node_ref
from symdims._rewriter.functions import inlined_copy
from symdims._sizes.constraints import simplest_constraints
from symdims._sizes.solver import names_in, size_at
from symdims._sizes.valid_sizes import (
    CONSTRAINING,
    ValidSizes,
    conditions_of,
    facts_that_apply,
    without_empty,
)
from symdims._sizes.wishes import named_sizes

_NEEDS = "it needs "
_MAX_ELEMENTS = 8  # A longer vector is no shape.


class SizesRefused(SymdimsError):
    """A node cannot run at the given sizes. The message is one line, and `failure` has the rest."""

    def __init__(self, summary: str, failure: Failure) -> None:
        super().__init__(f"{summary}: {failure}")
        self.failure = failure

    def __reduce__(self) -> tuple[type[SymdimsError], tuple[str]]:
        return SymdimsError, (str(self),)  # A worker process must be able to send it to its parent.


def first_failure(inferred: Inference, sizes: Mapping[str, int], shapes: InputShapes | None = None) -> Failure | None:
    """Return why the model refuses these sizes of its input dims, or None if no shape stands against them.

    Args:
        sizes: They may leave dims out.
        shapes: Those of real inputs, which need not keep to the declared names.
    """
    if inferred.model.functions:
        inferred = Inference(inlined_copy(inferred.model), inferred.user_assumptions)
    pins = inferred.user_assumptions.dims
    stated: list[Condition] = [(equals(inferred.input_dims[name], size),) for name, size in pins.items()]
    inferred = inferred.unpinned or inferred
    unpinned = inferred.user_assumptions
    symbolic = FirstPass(inferred.model, unpinned)
    if shapes is None:
        real = FirstPass(inferred.model, replace(unpinned, dims=sizes))
    else:
        real = FirstPass(inferred.model, unpinned, shapes)
    reasons = {conflict.value.producer(): conflict.message for conflict in real.conflicts}

    open_batches = _open_batches(symbolic, sizes)
    demand = None
    disagreement = _disagreement(symbolic, sizes, shapes or {})
    if disagreement is None:
        # A rule may check less on numbers than it demands of names, and "it needs -6 >= 0" would tell nothing.
        demand = _first_broken_demand(symbolic, sizes, open_batches)
        if demand is not None and reasons.get(demand.node, _NEEDS).startswith(_NEEDS):
            reasons[demand.node] = _NEEDS + show_condition(demand.condition)
        stated += conditions_of(inferred.facts, {Basis.USER})
        conditions = _broken_conditions(inferred, stated, sizes, open_batches)
        limits = [*stated, *conditions_of(inferred.facts, CONSTRAINING)]
        advice = ValidSizes(inferred.input_dims, limits).advice(sizes)
        if demand is not None:
            advice = "; ".join(filter(None, [advice, _advice_to_free(inferred, sizes)]))
        failure = Failure(conditions=conditions, nearest=advice)
    else:
        failure = Failure(conditions=(disagreement,))

    node = next((each for each in all_nodes(inferred.model.graph) if each in reasons), None)
    if node is None:
        return failure if failure.conditions else None
    failure = replace(failure, node=node_ref(node), reason=reasons[node], operands=real_operands(node, real, inferred))
    if disagreement is not None:  # The formulas do not hold.
        return failure
    condition = demand.condition if demand is not None and demand.node is node else ()
    return replace(failure, parting=parting_sizes(node, condition, symbolic, inferred, sizes))


def _advice_to_free(inferred: Inference, sizes: Mapping[str, int]) -> str:
    """Name the flags that lift a limit which is only the exporter's mistake, if `sizes` break one."""
    baked = baked_dims(inferred)
    if all(sizes.get(dim.name, dim.size) == dim.size for dim in baked):
        return ""
    flags = " ".join(f"--dynamic {shlex.quote(dim.flag)}" for dim in baked)
    return f"the exporter pinned the size by mistake, so you can free it with {flags}"


def _first_broken_demand(symbolic: FirstPass, sizes: Mapping[str, int], open_batches: list[Dim]) -> Fact | None:
    """Find the first demand that `sizes` break, and drop its alternatives that an input dim is 0."""
    for fact in facts_that_apply(symbolic.facts, sizes):
        if fact.basis is Basis.DEMANDED and _is_broken(fact.condition, sizes, open_batches):
            return replace(fact, condition=without_empty(fact.condition, symbolic.input_dims.values()))
    return None


def real_operands(node: ir.Node, real: FirstPass, inferred: Inference) -> tuple[NodeOperand, ...]:
    """Describe what the node reads. A dim that depends on data is None."""
    ports = []
    for value in given_inputs(node):
        tensor = real[value]
        shape = None
        if tensor.shape is not None:
            shape = tuple(_written(dim, inferred) for dim in tensor.shape)
        elements = None
        if tensor.symbolic_ints and len(tensor.shape or ()) < 2 and len(tensor.symbolic_ints) <= _MAX_ELEMENTS:
            elements = tuple(_written(each, inferred) for each in tensor.symbolic_ints)
        if elements is not None and None in elements:
            elements = None
        dtype = None if tensor.dtype is None else tensor.dtype.name.lower()
        ports.append(NodeOperand(value.name or "", dtype, shape, elements))
    return tuple(ports)


def _written(dim: Dim, inferred: Inference) -> int | str | None:
    """Spell a dim as it is for any valid input. Return None unless it depends only on input dims."""
    if not names_in(dim) <= inferred.input_dims.keys():
        return None
    return number_or_text(inferred.table().simplify(dim))


def sizes_of(inferred: Inference, shapes: InputShapes) -> dict[str, int]:
    """Read the input dims off the shapes of real inputs."""
    axes: list[tuple[Dim, int]] = []
    for value, info in InputDims(inferred.model).infos.items():
        if isinstance(info, Tensor):
            axes += zip(info.shape or (), shapes.get(value.name or "", ()))
    return named_sizes(axes)


def _disagreement(symbolic: FirstPass, sizes: Mapping[str, int], shapes: InputShapes) -> str | None:
    """Return the condition that an input breaks if its size differs from what other axes make of its dim."""
    for value in symbolic.model.graph.inputs:
        pairs = zip(symbolic[value].shape or (), shapes.get(value.name or "", ()))
        for axis, (dim, size) in enumerate(pairs):
            expected = size_at(dim, sizes)
            if expected not in (None, size):
                return f"axis {axis} of {value.name} to be {dim}, which is {expected} on other axes, and not {size}"
    return None


def _open_batches(symbolic: FirstPass, sizes: Mapping[str, int]) -> list[Dim]:
    """Return the batches that have no size. An empty one would meet most conditions, but nobody means that."""
    batches = []
    for value in symbolic.model.graph.inputs:
        dims = symbolic[value].shape or ()
        if len(dims) > 1 and size_at(dims[0], sizes) is None and not symbolic.user_assumptions.allow_empty:
            batches.append(dims[0])
    return batches


def _is_broken(condition: Condition, sizes: Mapping[str, int], open_batches: list[Dim]) -> bool:
    return evaluate(without_empty(condition, open_batches), sizes) is False


def _broken_conditions(
    inferred: Inference, stated: list[Condition], sizes: Mapping[str, int], open_batches: list[Dim]
) -> tuple[str, ...]:
    """Return the model's constraints that `sizes` break, in their simplest form, and then the user's."""
    texts = []
    constraints = simplest_constraints(facts_that_apply(inferred.facts, sizes), inferred.input_dims)
    for constraint, conditions in constraints.items():
        if not any(_is_broken(each, sizes, open_batches) for each in conditions):
            continue
        text = constraint.condition
        shorter = without_empty(conditions[0], inferred.input_dims.values())  # An empty input is no remedy.
        if len(conditions) == 1 and shorter != conditions[0]:
            text = show_condition(shorter)
        texts.append(text)
    texts += [f"{show_condition(each)}, as you said" for each in stated if evaluate(each, sizes) is False]
    return tuple(texts)
