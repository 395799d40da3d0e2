"""`--range`: the least, usual and most shapes of every input, as trtexec takes them."""

from __future__ import annotations

import argparse
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from symdims import _files
from symdims._algebra.condition import evaluate, show_condition
from symdims._algebra.expr import symbol
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._cli import steps
from symdims._cli.jobs import Job, cause_of
from symdims._cli.terminal import Field, Verbatim, printable
from symdims._errors import SymdimsError
from symdims._inference.premises import list_dims
from symdims._inference.result import Inference
from symdims._inference.solving import Sizes, size_at
from symdims._inference.ties import ties_of
from symdims._inference.valid_sizes import ValidSizes, binding
from symdims._reporting.constraints import tying_conditions
from symdims._reporting.records import Assumption
from symdims._verify.inputs.feeds import required_inputs
from symdims._verify.result import at_sizes
from symdims.passes._options import context_of
from symdims.passes._pipeline import infer_for_writing

Ranges: TypeAlias = Mapping[str, Sequence[int]]

_POINTS = {"min": "least", "opt": "usual", "max": "most"}
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'["$`\\!]')


def shapes_for_ranges(args: argparse.Namespace) -> Inference:
    """Of the model with the inputs that the other options give it."""
    return infer_for_writing(_files.load(args.model), context_of(**steps.options_of(args)))[0]


def profiles_of(jobs: Mapping[Path, Job], ranges: Ranges) -> dict[Path, Profile]:
    """Of each model of a folder that has one of the dims."""
    profiles: dict[Path, Profile] = {}
    unused = dict(ranges)
    for name, job in jobs.items() if ranges else ():
        try:
            inferred = shapes_for_ranges(job.args)
        except Exception as error:
            job.error = job.error or cause_of(error)
            continue
        own = {dim: sizes for dim, sizes in ranges.items() if dim in inferred.input_dims}
        job.unfit += [f"--range {shlex.quote(f'{dim}={_spelled(ranges[dim])}')}" for dim in ranges if dim not in own]
        unused = {dim: sizes for dim, sizes in unused.items() if dim not in own}
        try:
            profiles |= {name: Profile(inferred, own)} if own else {}
        except SymdimsError as error:
            raise SymdimsError(f"{name.as_posix()}: {error}") from None
    if unused and all(job.error is None for job in jobs.values()):
        raise SymdimsError(f"cannot give {next(iter(unused))!r} a range: none of the models has such an input dim")
    return profiles


class Profile:
    """Three sets of input shapes that the model takes. TensorRT calls them an optimization profile."""

    def __init__(self, inferred: Inference, ranges: Ranges) -> None:
        self._dims = dims = inferred.input_dims
        pins = inferred.premises.dims
        for name, sizes in ranges.items():
            if name not in dims:
                raise SymdimsError(f"cannot give {name!r} a range: it is not an input dim; {list_dims(dims)}")
            if name in pins and set(sizes) != {pins[name]}:
                raise SymdimsError(f"cannot give {name!r} a range: --dim pins it to {pins[name]}")
        conditions = tying_conditions(inferred)
        self._ties, missing = ties_of(list(dims), {*ranges, *pins}, conditions)
        if missing:
            flags = " ".join(f"--range {shlex.quote(f'{name}=LEAST:USUAL:MOST')}" for name in missing)
            raise SymdimsError(f"every free dim needs a range: add {flags}")
        valid = ValidSizes(dims, [*conditions, *binding(inferred.facts), *((tie,) for tie in self._ties.values())])
        self._sizes = {
            point: _completed(valid, {name: sizes[index] for name, sizes in ranges.items()} | dict(pins), point)
            for index, point in enumerate(_POINTS)
        }
        for name, tie in self._ties.items():
            if (sizes := self._range_of(name)) != sorted(sizes):
                raise SymdimsError(
                    f"by {tie}, the range of {name!r} is {_spelled(sizes)}, and TensorRT needs least <= usual <= most"
                )
        self._shapes = {point: dict(_shapes(inferred, sizes)) for point, sizes in self._sizes.items()}

    @property
    def usual(self) -> Sizes:
        return self._sizes["opt"]

    def check(self, assumptions: Sequence[Assumption]) -> None:
        """A rewrite may assume more than inference did."""
        for assumption in (each for each in assumptions if each.basis == "nonempty"):
            try:
                conditions = parse_conditions(assumption.condition, self._dims)
            except ParseError:
                continue  # It is about a size that depends on data.
            for point, sizes in self._sizes.items():
                if any(evaluate(condition, sizes) is False for condition in conditions):
                    raise SymdimsError(
                        f"the result assumes {assumption.condition}, which is false for the {_POINTS[point]} sizes of "
                        "--range; raise them, or add --allow-empty"
                    )

    def fields(self) -> list[Field]:
        plain = {name: tie for name, tie in self._ties.items() if self._dims[name] == symbol(name)}
        return [Field("Follows", f"{name}={_spelled(self._range_of(name))}, by {tie}") for name, tie in plain.items()]

    def flags(self) -> Verbatim:
        """On one line, for a POSIX shell."""
        words = []
        for point, shapes in self._shapes.items():
            specs = (f"{_quoted_name(name)}:{'x'.join(map(str, shape))}" for name, shape in shapes.items())
            words.append(f"--{point}Shapes={_quoted_for_shell(','.join(specs))}")
        return Verbatim(" ".join(words))

    def record(self) -> dict[str, Any]:
        return {point: {"sizes": self._sizes[point], "shapes": self._shapes[point]} for point in _POINTS}

    def _range_of(self, name: str) -> list[int]:
        return [sizes[name] for sizes in self._sizes.values()]


def _completed(valid: ValidSizes, given: Sizes, point: str) -> Sizes:
    if (sizes := valid.completed(given)) is not None:
        return sizes
    broken = valid.broken(given)
    cause = f"it needs {show_condition(broken)}" if broken else "the dims that follow would break a constraint"
    advice = valid.advice(given)
    raise SymdimsError(
        f"the model cannot run with the {_POINTS[point]} sizes of --range, {at_sizes(given)}: {cause}"
        + (advice and f"; {advice}")
    )


def _shapes(inferred: Inference, sizes: Sizes) -> Iterator[tuple[str, list[int]]]:
    """Scalars are left out: older versions of trtexec have no spelling for them, and none needs one."""
    for value in required_inputs(inferred.model.graph):
        name, dims = value.name or "", inferred[value].shape
        shape = [size for dim in dims or () if (size := size_at(dim, sizes)) is not None]
        if dims is None or len(shape) < len(dims):
            raise SymdimsError(f"--range cannot give input {name!r} a shape: it is no tensor of a declared rank")
        if shape and ("," in name or "'" in name or printable(name) != name):
            raise SymdimsError(f"--range cannot spell the name of input {name!r} for trtexec: rename the input")
        if shape:
            yield name, shape


def _spelled(sizes: Sequence[int]) -> str:
    return ":".join(map(str, sizes))


def _quoted_name(name: str) -> str:
    return f"'{name}'" if ":" in name else name


def _quoted_for_shell(text: str) -> str:
    """Double quotes are easier to read around trtexec's single ones."""
    return f'"{text}"' if "'" in text and not _SPECIAL_IN_DOUBLE_QUOTES.search(text) else shlex.quote(text)
