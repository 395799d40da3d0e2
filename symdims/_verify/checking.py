"""The steps of a verification, in order."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from symdims import _files, _validation
from symdims._conversion import to_ir
from symdims._errors import SymdimsError
from symdims._inference.premises import Premises
from symdims._verify.claims import Claims
from symdims._verify.copies import Copies
from symdims._verify.feeds import checked_feeds, required_inputs
from symdims._verify.result import Unverifiable, Verification
from symdims._verify.runtime import Runtime
from symdims._verify.space import Space
from symdims._verify.trials import collect_trials, given_sizes
from symdims._verify.verdict import Comparison
from symdims.passes._pipeline import read_only_shapes

ModelSource: TypeAlias = "ir.Model | onnx.ModelProto | str | os.PathLike[str]"


def verify(
    original: ModelSource,
    rewritten: ModelSource,
    feeds: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
) -> Verification:
    """Run both models in ONNX Runtime, compare their outputs, and check the dims that `rewritten` declares.

    Each model is an `ir.Model`, a `ModelProto` or a path, and is left unchanged. `feeds` maps input names to arrays,
    or is a sequence of such mappings; without it, inputs are made up at several sizes. Raises `SymdimsError` for
    a model that cannot be read and for feeds that the original does not accept.
    """
    old, new = _as_model(original), _as_model(rewritten)
    _validation.check(new)
    space = Space(read_only_shapes(old, Premises()), new)
    given = None if feeds is None else checked_feeds(old.graph, feeds)
    given_sizes(space, given or [])
    if change := _interface_change(old, new):
        return Verification("mismatch", change)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="symdims-") as name,
            contextlib.closing(Runtime(Path(name), modest=given is None)) as runtime,
        ):
            copies = Copies(old, Path(name))
            trials = collect_trials(space, copies, runtime, given)
            comparison = Comparison(space.shapes, copies, Copies(new, Path(name)), runtime, trials)
            return comparison.verdict(Claims(old, new))
    except Unverifiable as reason:
        return Verification("not verified", str(reason))
    except OSError as error:
        return Verification("not verified", f"cannot write a temporary copy: {error.strerror or error}")


def _as_model(source: ModelSource) -> ir.Model:
    if isinstance(source, ir.Model | onnx.ModelProto):
        return to_ir(source)
    if isinstance(source, str | os.PathLike):
        return _files.load(source)
    raise SymdimsError(f"a model must be an ir.Model, a ModelProto or a path, not {type(source).__name__}")


def _interface_change(old: ir.Model, new: ir.Model) -> str | None:
    pairs = {
        "inputs": (required_inputs(old.graph), required_inputs(new.graph)),
        "outputs": (list(old.graph.outputs), list(new.graph.outputs)),
    }
    for kind, (before, after) in pairs.items():
        expected, actual = [value.name for value in before], [value.name for value in after]
        if expected != actual:
            return f"the rewritten model's {kind} are {actual} instead of {expected}"
    kept = {value.name for value in new.graph.inputs}
    if old.ir_version > 3 and (lost := [value.name for value in old.graph.inputs if value.name not in kept]):
        return f"the rewritten model lacks the input {lost[0]!r}, whose default a caller may override"
    return None
