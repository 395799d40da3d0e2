"""The command line's flags."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from symdims._algebra.printer import PLAIN_NAME
from symdims._cli.byte_sizes import byte_size
from symdims._dynamic.request import EVERY_INPUT
from symdims._errors import SymdimsError
from symdims._rewriting.target import ORT, TARGETS
from symdims._rewriting.worklist import names_in
from symdims._version import __version__
from symdims.passes._pipeline import ALL_STAGES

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
  symdims model.onnx --range batch=1:8:32    shapes for trtexec (give each dim)
  symdims b1.onnx out.onnx --dynamic batch   free a fixed batch
  symdims in/ out/                           every model of a folder
  symdims model.onnx out.onnx --dim batch=1 --assume "total == past + seq"

exit status: 0 done; 1 the result did not match, and nothing was written
(in a folder: a model failed or did not match, and was copied unchanged);
2 a bad file or option, and nothing was written"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SymdimsError(f"{message} (see symdims --help)")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    # Path drops a trailing slash, so look at the text first.
    exists = os.path.lexists(Path(args.model))
    args.is_folder = os.path.isdir(args.model) if exists else any(map(_has_slash, (args.model, args.output or "")))
    if _has_slash(args.output or "") and not args.is_folder:
        parser.error(f"argument OUTPUT: expected a file, not the folder {args.output!r}")
    if "" in (args.model, args.output):  # An unset shell variable must not mean the current folder.
        parser.error("MODEL and OUTPUT cannot be empty")
    args.model, args.output = Path(args.model), None if args.output is None else Path(args.output)
    if args.benchmark and args.explain is not None:
        parser.error("--explain times nothing: leave out --benchmark")
    if args.output is None and not args.benchmark:
        for flag in ("infer_only", "plain_names", "inputs"):
            if getattr(args, flag):
                parser.error(f"--{flag.replace('_', '-')} needs an OUTPUT")
    elif args.explain is not None:
        parser.error("--explain writes no model: leave out OUTPUT")
    if args.fit is not None:
        _check_fit(args, parser)
    rewriting = ("target", "skip", "opset", "freeze", "fold_limit", "keep", "pack", "dynamic")
    given = [flag for flag in rewriting if getattr(args, flag) != parser.get_default(flag)]
    args.asks_for_rewrite, args.target = bool(given), args.target or ORT.name
    if args.infer_only and (refused := [flag for flag in given if getattr(args, flag) != ORT.name]):
        parser.error(f"--infer-only changes no node: leave out --{refused[0].replace('_', '-')}")
    if args.inputs and args.no_verify and not args.benchmark:
        parser.error("--inputs is for the check that --no-verify skips")
    ranges, args.range = args.range, dict(args.range)
    if len(set(ranges)) > len(args.range):
        parser.error("--range gives two ranges for one dim")
    pins = args.dim
    args.dim = dict(pins)
    if len(set(pins)) > len(args.dim):
        parser.error("--dim gives two sizes or names for one dim")
    freed, args.dynamic = args.dynamic or [], {}
    for name, axis, dim in freed:
        if args.dynamic.setdefault(name, {}).setdefault(axis, dim) != dim:
            parser.error("--dynamic gives two names for one axis")
    return args


def _check_fit(args: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    if args.is_folder:
        parser.error("--fit takes one model, not a folder")
    if args.output:
        parser.error(f"--fit writes no model: leave out {str(args.output)!r}, or quote a size such as '4 GB'")
    for flag in ("explain", "range", "benchmark"):
        if getattr(args, flag) != parser.get_default(flag):
            parser.error(f"--fit is a question of its own: leave out --{flag}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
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
        "--fit", metavar="SIZE", type=byte_size, help="find how large the dim that is not pinned can be in this memory"
    )
    parser.add_argument("--report", metavar="FILE", type=_file, help="write all findings as JSON")

    add = parser.add_argument_group("what the inputs will be").add_argument
    add(
        "--dim",
        metavar="NAME=SIZE|NAME",
        type=_dim,
        action="append",
        default=[],
        help="pin or rename an input dim (repeatable)",
    )
    add(
        "--dynamic",
        metavar="[INPUT:AXIS=]NAME",
        type=_axis,
        action="append",
        help="make a fixed axis dynamic, such as input_ids:1=seq; a name alone is axis 0 of every input (repeatable)",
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
    add("--skip", metavar="NAME", action="append", default=[], help=f"turn a rewrite off (repeatable): {names}")
    add("--opset", metavar="N", type=int, help="convert the model to this opset first")
    add("--freeze", action="store_true", help="make constants of the initializers that are listed as inputs")
    add(
        "--fold-limit",
        metavar="SIZE",
        type=byte_size,
        help="how much folding may add to the model, such as 0 or 16MB (default: 1MiB or 1%% of the weights, if more)",
    )
    add("--infer-only", action="store_true", help="add shapes and change no node")
    add("--plain-names", action="store_true", help="write identifiers in place of formulas")

    add = parser.add_argument_group("doing less work").add_argument
    add(
        "--keep",
        metavar="NAME[INDEX]",
        action="append",
        help="keep only this output, or this part of it, such as 'logits[:, -1:]' or 'present.*' (repeatable)",
    )
    add("--pack", action="store_true", help="do not compute padded positions, which become 0 in the outputs")

    add = parser.add_argument_group("checking the result in ONNX Runtime").add_argument
    add("--inputs", metavar="FILE.npz", type=Path, help="check and time with these inputs instead of made-up ones")
    add("--no-verify", action="store_true", help="skip the check")

    add = parser.add_argument_group("deploying").add_argument
    add(
        "--range",
        metavar="NAME=LEAST:USUAL:MOST",
        type=_range,
        action="append",
        default=[],
        help="print trtexec's --minShapes, --optShapes and --maxShapes (repeat it for each free dim)",
    )
    add("--benchmark", action="store_true", help="time the original and the result, at --dim, --range or --inputs")
    return parser


def _has_slash(text: str) -> bool:
    return text.endswith(("/", os.sep))


def _file(text: str) -> Path:
    if _has_slash(text):  # Path would drop the slash.
        raise argparse.ArgumentTypeError(f"expected a file, not the folder {text!r}")
    return Path(text)


def _range(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, given = (part.strip() for part in text.rpartition("="))
    parts = [part.strip() for part in given.split(":")]
    if not name or len(parts) not in (1, 3) or not all(map(_is_size, parts)):
        raise argparse.ArgumentTypeError(f"expected NAME=LEAST:USUAL:MOST, such as batch=1:8:32, not {text!r}")
    sizes = [int(part) for part in parts] * (3 // len(parts))
    if sizes != sorted(sizes):
        raise argparse.ArgumentTypeError(f"expected least <= usual <= most, not {text!r}")
    return name, tuple(sizes)


def _is_size(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def _axis(text: str) -> tuple[str, int, str]:
    if PLAIN_NAME.fullmatch(text):
        return EVERY_INPUT, 0, text
    if (match := re.fullmatch(r"(.+):(-?[0-9]{1,9})=(.+)", text, re.DOTALL)) is None:
        raise argparse.ArgumentTypeError(f"expected NAME, such as batch, or INPUT:AXIS=NAME, not {text!r}")
    return match[1], int(match[2]), match[3]


def _dim(text: str) -> tuple[str, int | str]:
    name, _, given = (part.strip() for part in text.rpartition("="))
    is_size = _is_size(given)
    if not name or not (is_size or PLAIN_NAME.fullmatch(given)):
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as batch=1, or NAME=NEW_NAME, not {text!r}")
    return name, int(given) if is_size else given
