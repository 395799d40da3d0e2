"""Lay out a report for people. `--report` has everything that these screens cut short."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table

from symdims._cli.terminal import Row, Rows, literal
from symdims._verify import Verification
from symdims.fusions import SLOWER_ON_CPU
from symdims.reporting.records import FreshDim, NearMiss, NodeRef, Port, Report, Shape

_MAX_ROWS = 8
_MAX_EXAMPLES = 3
_MAX_NAME = 44
_STATUS_STYLES = {"verified": "green", "not verified": "yellow", "mismatch": "bold red"}


def inspection(name: str, report: Report) -> RenderableType:
    fusing = f"Fusions with --target {report.target} ({report.nodes} nodes would become {report.nodes_after})"
    sections = [
        _section("Inputs", _ports(report.inputs)),
        _section("Outputs", _ports(report.outputs)),
        _section("The model only runs if", _constraints(report) or [["(no constraint on its sizes was found)"]]),
        _section("Nodes that cannot run", [[_node(c.node), c.message] for c in report.conflicts]),
        _section("Assumed", list(_assumptions(report))),
        _section("Names found to be equal", list(_equivalences(report)), _MAX_EXAMPLES + 1),
        _section("Declared shapes that are false or unproved, and are replaced", _corrections(report), _MAX_EXAMPLES),
        _section("Sizes without a formula", [_fresh_dim(dim) for dim in report.fresh_dims], _MAX_EXAMPLES + 1),
        _section("Not derived", list(_not_derived(report))),
        _section(fusing, [[_fusions(report)]]),
        _section("Near misses", list(_near_misses(report)), limit=None),
    ]
    return Group(literal(name, "bold"), *(part for section in sections for part in section))


def summary(name: str, report: Report, verification: Verification | None, written: Path | None) -> RenderableType:
    after = "unchanged" if report.nodes_after is None else f"now {report.nodes_after}"
    named = f"{report.dims_named} named, {_count(len(report.equivalences), 'equivalence')}"
    if report.corrections:
        named += f", {_count(len(report.corrections), 'declared shape')} replaced"
    rows = [("Model", f"{name}: {report.nodes} nodes, {after}"), ("Dims", named)]
    rows += [("Conflict", f"{c.value} ({c.node.op_type}): {c.message}") for c in report.conflicts[:_MAX_EXAMPLES]]
    if assumed := [a.condition for a in report.assumptions if a.basis != "fits"]:
        rows.append(("Assumed", _some(assumed, _MAX_ROWS)))
    if report.target is not None:
        rows.append(("Fusions", _fusions(report)))
    if report.near_misses:
        rows.append(("Declined", f"{len(report.near_misses)}; run without the output path to see why"))
    if report.target == "ort" and (slower := [f.op_type for f in report.fusions if f.op_type in SLOWER_ON_CPU]):
        rows.append(("Note", f"{slower[0]} is slower on CPU: use --target cpu"))
    table = Table.grid(padding=(0, 1))
    table.add_column(no_wrap=True)
    for label, text in rows:
        table.add_row(literal(label, "bold"), literal(text))
    if verification is not None:
        table.add_row(literal("Check", "bold"), literal(str(verification), _STATUS_STYLES[verification.status]))
    if written is not None:
        table.add_row(literal("Wrote", "bold"), literal(str(written)))
    return table


def explanation(text: str) -> RenderableType:
    lines = text.split("\n")
    return Group(literal(lines[0], "bold"), Rows([[line.strip()] for line in lines[1:]]))


def _section(title: str, rows: Sequence[Row], limit: int | None = _MAX_ROWS) -> list[RenderableType]:
    if limit is not None and len(rows) > limit + 1:
        rows = [*rows[:limit], [f"... and {len(rows) - limit} more"]]
    return [literal(title, "bold cyan"), Rows(rows)] if rows else []


def _ports(ports: Iterable[Port]) -> list[Row]:
    """Ports of one type and shape share a row once there are many, as a KV cache has."""
    groups: dict[tuple[str | None, Shape | None], list[str]] = {}
    for port in ports:
        groups.setdefault((port.dtype, port.shape), []).append(_short(port.name))
    rows: list[Row] = []
    for (dtype, shape), names in groups.items():
        labels = names if len(names) <= _MAX_EXAMPLES else [f"{names[0]} and {len(names) - 1} more"]
        rows += [[label, f"{dtype or '?'}{_shape(shape)}"] for label in labels]
    return rows


def _constraints(report: Report) -> list[Row]:
    rows: list[Row] = []
    for constraint in report.constraints:
        rows.append([constraint.condition, f"at {_node(constraint.node)}"])
        if constraint.examples:
            rows.append([f"  (that is {constraint.examples})"])
    return rows


def _assumptions(report: Report) -> Iterator[Row]:
    for assumption in report.assumptions:
        if assumption.basis == "user":
            yield assumption.condition, "as you said"
        elif assumption.basis == "nonempty":
            yield assumption.condition, "--allow-empty turns this off"
    if any(assumption.basis == "fits" for assumption in report.assumptions):
        yield ["sizes that the model casts to float32 or int32 fit there (16 million does)"]


def _equivalences(report: Report) -> Iterator[Row]:
    groups: dict[int | str, list[str]] = {}
    for name, representative in report.equivalences.items():
        groups.setdefault(representative, []).append(_short(name))
    for representative, names in groups.items():
        yield [f"{_some(names, _MAX_EXAMPLES - 1)} = {representative}"]


def _corrections(report: Report) -> list[Row]:
    groups: dict[tuple[Shape, Shape], list[str]] = {}
    for correction in report.corrections:
        groups.setdefault((correction.declared, correction.derived), []).append(_short(correction.value))
    return [[f"{_some(names, 1)}: {_shape(old)} -> {_shape(new)}"] for (old, new), names in groups.items()]


def _fresh_dim(dim: FreshDim) -> Row:
    bounds = f"{dim.low} or more" if dim.high is None else f"{dim.low} to {dim.high}"
    return f"{_short(dim.name)}: {bounds}", f"from {_node(dim.node) if dim.node else _short(dim.value)}"


def _not_derived(report: Report) -> Iterator[Row]:
    for names, what in ((report.declared_only, "shape taken as declared"), (report.unknown_rank, "rank unknown")):
        if names:
            yield [f"{what}: {_some([_short(name) for name in names], _MAX_EXAMPLES)}"]


def _fusions(report: Report) -> str:
    return ", ".join(_times(fused.count, fused.op_type) for fused in report.fusions) or "none"


def _near_misses(report: Report) -> Iterator[Row]:
    groups: dict[tuple[str, str], list[NearMiss]] = {}
    for miss in report.near_misses:
        groups.setdefault((miss.fusion, miss.reason), []).append(miss)
    for (fusion, reason), misses in groups.items():
        first = next((miss for miss in misses if miss.assume), misses[0])
        yield [f"{_times(len(misses), fusion)}: {reason}"]
        yield [f"  at {_some([_node(miss.node) for miss in (first, *(m for m in misses if m is not first))], 1)}"]
        for a, b in first.unequal[:_MAX_EXAMPLES]:
            yield [f"  {a} is not proved equal to {b}"]
        if first.assume:
            yield ["  if it is: " + " ".join(f"--assume {shlex.quote(condition)}" for condition in first.assume)]


def _shape(shape: Shape | None) -> str:
    return "" if shape is None else f"[{', '.join('?' if dim is None else _short(str(dim), 200) for dim in shape)}]"


def _node(node: NodeRef | None) -> str:
    return "" if node is None else f"{node.op_type} {_short(node.name)}"


def _short(name: str, limit: int = _MAX_NAME) -> str:
    """Exporters put the telling part of a long name at its end."""
    if len(name) <= limit:
        return name
    tail = name[3 - limit :]
    return f"...{tail[max(tail.find('/'), 0) :]}"


def _some(items: Sequence[str], limit: int) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def _times(count: int, what: str) -> str:
    return f"{what} x{count}"


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
