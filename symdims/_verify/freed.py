"""Check a model whose axes were freed: other batches row by row, and other lengths by running it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims
from symdims._inference.premises import DAMAGED, Metadata
from symdims._verify.claims import Claims
from symdims._verify.inputs.feeds import Feed
from symdims._verify.inputs.trials import Trial
from symdims._verify.judging import Grade, Judge
from symdims._verify.noise import Noise
from symdims._verify.pair import Pair
from symdims._verify.result import Verification
from symdims._verify.runtime import Failed


class Freed(NamedTuple):
    """One dim of the new model that was a number in the old."""

    name: str
    exported: int
    pinned: int | None  # If it is a number again.
    axes: Mapping[str, Sequence[int]]  # Of each input.
    is_batch: bool
    blocks: Mapping[str, int]  # How often an output's axis holds the batch, where that is more than once.

    def size_in(self, feed: Feed) -> int:
        return next((np.shape(feed[name])[axes[0]] for name, axes in self.axes.items() if name in feed), self.exported)


def freed_dims(old: ir.Model, new: ir.Model) -> list[Freed]:
    before, after = Metadata.read(old).changes, Metadata.read(new).changes
    records = [change.to_json() for change in after[len(before) :] if change.KEY == "dynamic"]
    declared = {value.name: declared_dims(value) or () for value in new.graph.inputs}
    found = []
    try:
        listed = [(kind, each) for record in records for kind in ("batches", "lengths") for each in record[kind]]
        for kind, each in listed:
            axes = {str(name): [int(axis) for axis in own] for name, own in each["axes"].items() if name in declared}
            for dim in [declared[name][own[0]] for name, own in axes.items()][:1]:
                name, pinned = (each["name"], dim) if isinstance(dim, int) else (str(dim), None)
                found.append(Freed(name, int(each["size"]), pinned, axes, kind == "batches", each.get("blocks", {})))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise SymdimsError(DAMAGED) from error
    return found


def other_batches(dims: Sequence[Freed], trials: Sequence[Trial]) -> list[Feed]:
    """Made of the rows of the trials, of which no two are alike, so that a row in the wrong place shows."""
    plain = [trial.feed for trial in trials if not trial.is_degenerate and not trial.is_exact]
    alike = [feed for feed in plain if all(np.shape(feed[name]) == np.shape(plain[0].get(name, ())) for name in feed)]
    batches = [dim for dim in dims if dim.is_batch]
    feeds = []
    for wanted in ((3 if dim.exported != 3 else 4, 1 if dim.exported != 1 else 2) for dim in batches[:1] if alike):
        for size in wanted:
            feed, sources = dict(alike[0]), alike
            for dim in batches:
                feed = _grown(sources, dim, dim.pinned or size)
                sources = [feed]
            feeds.append(feed)
    return feeds[:1] if all(dim.pinned for dim in batches) else feeds


def _grown(sources: Sequence[Feed], dim: Freed, size: int) -> Feed:
    feed = dict(sources[0])
    for name, (axis, *_) in dim.axes.items():
        if name in feed:
            parts = [_varied(sources[turn % len(sources)].get(name, feed[name]), turn) for turn in range(size)]
            feed[name] = np.concatenate(parts, axis).take(range(size), axis)
    return feed


def _varied(array: Any, turn: int) -> Any:
    """The same values in another order, which the original is likely to accept as well."""
    is_flags = array.dtype.kind != "f" and len(np.unique(array)) <= 2
    return array if is_flags or array.size < 5 else np.roll(array, turn, -1) if array.ndim > 1 else array


def _groups(dims: Sequence[Freed], feed: Feed) -> Iterator[tuple[Feed, dict[str, list[int]]]]:
    """Feeds for the original that cover all rows, each with its rows of each batch."""
    batches = [dim for dim in dims if dim.is_batch]
    for turn in range(max((-(-dim.size_in(feed) // dim.exported) for dim in batches), default=1)):
        part, rows = dict(feed), {}
        for dim in batches:
            rows[dim.name] = [(turn * dim.exported + row) % dim.size_in(feed) for row in range(dim.exported)]
            part |= {name: part[name].take(rows[dim.name], axes[0]) for name, axes in dim.axes.items() if name in part}
        yield part, rows


def _rows_of(output: ir.Value, actual: Any, expected: Any, dims: Sequence[Freed], feed: Feed, rows: Any) -> Any:
    if not isinstance(actual, np.ndarray) or actual.ndim != np.ndim(expected):
        return actual
    declared = declared_dims(output) or ()
    for axis, (own, old) in enumerate(zip(actual.shape, expected.shape)):
        fitting = [dim for dim in dims if dim.is_batch and own * dim.exported == old * dim.size_in(feed)]
        fitting.sort(key=lambda dim: dim.name not in str(declared[axis : axis + 1]))
        if own != old and fitting:
            blocks = (fitting[0].blocks.get(output.name or "", 1), fitting[0].size_in(feed), -1)
            apart = actual.reshape(int(np.prod(actual.shape[:axis])), *blocks) if actual.size else None
            shape = (*actual.shape[:axis], old, *actual.shape[axis + 1 :])
            actual = (
                np.zeros(shape, actual.dtype) if apart is None else apart[:, :, rows[fitting[0].name]].reshape(shape)
            )
    return actual


def run_freed(pair: Pair, dims: Sequence[Freed], feeds: Sequence[Feed]) -> tuple[list[int], Verification | None]:
    """Run the new model on `feeds`, check its dims, and compare each row that the original can compute.

    Returns the feeds that were compared, and the verdict on them.
    """
    runtime, claims = pair.runtime, Claims(pair.original.model, pair.rewritten.model)
    path, probe = pair.rewritten.probed()
    probed = runtime.run_all(path, feeds)
    runs = runtime.run_all(pair.rewritten.bare, feeds) if pair.has_float16 else probed
    loaded = runtime.run_all(pair.rewritten.whole, feeds, default_options=True)
    for feed, *results in zip(feeds, probed, runs, loaded):
        if failure := next((each for each in results if isinstance(each, Failed)), None):
            return [], _mismatch(dims, feed, f"the rewritten model {failure}")
        if isinstance(results[0], list) and (false := claims.first_false(feed, probe.read(results[0][-1]))):
            return [], _mismatch(dims, feed, false)
    groups = [
        (number, *group)
        for number, feed in enumerate(feeds)
        if not pair.original.random and all(dim.is_batch or dim.size_in(feed) == dim.exported for dim in dims)
        if all(dim.size_in(feed) for dim in dims)
        for group in _groups(dims, feed)
    ]
    expected = runtime.run_all(pair.original.bare, [part for _, part, _ in groups], persist=True) if groups else []
    known = [(*group, outputs) for group, outputs in zip(groups, expected) if isinstance(outputs, list)]
    trials = [Trial({}, part, outputs) for _, part, _, outputs in known]
    judge = Judge(pair.tolerances(pair.shapes.model.graph.outputs), Noise(pair, trials, "rows"))
    compared: list[int] = []
    error = 0.0
    for index, (number, _, rows, outputs) in enumerate(known):
        pairs = zip(pair.rewritten.model.graph.outputs, runs[number], outputs)  # type: ignore[arg-type]
        finding = judge.worst(index, [_rows_of(*each, dims, feeds[number], rows) for each in pairs])
        if finding.grade is Grade.WRONG:
            where = "".join(f"in row{'s' * (len(own) > 1)} {', '.join(map(str, own))}, " for own in rows.values())
            return [], _mismatch(dims, feeds[number], where + finding.text)
        if finding.grade is not Grade.UNCLEAR:
            compared, error = [*compared, number], max(error, finding.error or 0.0)
    return list(dict.fromkeys(compared)), Verification("verified", "", (), error) if compared else None


def sizes_of(dims: Sequence[Freed], feed: Feed) -> dict[str, int]:
    return {dim.name: dim.size_in(feed) for dim in dims}


def _mismatch(dims: Sequence[Freed], feed: Feed, text: str) -> Verification:
    sizes = sizes_of(dims, feed)
    return Verification("mismatch", f"at {', '.join(f'{k}={v}' for k, v in sizes.items())}, {text}", (sizes,))
