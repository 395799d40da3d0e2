"""The keywords of the public functions and passes are declared and checked here, once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any, TypedDict, TypeVar, cast

import onnx

from symdims._algebra.printer import PLAIN_NAME
from symdims._errors import SymdimsError
from symdims._inference.assumptions import UserAssumptions, checked_sizes
from symdims._ort.targets import TARGETS
from symdims._pipeline import FIRST_OPSET, SKIPPABLE
from symdims._rewriter.options import Options
from symdims._transforms.dynamic.request import DynamicAxes, checked_axes
from symdims._transforms.rename import rename_in_condition

Function = TypeVar("Function", bound=Callable[..., Any])


class SizeOptions(TypedDict, total=False):
    assume: Iterable[str] | None
    dims: Mapping[str, int | str] | None
    allow_empty: bool


class InferOptions(SizeOptions, total=False):
    plain_names: bool


class SimplifyOptions(SizeOptions, total=False):
    fold_limit: int | None


class OptimizeOptions(SimplifyOptions, total=False):
    target: str
    skip: Iterable[str] | None
    opset: int | None
    freeze: bool
    keep: Iterable[str] | None
    cut: Iterable[str] | None
    pack: bool
    dynamic_axes: DynamicAxes | None


def options_of(
    *,
    target: str = "ort",
    assume: Iterable[str] | None = (),
    dims: Mapping[str, int | str] | None = None,
    skip: Iterable[str] | None = (),
    allow_empty: bool = False,
    plain_names: bool = False,
    opset: int | None = None,
    freeze: bool = False,
    fold_limit: int | None = None,
    keep: Iterable[str] | None = None,
    cut: Iterable[str] | None = None,
    pack: bool = False,
    dynamic_axes: DynamicAxes | None = None,
) -> Options:
    """Check the keywords, and return them as Options. Their defaults are those of the public API."""
    if target not in list(TARGETS):
        raise SymdimsError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
    skipped = _one_or_many(skip)
    names = SKIPPABLE
    for name in skipped:
        if name not in names:
            raise SymdimsError(f"cannot skip {name!r}: the simplifications and the fusions are {', '.join(names)}")
    conditions = _one_or_many(assume)
    if not all(isinstance(text, str) for text in conditions):
        raise SymdimsError('an assumption must be text, such as "total == past + seq"')
    last_opset = onnx.defs.onnx_opset_version()
    if opset is not None and (type(opset) is not int or not FIRST_OPSET <= opset <= last_opset):
        raise SymdimsError(f"the opset must be from {FIRST_OPSET} to {last_opset}, not {opset!r}")
    if fold_limit is not None:
        if isinstance(fold_limit, bool) or not isinstance(fold_limit, Integral) or fold_limit < 0:
            raise SymdimsError(f"the fold limit is a whole number of bytes, 0 or more, not {fold_limit!r}")
        fold_limit = int(fold_limit)  # It may be a NumPy integer.
    kept = _one_or_many(keep)
    if keep is not None and not (kept and all(isinstance(text, str) for text in kept)):
        raise SymdimsError('keep takes one or more names, such as "logits[:, -1:]" or "present.*"')
    cut_at = _one_or_many(cut)
    if not all(isinstance(name, str) for name in cut_at):
        raise SymdimsError("cut takes the names of one or more tensors")

    pins, renames = _pins_and_renames(dims or {})
    # An assumption may use a dim's old name, unless another dim gets that name.
    gone = {old: new for old, new in renames.items() if old not in renames.values()}
    renamed_conditions: list[str] = []
    for text in conditions:
        renamed_conditions += rename_in_condition(text, gone)
    return Options(
        user_assumptions=UserAssumptions(tuple(renamed_conditions), pins, allow_empty),
        target=TARGETS[target],
        skip=frozenset(skipped),
        plain_names=plain_names,
        renames=renames,
        opset=opset,
        freeze=freeze,
        fold_limit=fold_limit,
        keep=kept,
        cut=cut_at,
        pack=bool(pack),
        dynamic_axes={} if dynamic_axes is None else checked_axes(dynamic_axes),
    )


def _one_or_many(given: Any) -> tuple[Any, ...]:
    """Return the items of an option that takes one text or several. The caller checks that they are texts."""
    if given is None:
        return ()
    if isinstance(given, str) or not isinstance(given, Iterable):
        return (given,)
    return tuple(given)


def _pins_and_renames(dims: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, str]]:
    """Split `dims` into the sizes to pin and the new names."""
    if not isinstance(dims, Mapping):
        return checked_sizes(dims), {}  # This raises the error.
    renames = {old: new for old, new in dims.items() if isinstance(new, str) and PLAIN_NAME.fullmatch(new)}
    if "None" in renames.values():
        raise SymdimsError("a dim cannot be renamed to 'None', which exporters write for a dim without a name")
    pins = {name: size for name, size in dims.items() if name not in renames}
    return checked_sizes(pins), renames


def takes(accepted: type) -> Callable[[Function], Function]:
    """Give a function with `**keywords` these keywords in its signature, with their defaults, and no others."""

    def decorate(function: Function) -> Function:
        own = inspect.signature(function)
        known = inspect.signature(options_of).parameters
        keywords = [known[name] for name in known if name in accepted.__annotations__]
        signature = own.replace(parameters=[*list(own.parameters.values())[:-1], *keywords])

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            signature.bind(*args, **kwargs)
            # Callers pass None for an option that they do not set, as argparse does.
            for keyword in keywords:
                if kwargs.get(keyword.name) is None:
                    kwargs.pop(keyword.name, None)
            return function(*args, **kwargs)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Function, checked)

    return decorate
