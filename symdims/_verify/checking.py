"""The steps of a verification, in order."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from symdims import _validation
from symdims._errors import SymdimsError
from symdims._inference.premises import Premises, checked_sizes
from symdims._inference.result import Inference
from symdims._verify.claims import Claims
from symdims._verify.copies import Copies
from symdims._verify.freed import freed_dims
from symdims._verify.freed_verdict import freed_verdict, is_exported
from symdims._verify.inputs.budget import Budget
from symdims._verify.inputs.feeds import Feed, checked_feeds
from symdims._verify.inputs.memory import Memory
from symdims._verify.inputs.search import Search
from symdims._verify.inputs.space import Space
from symdims._verify.inputs.trials import Trial, drawn_afresh, given_sizes, given_trials, load_original
from symdims._verify.interface import ModelSource, as_model, interface_change
from symdims._verify.pair import Pair
from symdims._verify.reference import as_asked
from symdims._verify.result import Gaps, Unverifiable, Verification
from symdims._verify.runtime import Runtime
from symdims._verify.verdict import Comparison
from symdims.passes._pipeline import read_only_shapes, snapshot


def verify(
    original: ModelSource,
    rewritten: ModelSource,
    feeds: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
) -> Verification:
    """Run both models in ONNX Runtime, compare their outputs, and check the dims that `rewritten` declares.

    Each model is an `ir.Model`, a `ModelProto` or a path, and is left unchanged. `feeds` maps input names to arrays,
    or is a sequence of such mappings; without it, inputs are made up at several sizes. `dims` has the input dims that
    were pinned on purpose, and then any other that `rewritten` fixes is a mismatch. Raises `SymdimsError` for
    a model that cannot be read and for feeds that the original does not accept.
    """
    budget = Budget() if feeds is None else None
    old, new = as_asked(as_model(original), as_model(rewritten))
    new = new if _validation.check(new) else snapshot(new)  # Sorted.
    freed = freed_dims(old, new)
    names = {dim.name for dim in freed}
    pins = None if dims is None else {name: size for name, size in checked_sizes(dims).items() if name not in names}
    space = Space(read_only_shapes(old, Premises()), new, pins)
    given = None if feeds is None else checked_feeds((new if freed else old).graph, feeds)
    if freed and given:
        given_sizes(Space(read_only_shapes(new, Premises()), new), given)
    others = given and [feed for feed in given if not is_exported(freed, feed)]
    given = given and [feed for feed in given if is_exported(freed, feed)]
    given_sizes(space, given or [])
    if change := interface_change(old, new) or space.narrowing():
        return Verification("mismatch", change)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="symdims-") as name,
            contextlib.closing(Runtime(Path(name), modest=given is None)) as runtime,
        ):
            memory = Memory(space.shapes, modest=given is None)
            pair = Pair(space.shapes, Copies(old, Path(name)), Copies(new, Path(name)), runtime)
            trials = _trials(space, pair, memory, budget, given, gaps := Gaps())
            comparison = Comparison(pair, trials, memory, budget, gaps)
            if freed:
                result = freed_verdict(pair, freed, trials, comparison, others)
            else:
                result = comparison.verdict(Claims(pair.original.model, pair.rewritten.model))
    except Unverifiable as reason:
        return Verification("not verified", str(reason))
    except OSError as error:
        return Verification("not verified", f"cannot write a temporary copy: {error.strerror or error}")
    if result and dims is None and space.fixed:
        taken = ", ".join(dict.fromkeys(f"{each.old}={each.new}" for each in space.fixed))
        return dataclasses.replace(result, message=f"{result.message}; the rewritten model takes only {taken}")
    return result


def _trials(
    space: Space, pair: Pair, memory: Memory, budget: Budget | None, given: list[Feed] | None, gaps: Gaps
) -> list[Trial]:
    load_seconds = load_original(space, pair.original, pair.runtime)
    if budget is None:
        trials = given_trials(space, memory, pair.runtime, given or [])
    else:
        rewritten = _shapes_of(pair.rewritten.model)
        budget.start_runs(load_seconds)
        trials = Search(space, memory, pair.runtime, budget, gaps).trials(rewritten)
        if pair.original.random:
            trials = drawn_afresh(trials, pair.original, pair.runtime)
    return trials


def _shapes_of(rewritten: ir.Model) -> Inference | None:
    """A wrong rewrite may have edges of its own. If inference refuses it, ONNX Runtime will say why."""
    try:
        return Inference(rewritten, Premises(allow_empty=True))
    except SymdimsError:
        return None
