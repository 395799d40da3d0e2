"""Compare symdims with its peers, and write the results into docs/benchmarks.md."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import freeing, latency, less_work, models, page, scoring, setting, streaming, tables, tools
from benchmarks.isolation import Failure
from benchmarks.results import Results, Score


@dataclass(frozen=True)
class Part:
    loaders: Mapping[str, tools.Loader]
    names: Collection[str]  # of its models
    score: Callable[[models.Model, Mapping[str, tools.Tool]], Iterator[Score]]
    render: Callable[[Results], str]


_GENERAL = models.names("tested", "exporters", "other", "published")
_score_serving = partial(latency.score_latency, rows=latency.SERVING, seconds=60)
PARTS = {
    "infer": Part(tools.INFER, _GENERAL, scoring.score_inference, tables.inference),
    "optimize": Part(tools.OPTIMIZE, _GENERAL, scoring.score_optimization, tables.optimization),
    "latency": Part(tools.LATENCY, latency.WORKLOADS, latency.score_latency, tables.latency),
    "less-work": Part(less_work.TOOLS, less_work.WORKLOADS, less_work.score_less_work, tables.latency),
    "serving": Part(tools.SERVING, latency.SERVING, _score_serving, tables.latency),
    "streaming": Part({}, streaming.WORKLOADS, streaming.score_streaming, tables.streaming),
    "dynamic": Part(freeing.TOOLS, models.names("fixed"), freeing.score_freeing, tables.freeing),
}


def main() -> None:
    arguments = _parser().parse_args()
    cache = arguments.cache.resolve()
    stored = {name: cache / f"{name}.json" for name in PARTS}
    for name in arguments.parts:
        results = measure(PARTS[name], arguments.models or models.names(), cache)
        if not results.scores:
            print(f"skipped {name}: no model to measure")
            continue
        text = PARTS[name].render(results)
        print(f"\n{text}\n", flush=True)
        if not arguments.models:
            results.save(stored[name])
            page.write_section(name, text)
    if not arguments.models:
        page.write_chart([stored[name] for name in ("infer", "optimize", "latency")])


def measure(part: Part, wanted: Collection[str], cache: Path) -> Results:
    results = Results(setting.describe())

    def skip(name: str, reason: str) -> None:
        results.skipped[name] = reason
        print(f"skipped {name}: {reason}", flush=True)

    loaded = {}
    for name, load in part.loaders.items():
        try:
            loaded[name] = load()
        except ModuleNotFoundError as error:
            skip(name, f"needs {error.name}")
    for model in list(models.collect(set(wanted) & set(part.names), cache / "models", skip)):
        try:
            for score in part.score(model, loaded):
                results.scores.append(score)
                figures = " ".join(f"{name}={value:.5g}" for name, value in score.figures.items())
                print(f"{score.model:18} {score.tool:25} {figures} {score.fault}", flush=True)
        except Failure as failure:  # no tool's fault: the original itself does not run
            skip(model.name, str(failure))
    return results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run (all)")
    parser.add_argument(
        "--models", nargs="+", choices=models.names(), metavar="NAME", help="print results for these; write no docs"
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "symdims-benchmarks"
    parser.add_argument("--cache", type=Path, default=cache, help="the folder for models and results (%(default)s)")
    return parser


if __name__ == "__main__":
    main()
