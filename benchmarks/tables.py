"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from benchmarks.results import Results, Score, total, unique
from benchmarks.tools import FLOOR, is_symdims

Cell = Callable[[Sequence[Score]], str]

_LATENCY_NOISE = 1.03  # a smaller ratio between two speed-ups is not called a loss


def inference(results: Results) -> str:
    columns: dict[str, Cell] = {
        "Exact tensors": _exact,
        "Models all exact": _all_exact,
        "Tensors with a false claim": _count("false"),
        "Models failed": _count("failed"),
    }
    losses = [
        *_losses(results, "Fewer exact tensors", "exact", max),
        *_losses(results, "More false claims", "false", min),
        *_time_losses(results),
    ]
    return _section(results, _totals(results, columns), losses, _by_model(results, "Tensors", "tensors", _shapes))


def optimization(results: Results) -> str:
    columns: dict[str, Cell] = {
        "Attention blocks fused": lambda scores: _of(total(scores, "fused"), total(scores, "blocks")),
        "Nodes left": _count("nodes"),
        "Models broken": _count("broken"),
        "Models failed": _count("failed"),
    }
    losses = [
        *_losses(results, "Fewer attention blocks fused", "fused", max),
        *_losses(results, "More nodes left", "nodes", min),
        *_time_losses(results),
    ]
    return _section(results, _totals(results, columns), losses, _by_model(results, "Nodes", "nodes_before", _nodes))


def latency(results: Results) -> str:
    rows, losses = [], []
    for model in results.models:
        scores = results.on(model)
        for workload in unique(workload for score in scores for workload in score.figures):
            speedups = {score.tool: score.figures[workload] for score in scores if not score.fault}
            cells = [f"{speedups[tool]:.2f}" if tool in speedups else "no result" for tool in results.tools]
            rows.append([f"{model}, {workload}", *cells])
            best = max((tool for tool in speedups if not is_symdims(tool)), key=speedups.__getitem__)
            losses += [
                f"{rows[-1][0]}: {tool} gives {speedup:.2f}, {best} {speedups[best]:.2f}."
                for tool, speedup in speedups.items()
                if is_symdims(tool) and speedup * _LATENCY_NOISE < speedups[best]
            ]
    return _section(results, _table(["Model and size", *results.tools], rows), losses)


def streaming(results: Results) -> str:
    columns = {"Each prefix": "prefixes", "One run": "whole", "First piece": "first"}
    rows = []
    for score in results.scores:
        cells = ["no result" if score.fault else f"{score.figures[figure]:.2f}" for figure in columns.values()]
        rows.append([score.model, *cells])
    slower = [
        score.model for score in results.scores if not score.fault and score.figures["whole"] * _LATENCY_NOISE < 1
    ]
    losses = [f"One run of the original is faster if the whole input is known: {', '.join(slower)}."] if slower else []
    return _section(results, _table(["Model", *columns], rows), losses)


def freeing(results: Results) -> str:
    rows = []
    for tool in results.tools:
        right = [score.model.removeprefix("fixed-") for score in results.of(tool) if score.figures["right"]]
        counts = [_count(figure)(results.of(tool)) for figure in ("right", "broken", "failed")]
        rows.append([tool, "all" if len(right) == len(results.models) else ", ".join(right), *counts])
    table = _table(["Tool", "Right on", "Right", "Broken", "Refused or failed"], rows, labels=2)
    return _section(results, table, [])


def _section(results: Results, table: str, losses: list[str], details: str = "") -> str:
    faults = [f"{s.model}, {s.tool}: `{s.fault}`" for s in results.scores if s.fault and is_symdims(s.tool)]
    blocks = [table, "Where symdims loses:", _bullets([*faults, *losses] or ["Nowhere in this part."])]
    if results.skipped:
        blocks += ["Skipped:", _bullets(f"{name}: {reason}" for name, reason in results.skipped.items())]
    if details:
        blocks += ["<details><summary>By model</summary>", details, "</details>"]
    return "\n\n".join([*blocks, f"Measured on {results.setting}"])


def _totals(results: Results, columns: dict[str, Cell]) -> str:
    rows = []
    for group in [None, *unique(score.group for score in results.scores)]:
        for index, tool in enumerate(results.tools):
            scores = results.of(tool, group)
            label = "" if index else f"**{group or 'all'}** ({len(scores)})"
            # The floor changes nothing, so its nodes are the originals' and its other figures say nothing.
            cells = [cell(scores) if tool != FLOOR or title == "Nodes left" else "" for title, cell in columns.items()]
            rows.append([label, tool, *cells, f"{total(scores, 'seconds'):.1f}"])
    return _table(["Models", "Tool", *columns, "CPU seconds"], rows, labels=2)


def _by_model(results: Results, title: str, figure: str, cell: Callable[[Score], str]) -> str:
    rows = []
    for model in results.models:
        scores = [score for score in results.on(model) if score.tool != FLOOR]
        cells = [f"{'failed' if s.figures['failed'] else cell(s)}; {s.figures['seconds']:.2f} s" for s in scores]
        rows.append([model, f"{scores[0].figures[figure]:,.0f}", *cells])
    return _table(["Model", title, *(tool for tool in results.tools if tool != FLOOR)], rows)


def _losses(results: Results, title: str, figure: str, pick: Callable[..., Score]) -> Iterator[str]:
    """Name the models on which a peer, with nothing wrong in its result, has the better figure."""
    lost = []
    for own in results.of("symdims"):
        rivals = [s for s in results.on(own.model) if s.tool != FLOOR and not s.fault]
        best = pick([own, *rivals], key=lambda score: total([score], figure))
        if best is not own:
            lost.append(f"{own.model} ({total([own], figure):,.0f}; {best.tool} {total([best], figure):,.0f})")
    if lost:
        yield f"{title}: {', '.join(lost)}."


def _time_losses(results: Results) -> Iterator[str]:
    own = total(results.of("symdims"), "seconds")
    for tool in results.tools:
        if tool != FLOOR and (seconds := total(results.of(tool), "seconds")) < own:
            yield f"More CPU time than {tool}: {own:.1f} s against {seconds:.1f} s."


def _count(figure: str) -> Cell:
    return lambda scores: f"{total(scores, figure):,.0f}"


def _of(part: float, whole: float) -> str:
    return f"{part:,.0f} of {whole:,.0f}"


def _exact(scores: Sequence[Score]) -> str:
    permille = 1000 * total(scores, "exact") // total(scores, "tensors")  # rounded down: 100% means all
    return f"{permille / 10:.1f}%"


def _all_exact(scores: Sequence[Score]) -> str:
    return str(sum(score.figures.get("exact") == score.figures["tensors"] for score in scores))


def _shapes(score: Score) -> str:
    false = score.figures["false"]
    return f"{_exact([score])} exact" + (f", **{false:,.0f} false**" if false else "")


def _nodes(score: Score) -> str:
    figures = score.figures
    if figures["broken"]:
        return "**broken**"
    fused = f", {_of(figures['fused'], figures['blocks'])} fused" if figures["blocks"] else ""
    return f"{figures['nodes']:,.0f}{fused}"


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
