"""Run each tool on one model, and score what it returns."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks import counting, runtime
from benchmarks.feeds import Feed
from benchmarks.isolation import Failure, Timeout, isolated, one_line
from benchmarks.judge import judge_claims, judge_rewrite
from benchmarks.models import Model
from benchmarks.results import Score
from benchmarks.tools import FLOOR, Tool

LIMIT = 120.0  # seconds for one tool on one model
Change = Callable[[Feed, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]  # It takes the original's outputs.


@dataclass(frozen=True)
class Attempt:
    seconds: float
    error: str = ""


def attempt(tool: Tool, model: onnx.ModelProto, name: str, output: Path) -> Attempt:
    """Run `tool` in a process of its own, which writes the result to `output`."""

    def run() -> Attempt:
        start = time.process_time()
        try:
            result = tool(model, name)
        except Exception as error:
            return Attempt(time.process_time() - start, one_line(error))
        seconds = time.process_time() - start
        onnx.save(result, output)
        return Attempt(seconds)

    try:
        return isolated(run, LIMIT)
    except Failure as failure:
        return Attempt(LIMIT if isinstance(failure, Timeout) else 0, str(failure))


@dataclass(frozen=True)
class Reference:
    """What a rewritten model has to compute."""

    feeds: Sequence[Feed]
    outputs: Sequence[Mapping[str, np.ndarray]]
    quantized: bool

    @classmethod
    def of(cls, model: onnx.ModelProto, feeds: Sequence[Feed]) -> Reference:
        outputs = isolated(partial(runtime.real_outputs, model, feeds))
        return cls(feeds, outputs, "DynamicQuantizeLinear" in counting.operators(model))

    def changed(self, change: Change) -> Reference:
        return replace(self, outputs=list(map(change, self.feeds, self.outputs)))

    def fault(self, rewritten: Path) -> str:
        try:
            return isolated(partial(judge_rewrite, rewritten, self.feeds, self.outputs, self.quantized), LIMIT)
        except Failure as failure:
            return str(failure)


def score_inference(model: Model, tools: Mapping[str, Tool]) -> Iterator[Score]:
    bare, feeds = runtime.stripped(model.load()), model.feeds()
    truth = isolated(partial(runtime.real_shapes, bare, feeds))
    for name, tool, output in _with_outputs(tools):
        run = attempt(tool, bare, model.name, output)
        figures = {"tensors": len(truth[0]), "seconds": run.seconds, "failed": int(bool(run.error))}
        fault = run.error
        if not run.error and name != FLOOR:
            verdict = judge_claims(onnx.load(output), feeds, truth)
            figures |= {"exact": len(verdict.exact), "false": len(verdict.false)}
            fault = next(iter(verdict.false.values()), "")
        yield Score(name, model.name, model.group, figures, fault)


def score_optimization(model: Model, tools: Mapping[str, Tool]) -> Iterator[Score]:
    original = model.load()
    reference = Reference.of(original, model.feeds())
    before, blocks = counting.operators(original), counting.attention_blocks(original)
    for name, tool, output in _with_outputs(tools):
        run = attempt(tool, original, model.name, output)
        broken = "" if run.error or name == FLOOR else reference.fault(output)
        after = before if run.error or broken else counting.operators(onnx.load(output))
        figures = {
            "blocks": blocks,
            "fused": counting.fused_attention(after - before),
            "nodes_before": before.total(),
            "nodes": after.total(),
            "broken": int(bool(broken)),
            "failed": int(bool(run.error)),
            "seconds": run.seconds,
        }
        yield Score(name, model.name, model.group, figures, run.error or broken)


def _with_outputs(tools: Mapping[str, Tool]) -> Iterator[tuple[str, Tool, Path]]:
    for name, tool in tools.items():
        with tempfile.TemporaryDirectory() as folder:
            yield name, tool, Path(folder) / "result.onnx"
