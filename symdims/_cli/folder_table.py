"""Lay out a folder for people: a row as each model finishes, then what the models have to say, each thing once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from symdims._cli.outcome import JobResult
from symdims._cli.screens import fused_nodes, summary, verdict
from symdims._cli.terminal import Field, Screen, printable
from symdims._cli.wording import counted, some, tally
from symdims._report.records import Report

_COLUMNS = "{:>7} {:>7} {:>7}  "
_STYLES = {"verified": "green", "not verified": "yellow", "mismatch": "red", "failed": "red"}
_WIDTH = len(_COLUMNS.format("", "", "")) + max(map(len, _STYLES))
_MAX_DIMS = 12
_IN_TABLE = ("Model", "Dims", "Fusions", "Declined")


@dataclass(frozen=True)
class _TableRow:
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
        return [_TableRow("Model", self._column, ("Nodes", "After", "Fused"), "Result", "bold")]

    def row(self, name: Path, outcome: JobResult) -> Screen:
        report = outcome.report
        numbers: Sequence[object]
        if report is None:
            numbers = ("-", "-", "-")
        elif report.nodes_after is None or outcome.error is not None:
            numbers = (report.nodes, "-", "-")
        elif outcome.compared_with is not None:
            numbers = (report.nodes, report.nodes_after, "-")
        else:
            numbers = (report.nodes, report.nodes_after, fused_nodes(report).total())
        return [_TableRow(name.as_posix(), self._column, numbers, outcome.status)]


def findings(outcomes: Mapping[Path, JobResult]) -> Screen:
    """Lay out the models' summaries as one. A line that holds only for some models names them."""
    owners: dict[Field, list[Path]] = {}
    fused: Counter[str] = Counter()
    declined: Counter[str] = Counter()
    for name, outcome in outcomes.items():
        if outcome.report is None or outcome.error is not None:
            continue
        for field in _remarks(outcome.report, outcome.unused):
            owners.setdefault(field, []).append(name)
        fused += fused_nodes(outcome.report)
        declined.update(miss.fusion for miss in outcome.report.near_misses)
    labels = [field.label for field in owners]
    fields = []
    for field in sorted(owners, key=lambda field: labels.index(field.label)):
        fields.append(Field(field.label, _about(field.text, owners[field], outcomes), field.style))
    if fused:
        fields.append(Field("Fusions", tally(fused)))
    if declined:
        fields.append(Field("Declined", f"{tally(declined)}; inspect one model to see why"))
    return fields


def input_dims(outcomes: Mapping[Path, JobResult]) -> Screen:
    """Lay out the input dims, with one line for those that the same models have."""
    owners: dict[str, list[Path]] = {}
    for name, outcome in outcomes.items():
        if outcome.report is not None:
            for dim in _named_input_dims(outcome.report):
                owners.setdefault(dim, []).append(name)
    dims_by_owners: dict[tuple[Path, ...], list[str]] = {}
    for dim, names in owners.items():
        dims_by_owners.setdefault(tuple(names), []).append(dim)
    return [Field("Dims", _about(some(dims, _MAX_DIMS), names, outcomes)) for names, dims in dims_by_owners.items()]


def written(target: Path, outcomes: Mapping[Path, JobResult], copied: int, left_out: Mapping[Path, str]) -> Screen:
    by_reason: dict[str, list[str]] = {}
    for path, reason in left_out.items():
        by_reason.setdefault(reason, []).append(path.as_posix())
    fields = [Field("Left out", f"{some(names)}: {reason}") for reason, names in by_reason.items()]
    rewritten = sum(outcome.error is None for outcome in outcomes.values())
    text = f"{target}: {rewritten} of {counted(len(outcomes), 'model')} rewritten"
    if copied:
        text += f", {counted(copied, 'other file')} copied"
    return [*fields, Field("Wrote", text)]


def _remarks(report: Report, unused: Iterable[str]) -> Iterator[Field]:
    """Yield what one model's summary says beyond its row of the table."""
    for flag in unused:
        yield Field("Unused", flag)
    for part in summary("", report):
        if isinstance(part, Field) and part.label not in _IN_TABLE:
            yield part
    if report.verification is not None and report.verification.status != "verified":
        yield from verdict(report)


def _named_input_dims(report: Report) -> list[str]:
    names = []
    for port in report.inputs:
        names += [dim for dim in port.shape or () if isinstance(dim, str)]
    return list(dict.fromkeys(names))


def _about(text: str, names: Collection[Path], everyone: Collection[Path]) -> str:
    if len(names) == len(everyone):
        return text
    return f"{text} (in {some([name.as_posix() for name in names])})"
