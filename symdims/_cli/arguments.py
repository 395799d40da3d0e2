"""Read the command line's flags, and check that they go together."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TypeVar

from symdims import _files
from symdims._cli import slips, values
from symdims._cli.flags import make_parser, refuse
from symdims._cli.options import CommandOptions
from symdims._ort.targets import ORT
from symdims._transforms.dynamic import EVERY_INPUT

_REWRITE_FLAGS = (
    "--target",
    "--skip",
    "--opset",
    "--freeze",
    "--fold-limit",
    "--keep",
    "--cut",
    "--pack",
    "--dynamic",
    "--stream",
)
_NOT_WITH_COMPARE = ("--infer-only", "--plain-names", "--no-verify", "--explain", "--fit", "--allow-empty")

_Value = TypeVar("_Value")


def parse_arguments(words: Sequence[str]) -> CommandOptions:
    parser = make_parser()
    args, unknown = parser.parse_known_intermixed_args(words)
    if not any(word.startswith("-") for word in unknown):
        slips.check_words(words, args.model, parser.takes_value)
    if unknown:
        refuse(f"unrecognized arguments: {' '.join(unknown)}")
    if "" in (args.model, args.output):  # An unset shell variable must not mean the current folder.
        refuse("MODEL and OUTPUT cannot be empty")
    given = [f"--{name.replace('_', '-')}" for name, value in vars(args).items() if value != parser.get_default(name)]
    model = values.path(args.model)
    output = None if args.output is None else values.path(args.output)
    options = CommandOptions(
        model=model,
        output=output,
        compare=args.compare,
        is_folder=_is_folder(args.model, args.output or ""),
        in_place=output is not None and _files.is_same(model, output),
        quiet=args.quiet,
        explain=args.explain,
        fit=args.fit,
        report=args.report,
        dims=_one_each(args.dim, "--dim gives two sizes or names for one dim"),
        dynamic=_axes_by_input(args.dynamic),
        assume=tuple(args.assume),
        allow_empty=args.allow_empty,
        target=args.target,
        skip=tuple(args.skip),
        opset=args.opset,
        freeze=args.freeze,
        fold_limit=args.fold_limit,
        infer_only=args.infer_only,
        plain_names=args.plain_names,
        keep=tuple(args.keep),
        cut=tuple(args.cut),
        pack=args.pack,
        stream=args.stream,
        asks_for_rewrite=any(flag in given for flag in _REWRITE_FLAGS),
        inputs=tuple(args.inputs),
        no_verify=args.no_verify,
        ranges=_one_each(args.range, "--range gives two ranges for one dim"),
        benchmark=args.benchmark,
    )
    _check_combination(options, given)
    return options


def _is_folder(model: str, output: str) -> bool:
    """Decide from the texts, since a Path drops a trailing slash."""
    path = values.path(model)
    if not os.path.lexists(path):
        return values.ends_in_slash(model) or values.ends_in_slash(output)
    if os.path.isdir(path):
        return True
    if values.ends_in_slash(output):
        refuse(f"argument OUTPUT: expected a file, not the folder {output!r}")
    return False


def _one_each(pairs: Iterable[tuple[str, _Value]], complaint: str) -> dict[str, _Value]:
    by_name: dict[str, _Value] = {}
    for name, value in pairs:
        if by_name.setdefault(name, value) != value:
            refuse(complaint)
    return by_name


def _axes_by_input(axes: Iterable[tuple[str, int, str]]) -> dict[str, dict[int, str]]:
    by_input: dict[str, dict[int, str]] = {}
    for input_name, axis, dim in dict.fromkeys(axes):
        names = by_input.setdefault(input_name, {})
        if input_name == EVERY_INPUT:  # Only the model tells which axis such a name means.
            names[len(names)] = dim
        elif names.setdefault(axis, dim) != dim:
            refuse(f"--dynamic gives two names for one axis: {input_name}:{axis} is {names[axis]} and {dim}")
    return by_input


def _check_combination(options: CommandOptions, given: Sequence[str]) -> None:
    def forbid(flags: Iterable[str], reason: str) -> None:
        for flag in flags:
            if flag in given:
                refuse(f"{reason}: leave out {flag}")

    if options.compare is not None:
        if options.output is not None:
            refuse("--compare writes no model: leave out OUTPUT")
        forbid([flag for flag in _REWRITE_FLAGS if flag != "--freeze"], "--compare rewrites nothing")
        forbid(_NOT_WITH_COMPARE, "--compare only compares")
    if options.explain is not None:
        forbid(["--benchmark"], "--explain times nothing")
        forbid(["--inputs"], "--explain runs nothing")
        if options.output is not None:
            refuse("--explain writes no model: leave out OUTPUT")
    if options.only_inspects:
        for flag in "--infer-only", "--plain-names", "--stream":
            if flag in given:
                refuse(f"{flag} needs an OUTPUT")
    if options.stream is not None:
        forbid(["--pack", "--range"], "a step model has other inputs than the original")
    if options.fit is not None:
        if options.is_folder:
            refuse("--fit takes one model, not a folder")
        if options.output is not None:
            refuse(f"--fit writes no model: leave out {str(options.output)!r}")
        forbid(["--explain", "--range", "--benchmark", "--inputs"], "--fit is a question of its own")
    if options.infer_only:
        harmless = ["--target"] if options.target == ORT.name else []
        forbid([flag for flag in _REWRITE_FLAGS if flag not in harmless], "--infer-only changes no node")
    if options.inputs and options.no_verify and not options.benchmark:
        refuse("--inputs is for the check that --no-verify skips")
