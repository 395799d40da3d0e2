"""Compare two models on the tensors that they share, where their outputs cannot tell or already differ."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import onnx_ir as ir

from symdims._verify.blame import maker
from symdims._verify.comparing import has_content, is_zero
from symdims._verify.inputs.trials import Trial
from symdims._verify.judging import Finding, Grade, Judge
from symdims._verify.lineage import ancestors
from symdims._verify.noise import Noise
from symdims._verify.pair import Pair
from symdims._verify.shared import Shared


class Survey(NamedTuple):
    """Of the shared tensors in one trial."""

    noisy: list[str]  # Those that cannot tell, in order.
    coverage: str = ""
    fault: Finding | None = None  # About the first that differs, and the rewrite that made it.


class Inside:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._shared = shared = Shared(pair.shapes, pair.rewritten.model)
        self.held = [shared.old[index] for index in shared.held]
        graph = pair.rewritten.model.graph
        indices = {value: index for index, value in reversed(list(enumerate(shared.new)))}
        computed = (*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs))
        self._indices = {value: indices[value] for value in computed if value in indices}  # In the order of computing.

    def amplifiers(self, output: str) -> list[str]:
        """The operators on the way to `output` that can turn a last bit into a step."""
        feeding = ancestors(value for value in self._pair.shapes.model.graph.outputs if value.name == output)
        return sorted(
            {node.op_type for value in feeding if value in self._shared.amplifiers and (node := value.producer())}
        )

    def surveys(self, trials: Sequence[Trial], *, hurried: bool = False) -> list[Survey | None]:
        """None where a model does not run in this way."""
        pair, shared = self._pair, self._shared
        report = partial(shared.report, shared.old)
        runs = pair.runtime.run_all(pair.original.variant("shared", report), [trial.feed for trial in trials])
        held = [
            trial._replace(feed=trial.feed | shared.held_inputs(run), expected=run)
            for trial, run in zip(trials, runs)
            if isinstance(run, list)
        ]
        path = pair.rewritten.variant("shared", shared.hold, partial(shared.report, shared.new))
        runs = pair.runtime.run_all(path, [trial.feed for trial in held])
        judge = Judge(pair.tolerances(shared.old), Noise(pair, held, "shared", shared.hold, report), hurried=hurried)
        found = [self._survey(judge, n, held[n].expected, run) for n, run in enumerate(runs) if isinstance(run, list)]
        return [*found, *[None] * (len(trials) - len(found))]

    def _survey(self, judge: Judge, number: int, expected: Sequence[Any], actual: Sequence[Any]) -> Survey:
        """Only a difference that reaches an output or a held tensor counts: a name may have found another use."""
        finding = cache(lambda value: judge.finding(number, self._indices[value], actual))

        def is_open(value: ir.Value) -> bool:
            if value not in self._indices:
                return True
            tensor = expected[self._indices[value]]
            return finding(value).grade >= Grade.UNCLEAR or not has_content(tensor) or is_zero(tensor)

        reached = set(ancestors(filter(is_open, self._shared.new[: self._shared.held.stop]), is_open))
        suspects = [value for value in self._indices if value in reached]
        for value in suspects:
            if (fault := finding(value)).grade is Grade.WRONG:
                cause = maker(value, self._indices, self._pair.shapes.model)
                text = f"the first tensor that differs is {fault.name!r}{cause}"
                return Survey([], "", fault._replace(text=text))
        noisy = [finding(value).name for value in suspects if finding(value).grade is Grade.UNCLEAR]
        count, total = sum(judge.is_close(number, i, actual) for i in self._indices.values()), len(self._indices)
        share = "all" if count == total else f"{count} of the"
        return Survey(noisy, f"{share} {total} tensors that both models share match")
