"""Put results into docs/benchmarks.md, between its marker comments, and redraw the chart."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from benchmarks import chart
from benchmarks.results import Results

PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"


def write_section(part: str, text: str) -> None:
    start, end = f"<!-- {part}: generated -->", f"<!-- {part}: end -->"
    before, rest = PAGE.read_text(encoding="utf-8").split(start)
    _, after = rest.split(end)
    PAGE.write_text(f"{before}{start}\n\n{text}\n\n{end}{after}", encoding="utf-8")


def write_chart(stored: list[Path]) -> None:
    """`stored` are the files with the latest results of inference, optimization and latency."""
    if not find_spec("matplotlib"):
        print("skipped the chart: needs matplotlib")
    elif not all(path.exists() for path in stored):
        print("skipped the chart: needs the results of all parts")
    else:
        inference, optimization, latency = map(Results.load, stored)
        if chart.can_draw(latency):
            chart.draw(inference, optimization, latency, PAGE.with_suffix(".svg"))
        else:
            print("skipped the chart: needs the latency of SmolLM2")
