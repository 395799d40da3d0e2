"""Declare the command line's flags, and check that they go together."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable, Sequence
from typing import NoReturn, TypeVar

from symdims import _files
from symdims._cli import slips, values
from symdims._cli.options import CommandOptions
from symdims._errors import SymdimsError
from symdims._ort.targets import ORT, TARGETS
from symdims._pipeline import ALL_STAGES
from symdims._rewriter.worklist import names_in
from symdims._transforms.dynamic.request import EVERY_INPUT
from symdims._version import __version__

_DESCRIPTION = """\
Give every dim of an ONNX model a true name, then use the names to optimize it.
Without OUTPUT, describe the model and write nothing. MODEL may be a folder."""
_EXAMPLES = """\
examples:
  symdims model.onnx                         which sizes does it accept?
  symdims model.onnx --explain logits        where does this size come from?
  symdims model.onnx --dim seq=64 --fit 4GB  which batch fits in memory?
  symdims model.onnx out.onnx                optimize, verify, write
  symdims model.onnx out.onnx --target cpu   fastest on ONNX Runtime's CPU
  symdims model.onnx out.onnx --infer-only   add shapes, change no node
  symdims model.onnx --benchmark             is the result faster here?
  symdims a.onnx --compare b.onnx            do two models agree?
  symdims model.onnx --range batch=1:8:32    shapes for trtexec (give each dim)
  symdims b1.onnx out.onnx --dynamic batch   free a fixed batch
  symdims lm.onnx step.onnx --stream seq     add a cache to a decoder
  symdims in/ out/                           every model of a folder
  symdims model.onnx out.onnx --dim batch=1 --assume "total == past + seq"

exit status: 0 done; 1 the result did not match, and nothing was written
(in a folder: a model failed or did not match, and was copied unchanged);
2 a bad file or option, or models that could not be compared, and no model
was written; 3 the screen or the report could not be written, or a bug"""

_REWRITE_FLAGS = (
    "--target",
    "--skip",
    "--opset",
    "--freeze",
    "--fold-limit",
    "--keep",
    "--pack",
    "--dynamic",
    "--stream",
)
_NOT_WITH_COMPARE = ("--infer-only", "--plain-names", "--no-verify", "--explain", "--fit", "--allow-empty")

_Value = TypeVar("_Value")


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _refuse(message)

    def takes_value(self, flag: str) -> bool:
        return flag != "-q" and self.get_default(flag[2:].replace("-", "_")) is not False


def parse_arguments(words: Sequence[str]) -> CommandOptions:
    parser = _parser()
    args, unknown = parser.parse_known_intermixed_args(words)
    if not any(word.startswith("-") for word in unknown):
        slips.check_words(words, args.model, parser.takes_value)
    if unknown:
        _refuse(f"unrecognized arguments: {' '.join(unknown)}")
    if "" in (args.model, args.output):  # An unset shell variable must not mean the current folder.
        _refuse("MODEL and OUTPUT cannot be empty")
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
        pack=args.pack,
        stream=args.stream,
        asks_for_rewrite=any(flag in given for flag in _REWRITE_FLAGS),
        inputs=args.inputs,
        no_verify=args.no_verify,
        ranges=_one_each(args.range, "--range gives two ranges for one dim"),
        benchmark=args.benchmark,
    )
    _check_combination(options, given)
    return options


def _refuse(message: str) -> NoReturn:
    raise SymdimsError(f"{message} (see symdims --help)")


def _is_folder(model: str, output: str) -> bool:
    """Decide from the texts, since a Path drops a trailing slash."""
    path = values.path(model)
    if not os.path.lexists(path):
        return values.ends_in_slash(model) or values.ends_in_slash(output)
    if os.path.isdir(path):
        return True
    if values.ends_in_slash(output):
        _refuse(f"argument OUTPUT: expected a file, not the folder {output!r}")
    return False


def _one_each(pairs: Iterable[tuple[str, _Value]], complaint: str) -> dict[str, _Value]:
    by_name: dict[str, _Value] = {}
    for name, value in pairs:
        if by_name.setdefault(name, value) != value:
            _refuse(complaint)
    return by_name


def _axes_by_input(axes: Iterable[tuple[str, int, str]]) -> dict[str, dict[int, str]]:
    by_input: dict[str, dict[int, str]] = {}
    for input_name, axis, dim in dict.fromkeys(axes):
        names = by_input.setdefault(input_name, {})
        if input_name == EVERY_INPUT:  # Only the model tells which axis such a name means.
            names[len(names)] = dim
        elif names.setdefault(axis, dim) != dim:
            _refuse(f"--dynamic gives two names for one axis: {input_name}:{axis} is {names[axis]} and {dim}")
    return by_input


def _check_combination(options: CommandOptions, given: Sequence[str]) -> None:
    def forbid(flags: Iterable[str], reason: str) -> None:
        for flag in flags:
            if flag in given:
                _refuse(f"{reason}: leave out {flag}")

    if options.compare is not None:
        if options.output is not None:
            _refuse("--compare writes no model: leave out OUTPUT")
        forbid([flag for flag in _REWRITE_FLAGS if flag != "--freeze"], "--compare rewrites nothing")
        forbid(_NOT_WITH_COMPARE, "--compare only compares")
    if options.explain is not None:
        forbid(["--benchmark"], "--explain times nothing")
        if options.output is not None:
            _refuse("--explain writes no model: leave out OUTPUT")
    if options.only_inspects:
        for flag in "--infer-only", "--plain-names", "--inputs", "--stream":
            if flag in given:
                _refuse(f"{flag} needs an OUTPUT")
    if options.stream is not None:
        forbid(["--pack", "--range"], "a step model has other inputs than the original")
    if options.fit is not None:
        if options.is_folder:
            _refuse("--fit takes one model, not a folder")
        if options.output is not None:
            _refuse(f"--fit writes no model: leave out {str(options.output)!r}")
        forbid(["--explain", "--range", "--benchmark"], "--fit is a question of its own")
    if options.infer_only:
        harmless = ["--target"] if options.target == ORT.name else []
        forbid([flag for flag in _REWRITE_FLAGS if flag not in harmless], "--infer-only changes no node")
    if options.inputs is not None and options.no_verify and not options.benchmark:
        _refuse("--inputs is for the check that --no-verify skips")


def _parser() -> _ArgumentParser:
    parser = _ArgumentParser(
        prog="symdims",
        usage="%(prog)s MODEL [OUTPUT] [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or every new flag could break a script
    )
    parser.add_argument("model", metavar="MODEL", help="an ONNX model, binary or text, or a folder with models")
    parser.add_argument("output", metavar="OUTPUT", nargs="?", help="where to write the result: a file, or a folder")
    parser.add_argument("--version", action="version", version=f"symdims {__version__}")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only errors and a missing verification")
    parser.add_argument("--explain", metavar="NAME", help="show where a value, dim or node gets its sizes")
    parser.add_argument(
        "--fit",
        metavar="SIZE",
        type=values.byte_size,
        help="find how large the dim that is not pinned can be in this memory",
    )
    parser.add_argument("--report", metavar="FILE", type=values.file_path, help="write all findings as JSON")

    add = parser.add_argument_group("what the inputs will be").add_argument
    add(
        "--dim",
        metavar="NAME=SIZE|NAME",
        type=values.list_of(values.dim),
        action="extend",
        default=[],
        help="pin or rename an input dim (repeatable)",
    )
    add(
        "--dynamic",
        metavar="[INPUT:AXIS=]NAME",
        type=values.list_of(values.axis),
        action="extend",
        default=[],
        help="make a fixed axis dynamic, such as input_ids:1=seq; a name alone is that dim, or axis 0 (repeatable)",
    )
    add(
        "--assume",
        metavar="CONDITION",
        action="append",
        default=[],
        help='take as true, such as "seq <= 512" or "height %% 32 == 0" (repeatable)',
    )
    add("--allow-empty", action="store_true", help="never assume that an input dim is at least 1")

    add = parser.add_argument_group("what to write").add_argument
    add(
        "--target",
        choices=TARGETS,
        help="ONNX Runtime's fused operators (the default), what is fastest on its CPU provider, or standard ONNX only",
    )
    names = ", ".join(names_in(ALL_STAGES))
    add(
        "--skip",
        metavar="NAME",
        type=values.split_list,
        action="extend",
        default=[],
        help=f"turn a rewrite off (repeatable): {names}",
    )
    add("--opset", metavar="N", type=int, help="convert the model to this opset first")
    add("--freeze", action="store_true", help="make constants of the initializers that are listed as inputs")
    add(
        "--fold-limit",
        metavar="SIZE",
        type=values.byte_size,
        help="how much folding may add to the model, such as 0 or 16MB (default: 1MiB or 1%% of the weights, if more)",
    )
    add("--infer-only", action="store_true", help="add shapes and change no node")
    add("--plain-names", action="store_true", help="write identifiers in place of formulas")

    add = parser.add_argument_group("doing less work").add_argument
    add(
        "--keep",
        metavar="NAME[INDEX]",
        action="append",
        default=[],
        help="keep only this output, or this part of it, such as 'logits[:, -1:]' or 'present.*' (repeatable)",
    )
    add("--pack", action="store_true", help="do not compute padded positions, which become 0 in the outputs")
    add(
        "--stream",
        metavar="DIM",
        type=str.strip,
        help="take this input dim piece by piece, with a state such as a KV cache; what no piece changes "
        "goes to a second file, such as step.once.onnx",
    )

    add = parser.add_argument_group("checking the result in ONNX Runtime").add_argument
    add("--compare", metavar="OTHER", type=values.path, help="check OTHER against MODEL, and rewrite nothing")
    add(
        "--inputs",
        metavar="FILE.npz",
        type=values.path,
        help="check and time with these inputs instead of made-up ones",
    )
    add("--no-verify", action="store_true", help="skip the check")

    add = parser.add_argument_group("deploying").add_argument
    add(
        "--range",
        metavar="NAME=LEAST:USUAL:MOST",
        type=values.list_of(values.dim_range),
        action="extend",
        default=[],
        help="print trtexec's --minShapes, --optShapes and --maxShapes (repeat it for each free dim)",
    )
    add("--benchmark", action="store_true", help="time the original and the result, at --dim, --range or --inputs")
    return parser
