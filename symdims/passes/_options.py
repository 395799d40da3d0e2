"""The keywords of the public functions and passes, declared once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, TypeVar, cast

from symdims._errors import SymdimsError
from symdims._inference.premises import Premises, checked_sizes
from symdims._rewriting.context import Context
from symdims._rewriting.target import TARGETS
from symdims._rewriting.worklist import names_in
from symdims.passes._pipeline import ALL_STAGES

Function = TypeVar("Function", bound=Callable[..., Any])


class SizeOptions(TypedDict, total=False):
    assume: Iterable[str]
    dims: Mapping[str, int] | None
    allow_empty: bool


class InferOptions(SizeOptions, total=False):
    plain_names: bool


class OptimizeOptions(SizeOptions, total=False):
    target: str
    skip: Iterable[str]


def context_of(
    *,
    target: str = "ort",
    assume: Iterable[str] = (),
    dims: Mapping[str, int] | None = None,
    skip: Iterable[str] = (),
    allow_empty: bool = False,
    plain_names: bool = False,
) -> Context:
    if target not in TARGETS:
        raise SymdimsError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
    skipped, names = [skip] if isinstance(skip, str) else list(skip), names_in(ALL_STAGES)
    for name in skipped:
        if name not in names:
            raise SymdimsError(f"cannot skip {name!r}: the simplifications and the fusions are {', '.join(names)}")
    conditions = (assume,) if isinstance(assume, str) else tuple(assume)
    if not all(isinstance(text, str) for text in conditions):
        raise SymdimsError('an assumption must be text, such as "total == past + seq"')
    premises = Premises(conditions, checked_sizes(dims or {}), allow_empty)
    return Context(premises, TARGETS[target], frozenset(skipped), plain_names)


def takes(options: type) -> Callable[[Function], Function]:
    """Give a function with `**options` these keywords in its signature, with their defaults, and no others."""

    def decorate(function: Function) -> Function:
        own = inspect.signature(function)
        known = inspect.signature(context_of).parameters
        keywords = [known[name] for name in known if name in options.__annotations__]
        signature = own.replace(parameters=[*list(own.parameters.values())[:-1], *keywords])

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            signature.bind(*args, **kwargs)
            return function(*args, **kwargs)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Function, checked)

    return decorate
