"""Give each feed the outputs that the rewritten model must produce: the original's, transformed, or the user's."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from symdims._errors import SymdimsError
from symdims._sizes.inner_lengths import InnerLength
from symdims._transforms.records.base import Record
from symdims._verify.comparison.pair import ModelPair
from symdims._verify.inputs.budget import Budget, Memory
from symdims._verify.inputs.feeds import UNKNOWN, Feed
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.search import Search
from symdims._verify.inputs.trials import Trial, given_trials, load_original
from symdims._verify.result import Gaps, Unverifiable
from symdims._verify.runtime import Failed


@dataclass
class TrialMaker:
    """Makes trials that the rewritten model takes. Those that the original has a say in come first."""

    pair: ModelPair
    space: InputSpace  # Of the original.
    fed_space: InputSpace  # Of the rewritten model, if it was transformed.
    memory: Memory
    gaps: Gaps

    def made_up(self, budget: Budget, lengths: Sequence[InnerLength]) -> list[Trial]:
        """One trial has these `lengths`, if the original takes them, however little time there is."""
        pair = self.pair
        budget.start_runs(load_original(self.space, pair.original, pair.runtime))
        search = Search(self.space, self.memory, pair.runtime, budget, self.gaps)
        found = search.trials(pair.rewritten_shapes, lengths)
        trials = self._transformed(found)
        trials = self._drawn_afresh(trials + self._from_transforms(found, pair.transforms.records))
        if self._unconfirmed(trials):
            trials += self._for_rewritten_alone()
        return trials

    def given(self, given: Sequence[tuple[Feed, list[Any]]]) -> list[Trial]:
        """Each feed comes with the outputs that the user expects of it."""
        pair = self.pair
        load_original(self.space, pair.original, pair.runtime)
        feeds = [feed for feed, _ in given]
        direct = [feed for feed in feeds if pair.original_takes(feed)]
        found = given_trials(self.space, self.memory, pair.runtime, direct)
        others = [Trial({}, feed, [], is_given=True) for feed in feeds if not pair.original_takes(feed)]
        trials = self._transformed(found) + self._with_expected(others)
        trials = self._drawn_afresh(trials + self._from_transforms(found, self._unconfirmed(trials)))

        for feed, outputs in given:
            sizes = self.fed_space.sizes_of(feed)
            own = Trial(sizes, feed, outputs, has_given_outputs=True, is_given=True)
            if own.has_reference:
                trials.append(own._replace(label="the given outputs"))
            elif not pair.original_takes(feed) and all(trial.feed is not feed for trial in trials):
                trials.append(own)
        return trials

    def _transformed(self, found: Sequence[Trial]) -> list[Trial]:
        """Apply the transforms to the outputs that the original has given already."""
        if not self.pair.transforms.records:
            return list(found)
        trials = []
        reasons = []
        for trial in self._taken(found):

            def run(feed: Feed, trial: Trial = trial) -> list[Any]:
                if all(array is trial.feed.get(name) for name, array in feed.items()):
                    return trial.expected
                return self.pair.runtime.run_one(self.pair.original.bare, feed)

            try:
                trials.append(trial._replace(expected=self.pair.transforms.expected(trial.feed, run)))
            except Failed as reason:
                reasons.append(str(reason))
                self.gaps.rejected.append(trial.label or trial.sizes)
        if reasons and not trials:
            raise Unverifiable(f"no run could be compared: {reasons[0]}")
        return trials

    def _from_transforms(self, found: Sequence[Trial], records: Sequence[Record]) -> list[Trial]:
        """Return the further trials that these transforms ask for, such as other batches."""
        ordinary = [trial for trial in found if trial.is_ordinary]
        if not ordinary or self.pair.original.random:
            return []
        feeds = [trial.feed for trial in ordinary]
        more: list[Feed] = []
        for record in records:
            more += record.more_feeds(more or feeds, self.pair.declared_inputs)
        trials = []
        for feed in more:  # Each has the sizes of the trial with which it shares the most shapes.
            source = max(ordinary, key=lambda trial: sum(_is_like(trial.feed.get(name), feed[name]) for name in feed))
            trials.append(source._replace(feed=feed))
        return self._with_expected(trials)

    def _unconfirmed(self, trials: Sequence[Trial]) -> list[Record]:
        return [record for record, _ in self.pair.unconfirmed([trial.feed for trial in trials])]

    def _with_expected(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return those of `trials` for which the original has an answer, with that answer."""
        taken = self._taken(trials)
        if not taken:
            return []
        runs = self.pair.expected_runs(self.pair.original.bare, [trial.feed for trial in taken], persist=True)
        return [trial._replace(expected=run) for trial, run in zip(taken, runs) if isinstance(run, list)]

    def _drawn_afresh(self, trials: list[Trial]) -> list[Trial]:
        """Runs that were dropped have drawn random numbers that the rewritten model will not draw."""
        if not self.pair.original.random:
            return trials
        again = self._with_expected(trials)
        if len(again) < len(trials):
            raise Unverifiable("whether the original runs depends on a random op")
        return again

    def _for_rewritten_alone(self) -> list[Trial]:
        """Where no output is known, the rewritten model must still run and have the dims that it declares."""
        pair, space, budget = self.pair, self.fed_space, Budget()
        try:
            budget.start_runs(load_original(space, pair.rewritten, pair.runtime))
            memory = Memory(space.shapes, modest=True)
            found = Search(space, memory, pair.runtime, budget, self.gaps).trials(space.shapes)
        except Unverifiable:
            return []
        by_sizes: dict[tuple[int, ...], Trial] = {}
        for trial in found:
            if not pair.original_takes(trial.feed):
                unknown = trial._replace(expected=[UNKNOWN] * len(trial.expected), has_given_outputs=True)
                by_sizes.setdefault(tuple(trial.sizes.values()), unknown)
        return list(by_sizes.values())

    def _taken(self, trials: Sequence[Trial]) -> list[Trial]:
        """Add the sizes of the freed dims, and drop the trials that a pin or an assumption on those rules out."""
        if not any(record.new_dims() for record in self.pair.transforms.records):
            return list(trials)
        taken = []
        for trial in trials:
            if self.pair.rewritten_takes(trial.feed):
                with contextlib.suppress(SymdimsError):
                    taken.append(trial._replace(sizes=trial.sizes | self.fed_space.sizes_of(trial.feed)))
        return taken


def _is_like(array: Any, other: Any) -> bool:
    return getattr(array, "shape", None) == getattr(other, "shape", None)
