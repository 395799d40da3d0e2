"""What the command does with one model, be it alone or in a folder."""

from __future__ import annotations

import argparse
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import onnx_ir as ir

from symdims import _files
from symdims._analysis import Analysis
from symdims._api import analyze, infer
from symdims._inference.premises import Metadata
from symdims._reporting.records import Check, Report
from symdims._rewriting.context import Context
from symdims._transforms.records.dynamic import DynamicRecord
from symdims._verify import Verification, verify
from symdims.passes import InferShapesPass, OptimizePass
from symdims.passes._options import context_of
from symdims.passes._pipeline import adapt, snapshot

DONE, MISMATCH, REFUSED, INTERRUPTED = 0, 1, 2, 130

Feeds = Sequence[Mapping[str, Any]]
Working = Callable[[str], AbstractContextManager[None]]


def options_of(args: argparse.Namespace) -> dict[str, Any]:
    sizes = {"assume": args.assume, "dims": args.dim, "allow_empty": args.allow_empty}
    rewrites = {"target": args.target, "skip": args.skip, "opset": args.opset, "freeze": args.freeze}
    changes = {"keep": args.keep, "pack": args.pack, "dynamic_axes": args.dynamic}
    return sizes if args.infer_only else sizes | rewrites | changes | {"fold_limit": args.fold_limit}


def analyzed(args: argparse.Namespace) -> Analysis:
    return analyze(_files.load(args.model), **options_of(args))


def rewritten(
    args: argparse.Namespace, feeds: Feeds | None, working: Working
) -> tuple[ir.Model, Report, Verification | None]:
    change = (InferShapesPass if args.infer_only else OptimizePass)(**options_of(args))
    with working("Reading"):
        model = _files.load(args.model)
    with working("Inferring" if args.infer_only else "Optimizing"):
        earlier = len(Metadata.read(model).changes)
        report = change(model).report
        records = [each for each in Metadata.read(model).changes[earlier:] if isinstance(each, DynamicRecord)]
        freed = {dim.name for record in records for dim in (*record.batches, *record.lengths)}
        if args.plain_names:
            infer(model, allow_empty=args.allow_empty, plain_names=True)
    if args.no_verify:
        return model, report, None
    with working("Verifying"):
        # The original lacks the dims that were freed.
        freed |= {given for name, given in args.dim.items() if name in freed and isinstance(given, str)}
        context = context_of(dims={k: v for k, v in args.dim.items() if k not in freed}, freeze=args.freeze)
        verification = verify(_reference(args.model, context), model, feeds, dims=context.premises.dims)
    error = verification.max_error
    finite = error if error is not None and math.isfinite(error) else None  # JSON has no infinity
    check = Check(verification.status, verification.message, verification.sizes, finite)
    return model, dataclasses.replace(report, verification=check), verification


def _reference(path: Path, context: Context) -> Path | ir.Model:
    """The original, with the interface that the result was to get."""
    if not (context.renames or context.freeze):
        return path
    adapt(original := snapshot(_files.load(path)), context)
    return original
