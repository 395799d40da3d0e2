"""Compare two models on the tensors that they share, where their outputs cannot tell or already differ."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx_ir as ir

from symdims._verify.comparing import has_content, is_zero
from symdims._verify.judging import Finding, Grade, Judge
from symdims._verify.lineage import ancestors
from symdims._verify.noise import Noise
from symdims._verify.pair import Pair
from symdims._verify.shared import QUANTIZERS, Shared, amplifiers
from symdims._verify.trials import Trial


class Survey(NamedTuple):
    """Of the shared tensors in one trial."""

    fault: Finding | None  # About the first that differs.
    noisy: list[str]  # Those that cannot tell, in order. The rest agree.


class Inside:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self.shared = Shared(pair.shapes, pair.rewritten.model)
        self.count = len({value.name for value in self.shared.values})

    def quantizers(self, output: str) -> list[str]:
        """The operators on the way to `output` that round to whole steps."""
        feeding = ancestors(value for value in self._pair.shapes.model.graph.outputs if value.name == output)
        return sorted({op_type for value in feeding for op_type in amplifiers(value)} & QUANTIZERS)

    def surveys(self, trials: Sequence[Trial]) -> list[Survey | None]:
        """None where a model does not run in this way."""
        pair, shared = self._pair, self.shared
        runs = pair.runtime.run_all(pair.original.variant("shared", shared.report), [trial.feed for trial in trials])
        held = [
            trial._replace(feed=trial.feed | shared.held_inputs(run), expected=run)
            for trial, run in zip(trials, runs)
            if isinstance(run, list)
        ]
        path = pair.rewritten.variant("shared", shared.report_and_hold)
        runs = pair.runtime.run_all(path, [trial.feed for trial in held])
        judge = Judge(pair.tolerances(shared.values), Noise(pair, held, "shared", shared.report_and_hold))
        found = [self._survey(judge, n, held[n].expected, run) for n, run in enumerate(runs) if isinstance(run, list)]
        return [*found, *[None] * (len(trials) - len(found))]

    def _survey(self, judge: Judge, number: int, expected: Sequence[Any], actual: Sequence[Any]) -> Survey:
        """Only a difference that reaches an output or a held tensor counts: a name may have found another use."""
        shared, graph = self.shared, self._pair.rewritten.model.graph
        places = {value.name: index for index, value in enumerate(shared.values)}
        places = {name: places[name] for name in shared.counterparts if name in places}  # In the order of computing.
        finding = cache(lambda name: judge.finding(number, places[name], actual))

        def is_open(value: ir.Value) -> bool:
            if value.graph is not graph or value.name not in places:
                return True
            tensor = expected[places[value.name]]
            return finding(value.name).grade >= Grade.UNCLEAR or not has_content(tensor) or is_zero(tensor)

        ends = [*graph.outputs, *(shared.counterparts[value.name] for value in shared.held)]
        reached = {value.name for value in ancestors(filter(is_open, ends), is_open) if value.graph is graph}
        findings = [finding(name) for name in places if name in reached]
        fault = next((each for each in findings if each.grade is Grade.WRONG), None)
        return Survey(fault, [each.name for each in findings if each.grade is Grade.UNCLEAR])
