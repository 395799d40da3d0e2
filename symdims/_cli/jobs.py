"""Make a job of each model. In a folder, each gets the options that fit it, and one that fits none is refused."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from symdims import _files
from symdims._algebra.parser import ParseError, names_only, parse_conditions
from symdims._cli.options import CommandOptions
from symdims._cli.ranges import Profile, profile_of, range_flag, spelled_range
from symdims._cli.values import split_list
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values
from symdims._inference.input_dims import InputDims
from symdims._inference.result import Inference
from symdims._options import options_of
from symdims._pipeline import apply_transforms, infer_for_writing, snapshot
from symdims._transforms.cut import is_computed
from symdims._transforms.dynamic import EVERY_INPUT
from symdims._transforms.dynamic.building import name_axes
from symdims._transforms.dynamic.request import resolve
from symdims._transforms.keep import names_a_tensor
from symdims._verify import read_feeds
from symdims._verify.inputs.feeds import checked_feeds

Feeds = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Job:
    """A job is one model, with the options that would process it alone."""

    options: CommandOptions
    feeds: Feeds = ()
    profile: Profile | None = None
    dims: Collection[str] = ()  # Options may name these.
    unused: tuple[str, ...] = ()  # These flags do not apply to it.
    error: str | None = None  # This is why it cannot be processed.


def job_for_file(options: CommandOptions) -> Job:
    options = _with_lists_split(options, [options.model])
    feeds = _feeds_of(options)
    profile = profile_of(_inferred(options), options.ranges) if options.ranges else None
    return Job(options, feeds, profile)


def jobs_for_folder(options: CommandOptions, names: Collection[Path]) -> dict[Path, Job]:
    options = _with_lists_split(options, [options.model / name for name in names])
    options.for_rewriting()  # A bad option is not the fault of each model.
    feeds = _feeds_of(options)
    jobs = {}
    for name in names:
        own = dataclasses.replace(
            options,
            model=options.model / name,
            output=options.output and options.output / name,
            compare=options.compare and options.compare / name,
        )
        try:
            jobs[name] = _fitted(own, feeds)
            if jobs[name].options.stream and _files.once_path(name) in names:
                raise SymdimsError(f"its once model would replace {_files.once_path(name).as_posix()}")
        except Exception as error:
            jobs[name] = Job(own, error=cause_of(error))
    readable = [job for job in jobs.values() if job.error is None]
    if readable:
        _refuse_unused(options, feeds, readable)
    if options.ranges:
        jobs = {name: _with_profile(job, name) for name, job in jobs.items()}
        _refuse_unused_ranges(options, jobs.values())
    return jobs


def cause_of(error: Exception) -> str:
    """Describe any error in one line. Not even a bug in symdims may cost the user the other models of a folder."""
    if isinstance(error, SymdimsError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory"
    return f"unexpected {error!r}; run it alone for a traceback"


def _feeds_of(options: CommandOptions) -> Feeds:
    feeds = []
    for path in options.inputs:
        feeds += read_feeds(path)
    return feeds


def _with_lists_split(options: CommandOptions, models: Iterable[Path]) -> CommandOptions:
    """Split the comma lists of `--assume`, `--keep` and `--cut`. Only the models tell if a comma is part of a name."""
    if all(split_list(text) == [text] for text in (*options.assume, *options.keep, *options.cut)):
        return options
    names = []
    for path in models:
        with suppress(SymdimsError):  # The job will say why a model cannot be read.
            model = snapshot(_files.load(path))
            names += [value.name or "" for value in defined_values(model.graph)]
            names += _input_dims(model)
    with_commas = [name for name in names if len(split_list(name)) > 1]

    def items_of(texts: Iterable[str]) -> tuple[str, ...]:
        items = []
        for text in texts:
            if any(name in text for name in with_commas):
                items.append(text)
            else:
                items += split_list(text)
        return tuple(items)

    assume, keep, cut = map(items_of, (options.assume, options.keep, options.cut))
    return dataclasses.replace(options, assume=assume, keep=keep, cut=cut)


def _fitted(options: CommandOptions, feeds: Feeds) -> Job:
    """Return the job with those options and feeds that name something that the model has."""
    if not feeds and not _naming_flags(options):
        return Job(options)
    model = snapshot(_files.load(options.model))
    apply_transforms(model, options_of(freeze=options.freeze))
    keep = tuple(request for request in options.keep if names_a_tensor(model.graph, request))
    cut = tuple(name for name in options.cut if is_computed(model.graph, name))
    if cut:
        apply_transforms(model, options_of(keep=keep or None, cut=cut))

    ports = {EVERY_INPUT, *(value.name for value in (*model.graph.inputs, *model.graph.outputs))}
    dynamic = {name: axes for name, axes in options.dynamic.items() if name in ports}
    name_axes(model, resolve(model, dynamic).names)

    all_renames = options_of(dims=options.dims).renames
    renames = {name: all_renames[name] for name in _input_dims(model) if name in all_renames}
    apply_transforms(model, options_of(dims=renames))
    new_names = _input_dims(model)
    dims = {}
    for name, given in options.dims.items():
        is_pin = name not in all_renames
        if name in renames or (is_pin and name in new_names):
            dims[name] = given

    # An assumption may use an old name, unless another dim has taken it.
    old_names = [name for name in renames if name not in all_renames.values()]
    known_dims = [*new_names, *old_names]
    assume = tuple(text for text in options.assume if names_only(text, known_dims))

    stream = options.stream if options.stream in new_names else None
    fitted = dataclasses.replace(options, keep=keep, cut=cut, dynamic=dynamic, dims=dims, assume=assume, stream=stream)
    own_feeds = [feed for feed in feeds if _takes(model, feed)]
    used = _naming_flags(fitted)
    unused = [flag.spelled for flag in _naming_flags(options) if flag not in used]
    if feeds and not own_feeds:
        unused.append("--inputs")
    return Job(fitted, own_feeds, dims=known_dims, unused=tuple(unused))


class _NamingFlag(NamedTuple):
    """This flag names a dim or a tensor, which only some models may have."""

    name: str
    value: str
    action: str  # If no model takes the flag, the error says that we cannot do this.
    needs: str  # It then says that none of the models has this.

    @property
    def spelled(self) -> str:
        return shlex.join((self.name, self.value))


def _naming_flags(options: CommandOptions) -> list[_NamingFlag]:
    flags = []
    for name, axes in options.dynamic.items():
        for axis, dim in axes.items():
            flags.append(_NamingFlag("--dynamic", f"{name}:{axis}={dim}", f"free an axis of {name!r}", "such an input"))
    for name, given in options.dims.items():
        verb = "pin" if isinstance(given, int) else "rename"
        flags.append(_NamingFlag("--dim", f"{name}={given}", f"{verb} {name!r}", "it"))
    flags += [_NamingFlag("--assume", text, f"assume {text!r}", "all of its dims") for text in options.assume]
    flags += [_NamingFlag("--keep", text, f"keep {text!r}", "such a tensor") for text in options.keep]
    flags += [_NamingFlag("--cut", name, f"cut at {name!r}", "such a tensor") for name in options.cut]
    if options.stream is not None:
        flags.append(_NamingFlag("--stream", options.stream, f"stream {options.stream!r}", "it"))
    return flags


def _refuse_unused(options: CommandOptions, feeds: Feeds, jobs: Sequence[Job]) -> None:
    """Raise an error for an option that applies to none of the models."""
    dims = dict.fromkeys(name for job in jobs for name in job.dims)
    listing = f"their input dims are {', '.join(map(repr, dims))}" if dims else "their inputs have no dynamic dim"
    for flag in _naming_flags(options):
        if not all(flag.spelled in job.unused for job in jobs):
            continue
        if flag.name == "--assume":
            try:
                parse_conditions(flag.value, dims)
            except (ParseError, ZeroDivisionError) as error:
                raise SymdimsError(f"cannot read the assumption {flag.value[:200]!r}: {error}") from None
        message = f"cannot {flag.action}: none of the models has {flag.needs}"
        if flag.name in ("--dim", "--assume", "--stream"):
            message += f"; {listing}"
        raise SymdimsError(message)
    taken = {id(feed) for job in jobs for feed in job.feeds}
    for feed in feeds:
        if id(feed) not in taken:
            arrays = ", ".join(f"{name!r} ({array.dtype}{list(array.shape)})" for name, array in feed.items())
            files = ", ".join(map(str, options.inputs))
            raise SymdimsError(f"cannot use {files}: none of the models takes exactly {arrays}")


def _with_profile(job: Job, name: Path) -> Job:
    """Return the job with the ranges of the dims that its model has, and with the shapes for them."""
    if job.error is not None:
        return job
    try:
        inferred = _inferred(job.options)
    except Exception as error:
        return dataclasses.replace(job, error=cause_of(error))
    ranges = {}
    unused = list(job.unused)
    for dim, sizes in job.options.ranges.items():
        if dim in inferred.input_dims:
            ranges[dim] = sizes
        else:
            unused.append(range_flag(dim, spelled_range(sizes)))
    try:
        profile = profile_of(inferred, ranges) if ranges else None
    except SymdimsError as error:
        raise SymdimsError(f"{name.as_posix()}: {error}") from None
    options = dataclasses.replace(job.options, ranges=ranges)
    return dataclasses.replace(job, options=options, profile=profile, unused=tuple(unused))


def _refuse_unused_ranges(options: CommandOptions, jobs: Collection[Job]) -> None:
    """A model that cannot be read has kept all ranges, since it might have any dim."""
    for dim in options.ranges:
        if not any(dim in job.options.ranges for job in jobs):
            raise SymdimsError(f"cannot give {dim!r} a range: none of the models has such an input dim")


def _inferred(options: CommandOptions) -> Inference:
    """Infer the shapes of the model with the inputs that the options give it."""
    inferred, _ = infer_for_writing(_files.load(options.model), options.for_rewriting())
    return inferred


def _input_dims(model: ir.Model) -> list[str]:
    return list(InputDims(model).meanings)


def _takes(model: ir.Model, feed: Mapping[str, Any]) -> bool:
    try:
        checked_feeds(model.graph, [feed])
    except SymdimsError:
        return False
    return True
