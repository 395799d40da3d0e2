"""Lay out a folder for people: a row as each model finishes, then what the models have to say, each thing once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from symdims._cli import screens
from symdims._cli.outcome import Outcome
from symdims._cli.terminal import Field, Screen, printable
from symdims._reporting.records import Report

_COLUMNS = "{:>7} {:>7} {:>7}  "
_STYLES = {"verified": "green", "not verified": "yellow", "mismatch": "red", "failed": "red"}
_WIDTH = len(_COLUMNS.format("", "", "")) + max(map(len, _STYLES))
_MAX_NAMES = 3
_IN_TABLE = ("Model", "Dims", "Fusions", "Declined")


@dataclass(frozen=True)
class _Row:
    name: str
    column: int
    numbers: Sequence[object]
    status: str
    style: str = ""

    def lines(self, width: int) -> Iterator[Text]:
        name = printable(self.name)
        if self.column + _WIDTH <= width:
            name = set_cell_size(name, self.column)
        else:  # A name stays whole, so that it can be copied.
            yield Text(name, self.style)
            name = ""
        status = self.status, _STYLES.get(self.status, "")
        yield Text.assemble(name, _COLUMNS.format(*self.numbers), status, style=self.style)


class FolderTable:
    def __init__(self, names: Iterable[Path]) -> None:
        self._column = max(cell_len(printable(name.as_posix())) for name in names)

    def heading(self) -> Screen:
        return [_Row("Model", self._column, ("Nodes", "After", "Fused"), "Result", "bold")]

    def row(self, name: Path, outcome: Outcome) -> Screen:
        numbers: Sequence[object] = ("-", "-", "-")
        if (report := outcome.report) is not None:
            is_changed = report.nodes_after is not None and outcome.error is None
            fused = sum(_fusions(report).values())
            numbers = (report.nodes, report.nodes_after, fused) if is_changed else (report.nodes, "-", "-")
        return [_Row(name.as_posix(), self._column, numbers, outcome.status)]


def findings(outcomes: Mapping[Path, Outcome]) -> Screen:
    reports = {name: each.report for name, each in outcomes.items() if each.report and each.error is None}
    said: dict[Field, list[Path]] = {}
    for name, report in reports.items():
        fields = [Field("Unused", option) for option in outcomes[name].unused]
        fields += [f for f in screens.summary("", report) if isinstance(f, Field) and f.label not in _IN_TABLE]
        if (check := report.verification) and check.status != "verified":
            fields.append(Field("Check", f"{check.status}: {check.message}", "yellow"))
        for field in fields:
            said.setdefault(field, []).append(name)
    labels = [field.label for field in said]
    fields = [
        Field(field.label, _about(field.text, said[field], outcomes), field.style)
        for field in sorted(said, key=lambda field: labels.index(field.label))
    ]
    fused = sum(map(_fusions, reports.values()), Counter[str]())
    declined = Counter(miss.fusion for report in reports.values() for miss in report.near_misses)
    if fused:
        fields.append(Field("Fusions", _counted(fused)))
    if declined:
        fields.append(Field("Declined", f"{_counted(declined)}; inspect one model to see why"))
    return fields


def input_dims(outcomes: Mapping[Path, Outcome]) -> Screen:
    owners: dict[str, dict[Path, None]] = {}
    for name, outcome in outcomes.items():
        for port in outcome.report.inputs if outcome.report else ():
            for dim in port.shape or ():
                if isinstance(dim, str):
                    owners.setdefault(dim, {})[name] = None
    dims: dict[tuple[Path, ...], list[str]] = {}
    for dim, names in owners.items():
        dims.setdefault(tuple(names), []).append(dim)
    return [Field("Dims", _about(_some(some, 4 * _MAX_NAMES), names, outcomes)) for names, some in dims.items()]


def written(target: Path, outcomes: Mapping[Path, Outcome], copied: int, left_out: Mapping[Path, str]) -> Screen:
    by_reason = {reason: [p.as_posix() for p in left_out if left_out[p] == reason] for reason in left_out.values()}
    unchanged = sum(outcome.error is not None for outcome in outcomes.values())
    parts = [f"{len(outcomes) - unchanged} of {len(outcomes)} model{'s' * (len(outcomes) != 1)} rewritten"]
    parts += [f"{copied} other file{'s' * (copied != 1)} copied"] if copied else []
    return [
        *(Field("Left out", f"{_some(names)}: {reason}") for reason, names in by_reason.items()),
        Field("Wrote", f"{target}: {', '.join(parts)}"),
    ]


def _fusions(report: Report) -> Counter[str]:
    counts: Counter[str] = Counter()
    for fused in report.fusions:
        counts[fused.op_type] += fused.count
    del counts["Sum"]  # Emitted to prevent a fusion.
    return counts


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{what} x{count}" for what, count in counts.items())


def _about(text: str, names: Collection[Path], everyone: Collection[Path]) -> str:
    return text if len(names) == len(everyone) else f"{text} (in {_some([name.as_posix() for name in names])})"


def _some(items: Sequence[str], limit: int = _MAX_NAMES) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")
