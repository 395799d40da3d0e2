"""The chart that the README shows."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.results import Results, total
from benchmarks.tools import CONTROL, FLOOR, is_symdims

Bars = Mapping[str, tuple[float, str]]  # by tool, a length and a label

# Mid tones on no background, to be read on both light and dark pages.
_TEXT, _OWN, _PEER = "#767e88", "#2f81f7", "#9aa4af"
_STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "symdims",
    "text.color": _TEXT,
    "ytick.labelcolor": _TEXT,
}
_MODEL, _WORKLOAD = "smollm2-dynamo", "decode, past 1024"


def draw(inference: Results, optimization: Results, latency: Results, target: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    panels = {
        f"Tensors with an exact shape, {len(inference.models)} models": _shares(inference, "exact", "tensors", "false"),
        f"Attention blocks fused, {len(optimization.models)} models": _shares(
            optimization, "fused", "blocks", "broken"
        ),
        "CPU seconds to optimize them (less is better)": _seconds(optimization),
        "SmolLM2 speed-up, decoding after 1024 tokens": _speedups(latency),
    }
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 3.9), layout="constrained")
        for cell, (title, bars) in zip(figure.subfigures(2, 2, hspace=0.06, wspace=0.04).flat, panels.items()):
            cell.set_facecolor("none")
            cell.suptitle(title, x=0.01, horizontalalignment="left", fontweight="bold", fontsize=10)
            _draw_bars(cell.subplots(), bars)
        figure.savefig(target, transparent=True, metadata={"Date": None})


def can_draw(latency: Results) -> bool:
    return _MODEL in latency.models


def _shares(results: Results, part: str, whole: str, faults: str) -> Bars:
    bars = {}
    for tool in results.tools:
        if tool != FLOOR:
            scores = results.of(tool)
            percent = 100 * total(scores, part) // total(scores, whole)
            bars[tool] = percent, f"{percent:.0f}%, {total(scores, faults):,.0f} {faults}"
    return bars


def _seconds(results: Results) -> Bars:
    seconds = {tool: total(results.of(tool), "seconds") for tool in results.tools if tool != FLOOR}
    return {tool: (value, f"{value:.0f} s") for tool, value in seconds.items()}


def _speedups(results: Results) -> Bars:
    speedups = {s.tool: s.figures.get(_WORKLOAD, 0) for s in results.on(_MODEL) if s.tool != CONTROL}
    return {tool: (value, f"{value:.2f}x" if value else "no result") for tool, value in speedups.items()}


def _draw_bars(axes: Any, bars: Bars) -> None:
    lengths, labels = zip(*bars.values())
    drawn = axes.barh(list(bars), lengths, height=0.66, color=[_OWN if is_symdims(tool) else _PEER for tool in bars])
    axes.bar_label(drawn, labels, padding=4)
    axes.set(xlim=(0, 1.55 * max(lengths)), xticks=[], frame_on=False)
    axes.tick_params(length=0)
    axes.invert_yaxis()
