"""Give each model of a folder the options that fit it, and refuse an option that fits none."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from symdims import _files
from symdims._algebra.condition import condition_symbols
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._cli.steps import Feeds
from symdims._dynamic.request import EVERY_INPUT, resolve
from symdims._dynamic.walk import with_names
from symdims._errors import SymdimsError
from symdims._inference.declared import InputDims
from symdims._inference.names import NamePool
from symdims._inference.table import Table
from symdims._verify import read_feeds
from symdims._verify.inputs.feeds import checked_feeds
from symdims.passes._options import context_of
from symdims.passes._pipeline import adapt, snapshot


@dataclass
class Job:
    """One model, with the command line that would process it alone."""

    args: argparse.Namespace
    feeds: Feeds = ()
    dims: Collection[str] = ()  # that options may name
    unfit: list[str] = field(default_factory=list)  # the options that do not apply to it
    error: str | None = None


def jobs_of(models: Iterable[Path], args: argparse.Namespace) -> dict[Path, Job]:
    feeds = read_feeds(args.inputs) if args.inputs else []
    jobs = {name: Job(argparse.Namespace(**vars(args) | {"model": args.model / name})) for name in models}
    for job in jobs.values() if args.dim or args.assume or args.dynamic or feeds else ():
        try:
            _fit(job, feeds)
        except Exception as error:
            job.error = cause_of(error)
    if readable := [job for job in jobs.values() if job.error is None]:
        _refuse_unused(args, feeds, readable)
    return jobs


def cause_of(error: Exception) -> str:
    """Not even a bug in symdims may cost the user the other models."""
    return str(error) if isinstance(error, SymdimsError) else f"unexpected {error!r}; run it alone for a traceback"


def _fit(job: Job, feeds: Feeds) -> None:
    args = job.args
    model = snapshot(_files.load(args.model))
    adapt(model, context_of(freeze=args.freeze))
    ports = {EVERY_INPUT, *(value.name for value in (*model.graph.inputs, *model.graph.outputs))}
    flags = {name: [f"{name}:{axis}={dim}" for axis, dim in axes.items()] for name, axes in args.dynamic.items()}
    job.unfit += [f"--dynamic {shlex.quote(flag)}" for name in flags if name not in ports for flag in flags[name]]
    args.dynamic = {name: axes for name, axes in args.dynamic.items() if name in ports}
    with_names(model, resolve(model, args.dynamic).names)
    renames = context_of(dims=args.dim).renames
    own = {name: renames[name] for name in _input_dims(model) if name in renames}
    adapt(model, context_of(dims=own))
    names = _input_dims(model)
    # An assumption may use an old name, unless another dim has taken it.
    job.dims = [*names, *(old for old in own if old not in renames.values())]
    job.feeds = [feed for feed in feeds if _takes(model, [feed])]
    dim = {name: given for name, given in args.dim.items() if name in (own if name in renames else names)}
    assume = [text for text in args.assume if _speaks_of(text, job.dims)]
    job.unfit += [f"--dim {shlex.quote(f'{name}={given}')}" for name, given in args.dim.items() if name not in dim]
    job.unfit += [f"--assume {shlex.quote(text)}" for text in args.assume if text not in assume]
    job.unfit += ["--inputs"] if feeds and not job.feeds else []
    args.dim, args.assume = dim, assume


def _refuse_unused(args: argparse.Namespace, feeds: Feeds, jobs: list[Job]) -> None:
    dims = dict.fromkeys(name for job in jobs for name in job.dims)
    listing = f"their input dims are {', '.join(map(repr, dims))}" if dims else "their inputs have no dynamic dim"
    for name, given in args.dim.items():
        if not any(name in job.args.dim for job in jobs):
            verb = "pin" if isinstance(given, int) else "rename"
            raise SymdimsError(f"cannot {verb} {name!r}: none of the models has it; {listing}")
    for name in args.dynamic:
        if not any(name in job.args.dynamic for job in jobs):
            raise SymdimsError(f"cannot free an axis of {name!r}: none of the models has such an input")
    for text in args.assume:
        if not any(text in job.args.assume for job in jobs):
            try:
                parse_conditions(text, dims)
            except (ParseError, ZeroDivisionError) as error:
                raise SymdimsError(f"cannot read the assumption {text[:200]!r}: {error}") from None
            raise SymdimsError(f"cannot assume {text!r}: none of the models has all of its dims; {listing}")
    for feed in feeds:
        if not any(feed is taken for job in jobs for taken in job.feeds):
            arrays = ", ".join(f"{name!r} ({array.dtype}{list(array.shape)})" for name, array in feed.items())
            raise SymdimsError(f"cannot use {args.inputs}: none of the models takes exactly {arrays}")


def _input_dims(model: ir.Model) -> list[str]:
    return list(InputDims(model, NamePool(model), Table()).meanings)


def _speaks_of(assumption: str, dims: Collection[str]) -> bool:
    with suppress(ParseError, ZeroDivisionError):  # It may hold an odd name that only another model has.
        return all(dim.name in dims for each in parse_conditions(assumption, dims) for dim in condition_symbols(each))
    return False


def _takes(model: ir.Model, feeds: Feeds) -> bool:
    with suppress(SymdimsError):
        return bool(checked_feeds(model.graph, feeds))
    return False
