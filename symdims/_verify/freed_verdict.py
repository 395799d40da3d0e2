"""The steps of verifying a model whose axes were freed, and what the verdict says of them."""

from __future__ import annotations

from collections.abc import Sequence

from symdims._inference.premises import Premises
from symdims._inference.result import Inference
from symdims._verify.claims import Claims
from symdims._verify.freed import Freed, other_batches, run_freed, sizes_of
from symdims._verify.inputs.budget import Budget
from symdims._verify.inputs.feeds import Feed
from symdims._verify.inputs.memory import Memory
from symdims._verify.inputs.search import Search
from symdims._verify.inputs.space import Space
from symdims._verify.inputs.trials import Trial, load_original
from symdims._verify.pair import Pair
from symdims._verify.result import Gaps, Verification, at_sizes
from symdims._verify.verdict import Comparison


def is_exported(dims: Sequence[Freed], feed: Feed) -> bool:
    return all(dim.size_in(feed) == dim.exported for dim in dims)


def freed_verdict(
    pair: Pair, dims: Sequence[Freed], trials: Sequence[Trial], comparison: Comparison, given: list[Feed] | None
) -> Verification:
    """`trials` and `comparison` are at the exported size. `given` are the user's feeds at others."""
    exported = {dim.name: dim.exported for dim in dims}
    parts, sizes, errors = [], [], []
    if trials and all(dim.pinned in (None, dim.exported) for dim in dims):
        first = comparison.verdict(Claims(pair.original.model, pair.rewritten.model))
        if not first:
            return first
        parts.append(first.message.replace("at the model's fixed sizes", f"as exported, {at_sizes(exported)}"))
        sizes += [exported | each for each in first.sizes]
        errors.append(first.max_error or 0.0)
    gaps, feeds = Gaps(), given or []
    if given is None:
        keeps_lengths = all(dim.is_batch or dim.pinned in (None, dim.exported) for dim in dims)
        feeds = other_batches(dims, trials) if keeps_lengths else []
        feeds += _other_lengths(pair, dims, gaps) if not all(dim.is_batch for dim in dims) else []
    compared, verdict = run_freed(pair, dims, feeds) if feeds else ([], None)
    if verdict is not None and not verdict:
        return verdict
    if verdict is not None:
        sizes += (rows := [sizes_of(dims, feeds[number]) for number in compared])
        errors.append(verdict.max_error or 0.0)
        parts.append(f"each row matches the original {at_sizes(*rows)}")
    rest = [sizes_of(dims, feed) for number, feed in enumerate(feeds) if number not in compared]
    if rest:
        parts.append(f"it runs, and its declared dims are true, {at_sizes(*rest)}")
    if not all(dim.is_batch for dim in dims):
        parts.append(f"values {'were compared at' if sizes else 'can be compared at'} the exported size only")
    failed = [run for run in gaps.rejected if not isinstance(run, str)]
    if failed:
        parts.append(f"it does not run on the inputs that were made up {at_sizes(*failed)}")
    has_rows = given is not None or compared or not any(dim.is_batch and dim.pinned != dim.exported for dim in dims)
    if not has_rows:
        parts.append("no row could be compared at another batch")
    if failed and not any(dim.size_in(feed) != dim.exported for feed in feeds for dim in dims if not dim.is_batch):
        return Verification("mismatch", parts[-1 - (not has_rows)], (dict(failed[0]),))
    status = "verified" if sizes and has_rows else "not verified"
    return Verification(status, "; ".join(parts), tuple(sizes), max(errors, default=None))  # type: ignore[arg-type]


def _other_lengths(pair: Pair, dims: Sequence[Freed], gaps: Gaps) -> list[Feed]:
    """The new model is searched for sizes as an original would be."""
    shapes = Inference(pair.rewritten.model, Premises())
    space, budget = Space(shapes, pair.rewritten.model), Budget()
    budget.start_runs(load_original(space, pair.rewritten, pair.runtime))
    trials = Search(space, Memory(shapes, modest=True), pair.runtime, budget, gaps).trials(shapes)
    distinct = {tuple(trial.sizes.items()): trial.feed for trial in reversed(trials)}
    return [feed for feed in reversed(distinct.values()) if not is_exported(dims, feed)]
