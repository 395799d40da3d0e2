"""This module implements `--range`: it gives trtexec the least, usual and most shape of each input."""

from __future__ import annotations

import dataclasses
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from symdims._algebra.condition import evaluate, show_condition
from symdims._algebra.expr import symbol
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._cli.terminal import Field, Screen, ScreenPart, Verbatim, printable
from symdims._errors import SymdimsError
from symdims._graph.walks import model_nodes, op_name
from symdims._inference.assumptions import list_dims
from symdims._inference.declared import declared_dims
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._report.records import Assumption
from symdims._sizes.solver import Sizes, size_at
from symdims._sizes.ties import Ties
from symdims._sizes.valid_sizes import BINDING, ValidSizes
from symdims._verify.inputs.feeds import required_inputs
from symdims._verify.result import at_sizes

Ranges: TypeAlias = Mapping[str, Sequence[int]]

_POINTS = {"min": "least", "opt": "usual", "max": "most"}
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'["$`\\!]')


@dataclass(frozen=True)
class Profile:
    """This is what TensorRT calls an optimization profile: three sets of shapes that the model takes."""

    sizes: Mapping[str, Sizes]  # The keys are "min", "opt" and "max".
    shapes: Mapping[str, Mapping[str, list[int]]]
    derived: Sequence[str]  # Each text tells the range of a dim that follows the others.
    is_static: bool  # trtexec refuses shapes for a model without dynamic dims.
    # TensorRT fails on an Attention for which it has no kernel, unless it may decompose it.
    has_attention: bool

    @property
    def usual(self) -> Sizes:
        return self.sizes["opt"]

    def for_model(self, model: ir.Model) -> Profile:
        """Return the profile for giving trtexec `model` in place of the original."""
        return dataclasses.replace(self, is_static=_is_static(model), has_attention=_has_attention(model))

    def check(self, assumptions: Sequence[Assumption]) -> None:
        """Refuse sizes that the result rules out. A rewrite may assume more than inference did."""
        for assumption in assumptions:
            basis = Basis(assumption.basis)
            if basis not in BINDING:
                continue
            try:
                conditions = parse_conditions(assumption.condition, self.usual)
            except ParseError:
                continue  # It is about a size that depends on data.
            for point, sizes in self.sizes.items():
                if any(evaluate(condition, sizes) is False for condition in conditions):
                    which = f"the {_POINTS[point]} sizes of --range"
                    message = f"the result assumes {assumption}, which is false for {which}"
                    if basis is Basis.NONEMPTY:
                        message += "; raise them, or add --allow-empty"
                    raise SymdimsError(message)

    def screen(self, *, quiet: bool) -> Screen:
        """Lay out trtexec's flags on one line for a POSIX shell, after any remarks."""
        parts: list[ScreenPart] = []
        if not quiet:
            for text in self.derived:
                parts.append(Field("Follows", text))
            if self.is_static:
                parts.append(Field("Shapes", "none, since trtexec takes no shapes for a model with fixed inputs"))
        flags = []
        if not self.is_static:
            for point, shapes in self.shapes.items():
                flags.append(f"--{point}Shapes={_spelled_shapes(shapes)}")
        if self.has_attention:
            flags.append("--decomposableAttentions='*'")
        if flags:
            parts.append(Verbatim(" ".join(flags)))
        return parts

    def record(self) -> dict[str, Any]:
        return {point: {"sizes": self.sizes[point], "shapes": self.shapes[point]} for point in _POINTS}


def profile_of(inferred: Inference, ranges: Ranges) -> Profile:
    """Complete the user's ranges with the dims that follow from them, and check that the model takes them."""
    dims = inferred.input_dims
    pins = inferred.user_assumptions.dims
    _check_names(inferred, ranges)
    ties = Ties(inferred, {*ranges, *pins})
    if ties.missing:
        flags = " ".join(range_flag(name, "LEAST:USUAL:MOST") for name in ties.missing)
        raise SymdimsError(f"every free dim needs a range: add {flags}")
    sizes = {}
    for index, point in enumerate(_POINTS):
        given = {name: ranges[name][index] for name in ranges}
        sizes[point] = _completed(ties.valid, given | dict(pins), point)
    derived = []
    for name, tie in ties.equalities.items():
        tied_sizes = [each[name] for each in sizes.values()]
        text = spelled_range(tied_sizes)
        if tied_sizes != sorted(tied_sizes):
            raise SymdimsError(f"by {tie}, the range of {name!r} is {text}, and TensorRT needs least <= usual <= most")
        if dims[name] == symbol(name):
            derived.append(f"{name}={text}, by {tie}")
    shapes = {point: dict(_input_shapes(inferred, sizes[point])) for point in _POINTS}
    return Profile(sizes, shapes, derived, _is_static(inferred.model), _has_attention(inferred.model))


def range_flag(name: str, sizes: str) -> str:
    return f"--range {shlex.quote(f'{name}={sizes}')}"


def spelled_range(sizes: Sequence[int]) -> str:
    return ":".join(map(str, sizes))


def _check_names(inferred: Inference, ranges: Ranges) -> None:
    pins = inferred.user_assumptions.dims
    for name, sizes in ranges.items():
        if _is_static(inferred.model) and name not in inferred.input_dims:
            raise SymdimsError(
                f"cannot give {name!r} a range: the inputs have no dynamic dim, and trtexec takes no shapes for "
                "such a model; --dynamic frees an axis"
            )
        if name not in inferred.input_dims:
            listing = list_dims(inferred.input_dims)
            raise SymdimsError(f"cannot give {name!r} a range: it is not an input dim; {listing}")
        if name in pins and set(sizes) != {pins[name]}:
            raise SymdimsError(f"cannot give {name!r} a range: --dim pins it to {pins[name]}")


def _completed(valid: ValidSizes, given: Sizes, point: str) -> Sizes:
    """Add the dims that follow from the `given` ones, or say why the model cannot run with those."""
    sizes = valid.completed(given)
    if sizes is not None:
        return sizes
    broken = valid.broken(given)
    cause = "the dims that follow would break a constraint"
    if broken:
        cause = f"it needs {show_condition(broken)}"
    message = f"the model cannot run with the {_POINTS[point]} sizes of --range, {at_sizes(given)}: {cause}"
    advice = valid.advice(given)
    if advice:
        message += f"; {advice}"
    raise SymdimsError(message)


def _input_shapes(inferred: Inference, sizes: Sizes) -> Iterator[tuple[str, list[int]]]:
    """Yield the name and shape of each input but the scalars, which an older trtexec cannot take."""
    for value in required_inputs(inferred.model.graph):
        name = value.name or ""
        dims = inferred[value].shape
        evaluated = [size_at(dim, sizes) for dim in dims or ()]
        shape = [size for size in evaluated if size is not None]
        if dims is None or len(shape) < len(dims):
            raise SymdimsError(f"--range cannot give input {name!r} a shape: it is no tensor of a declared rank")
        if not shape:
            continue
        if "," in name or "'" in name or printable(name) != name:
            raise SymdimsError(f"--range cannot spell the name of input {name!r} for trtexec: rename the input")
        yield name, shape


def _is_static(model: ir.Model) -> bool:
    for value in required_inputs(model.graph):
        dims = declared_dims(value)
        if dims is None or not all(isinstance(dim, int) for dim in dims):
            return False
    return True


def _has_attention(model: ir.Model) -> bool:
    """Return True if the model has a standard Attention node that is not marked as decomposable."""
    for node in model_nodes(model):
        if op_name(node) == "Attention" and not node.attributes.get_int("TRT_decomposable"):
            return True
    return False


def _spelled_shapes(shapes: Mapping[str, list[int]]) -> str:
    """Write shapes as `a:1x3,b:1x8`, quoted for trtexec and for the shell."""
    specs = []
    for name, shape in shapes.items():
        label = f"'{name}'" if ":" in name else name
        specs.append(f"{label}:{'x'.join(map(str, shape))}")
    text = ",".join(specs)
    if "'" in text and not _SPECIAL_IN_DOUBLE_QUOTES.search(text):
        return f'"{text}"'  # Double quotes are easier to read around trtexec's single ones.
    return shlex.quote(text)
