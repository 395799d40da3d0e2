"""Declare the command line's flags. This module imports nothing heavy, so that `--help` answers at once."""

from __future__ import annotations

import argparse
from typing import NoReturn

from symdims._cli import values
from symdims._errors import SymdimsError
from symdims._version import __version__

_TARGETS = ("ort", "cpu", "onnx")
_DESCRIPTION = """\
Give every dim of an ONNX model a true name, then use the names to optimize it.
Without OUTPUT, describe the model and write nothing. MODEL may be a folder."""
_EXAMPLES = """\
examples:
  symdims model.onnx                         which sizes does it accept?
  symdims model.onnx --explain logits        where does this size come from?
  symdims model.onnx --inputs frame.npz      why does this input fail?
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
2 a bad file, option or input, or models that could not be compared, and no
model was written; 3 the screen or the report could not be written, or a bug"""


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        refuse(message)

    def takes_value(self, flag: str) -> bool:
        return flag != "-q" and self.get_default(flag[2:].replace("-", "_")) is not False


def refuse(message: str) -> NoReturn:
    raise SymdimsError(f"{message} (see symdims --help)")


def make_parser() -> _ArgumentParser:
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
    parser.add_argument(
        "--report", metavar="FILE", type=values.file_path, help="write a page (FILE.html), or all findings as JSON"
    )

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
        choices=_TARGETS,
        help="ONNX Runtime's fused operators (the default), what is fastest on its CPU provider, or standard ONNX only",
    )
    add(
        "--skip",
        metavar="NAME",
        type=values.split_list,
        action="extend",
        default=[],
        help="turn a rewrite off, such as attention or folding; a wrong name lists them all (repeatable)",
    )
    add("--opset", metavar="N", type=int, help="convert the model to this opset, newer or older")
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
    add(
        "--cut",
        metavar="NAME",
        action="append",
        default=[],
        help="make this inner tensor an input, and drop what only led to it (repeatable)",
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
        metavar="FILE.npz|FOLDER",
        type=values.path,
        action="append",
        default=[],
        help="check and time with these inputs; without OUTPUT, say whether the model takes them (repeatable)",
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
