"""Lay out a report for people. `--report` has everything that these screens cut short."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from symdims._cli.terminal import Field, Row, Rows, Screen
from symdims._cli.wording import (
    MAX_EXAMPLES,
    MAX_ROWS,
    bounded,
    counted,
    first_rows,
    heading,
    node_text,
    shape_text,
    short,
    some,
    tally,
    times,
    type_text,
    uncounted,
)
from symdims._cost.units import in_bytes
from symdims._files import once_path
from symdims._ort.targets import CPU
from symdims._report.records import Cost, FreshDim, Hint, NearMiss, NodeRef, Port, Report, Shape, Streaming
from symdims._verify.result import at_sizes

_BROADCAST = re.compile(r"Max\((.+)\)\*Min\(\1, 1\)")
_BROADCAST_LEGEND = "(Max(a, b)*Min(a, b, 1) is a broadcast with b: whichever of them is not 1)"
_GENERATED_NAME = re.compile(r"unk__\d+|.+_dim_\d+")
_KEPT_APART = "Sum"  # We emit a Sum to prevent a fusion, so it does not count as one.


def inspection(name: str, report: Report) -> Screen:
    """Lay out all that is known of a model, for a call without an output path."""
    constraints = _constraints(report) or [["(no constraint on its sizes was found)"]]
    legend = []
    if any(_BROADCAST.search(shape_text(port.shape)) for port in report.outputs):
        legend.append([_BROADCAST_LEGEND])
    heaviest_title = "Heaviest nodes"
    if any(isinstance(each.macs, str) for each in report.heaviest):
        heaviest_title += " (at typical sizes)"
    fusions_title = f"Fusions with --target {report.target} ({report.nodes} nodes would become {report.nodes_after})"
    return [
        heading(name, "bold"),
        *_section("Inputs", _ports(report.inputs)),
        *_section("Outputs", _ports(report.outputs)),
        Rows(legend),
        *_section("Sizes without a formula", _fresh_dims(report), MAX_EXAMPLES + 1),
        *_section("The model only runs if", constraints),
        *_section("Dynamic in name only", _one_column(_baked_dims(report))),
        *_section("Nodes that cannot run", [[node_text(each.node), each.message] for each in report.conflicts]),
        *_section("Rules that failed", [[node_text(each.node), each.message] for each in report.rule_failures]),
        *_section("Assumed", _assumptions(report)),
        *_section("Names found to be equal", _equivalences(report), MAX_EXAMPLES + 1),
        *_section("Declared shapes that are false or unproved, and are replaced", _corrections(report), MAX_EXAMPLES),
        *_section("Not derived", _not_derived(report)),
        *_section("Cost of a run", _one_column(_cost(report))),
        *_section(heaviest_title, _heaviest(report)),
        *_section(fusions_title, _one_column([_fusions(report), *_notes(report)])),
        *_section("Near misses", _near_misses(report), limit=None),
        *_section("Work that a flag could save (at typical sizes)", _hints(report)),
        *_section("Streaming", _streamable(report)),
        *_section("Fixed axes that could be freed", _freeable(report), limit=None),
    ]


def summary(name: str, report: Report) -> Screen:
    """Lay out what was done to a model."""
    after = "unchanged" if report.nodes_after is None else f"now {report.nodes_after}"
    nodes = counted(report.nodes, "node")
    fields = [Field("Model", f"{name}: {nodes}, {after}")]
    if _dims(report):
        fields.append(Field("Dims", _dims(report)))
    for label, problems in ("Conflict", report.conflicts), ("Rule failed", report.rule_failures):
        for problem in problems[:MAX_EXAMPLES]:
            fields.append(Field(label, f"{node_text(problem.node)}: {problem.message}"))
    needs = list(_needs(report))
    if needs:
        fields.append(Field("Needs", some(needs, MAX_ROWS, "; ")))
    for text in _baked_dims(report):
        fields.append(Field("Pinned", text, "yellow"))
    assumed = []
    for assumption in report.assumptions:
        if assumption.basis == "branch":
            assumed.append(f"{assumption.condition} in a branch")
        elif assumption.basis != "fits":
            assumed.append(assumption.condition)
    if assumed:
        fields.append(Field("Assumed", some(assumed, MAX_ROWS, "; ")))
    if report.target is not None:
        fields.append(Field("Fusions", _fusions(report)))
    for change in report.changes:
        if "keep" in change:
            fields.append(Field("Kept", _some_names(change["keep"], MAX_ROWS, "; ")))
        if "cut" in change:
            fields.append(Field("Cut at", _some_names(list(change["cut"]["inputs"]), MAX_ROWS, "; ")))
        if "pack" in change:
            fields.append(Field("Packed", _packing(change["pack"])))
    if report.streaming is not None:
        fields += _streaming(report.streaming)
    declined = Counter(miss.fusion for miss in report.near_misses)
    if declined:
        fields.append(Field("Declined", f"{tally(declined)}; run without the output path to see why"))
    for note in _notes(report):
        fields.append(Field("Note", note))
    for hint in report.hints:
        fields.append(Field("Hint", f"{hint.flag}: {_saving(hint)}"))
    return fields


def _needs(report: Report) -> Iterator[str]:
    """Yield the constraints as they are for a first input that is not empty, as it always is in real use.

    Another input may well be empty, as a cache is at first.
    """
    on_total = report.streaming.constraints if report.streaming else ()
    first_shape = report.inputs[0].shape if report.inputs else None
    always_true = {f"{dim} >= 1" for dim in first_shape or ()}
    never_true = {f"{dim} == 0" for dim in first_shape or ()}
    for constraint in report.constraints:
        options = constraint.condition.split(" or ")
        if constraint.condition in on_total or not always_true.isdisjoint(options):
            continue
        possible = [option for option in options if option not in never_true]
        yield " or ".join(possible or options)


def remarks(report: Report) -> list[str]:
    """Return the notes and the advice of these screens, for the page."""
    texts = [*_baked_dims(report), *_notes(report)]
    failed = [(number, check) for number, check in enumerate(report.input_checks) if check.failure is not None]
    for number, check in failed[1:]:  # The top of the page tells of the first.
        texts.append(f"Feed {number} fails {at_sizes(check.sizes)}: {check.failure}")
    if report.fit is not None:
        sizes = ", ".join(f"{name}={size}" for name, size in report.fit.sizes.items())
        how = "measured" if report.fit.measured else "extrapolated"
        texts.append(f"The largest {report.fit.dim} that fits in {in_bytes(report.fit.memory)} ({how}): {sizes}")
    for change in report.changes:
        if "keep" in change:
            texts.append(f"Kept: {'; '.join(change['keep'])}")
        if "pack" in change:
            texts.append(f"Packed {_packing(change['pack'])}")
    if report.streaming is not None:
        texts += [f"{field.label} {field.text}" for field in _streaming(report.streaming) if field.label]
    for each in report.streamable:
        if each.refusal is None:
            texts.append(f"--stream {shlex.quote(each.dim)} takes it piece by piece, {_look_ahead(each.look_ahead)}")
    texts += [f"Fixed axes that could be freed: {' '.join(row)}" for row in _freeable(report)]
    return texts


def savings(report: Report) -> Screen:
    """Lay out the work and the file size, before and after."""
    fields = []
    cost = report.cost
    # Behind a stride or a delay, a step's work has no formula, since it depends on the count so far.
    if cost is not None and report.streaming and report.cost_after and report.cost_after.macs_is_bound:
        fields.append(Field("Work", f"{_macs(cost)} multiply-adds, which the steps share"))
    elif cost is not None and report.streaming and report.cost_after:
        fields.append(Field("Work", f"{_macs(cost)} multiply-adds; a step takes {_macs(report.cost_after)}"))
    elif cost is not None and (cost.macs != 0 or cost.uncounted):
        fields.append(Field("Work", _work(cost, report.cost_after or cost)))
    for dim in _dims_in([field.text for field in fields], report)[:MAX_EXAMPLES]:
        fields.append(Field("", ", ".join(_fresh_dim(dim))))
    if report.file_bytes is not None and report.file_bytes_after is not None:
        fields.append(Field("File", f"{in_bytes(report.file_bytes)}, now {in_bytes(report.file_bytes_after)}"))
    return fields


def _work(before: Cost, after: Cost) -> str:
    if (after.macs, after.macs_is_bound) == (before.macs, before.macs_is_bound):
        change = "unchanged"
    elif _macs(after) == _macs(before):
        change = "about the same"
    else:
        change = f"now {_macs(after)}"
    text = f"{_macs(before)} multiply-adds, {change}"
    if before.uncounted:
        text += f"; not counted: {uncounted(before)}"
    return text


def outcome(report: Report, written: Path | None) -> Screen:
    files = str(written or "nothing, as no OUTPUT is given")
    if written and report.streaming and report.streaming.once_nodes is not None:
        files += f" and {once_path(written)}"
    return [*verdict(report), Field("Wrote", files)]


def comparison(original: Path, other: Path, report: Report) -> Screen:
    """Lay out the answer to `--compare`. A verdict other than "verified" goes to standard error."""
    rows = [
        ("Model", original, report.nodes, report.file_bytes),
        ("Other", other, report.nodes_after, report.file_bytes_after),
    ]
    fields = []
    for label, path, nodes, size in rows:
        fields.append(Field(label, f"{path}: {counted(nodes or 0, 'node')}, {in_bytes(size or 0)}"))
    if report.verification is not None and report.verification.status == "verified":
        fields += verdict(report)
    return fields


def verdict(report: Report) -> list[Field]:
    check = report.verification
    if check is None:
        return []
    style = "green" if check.status == "verified" else "yellow"
    return [Field("Check", str(check), style)]


def explanation(text: str) -> Screen:
    title, *lines = text.split("\n")
    if _BROADCAST.search(text):
        lines.append(f"  {_BROADCAST_LEGEND}")
    return [heading(title, "bold"), Rows(_one_column(lines), indent=0)]


def _one_column(texts: Iterable[str]) -> list[Row]:
    return [[text] for text in texts]


def _section(title: str, content: Iterable[Row], limit: int | None = MAX_ROWS) -> list[Rows]:
    """Lay out rows under a title, or nothing if there are none."""
    rows = list(content)
    if not rows:
        return []
    if limit is not None:
        rows = first_rows(rows, limit)
    return [heading(title), Rows(rows)]


def _cost(report: Report) -> Iterator[str]:
    cost = report.cost
    if cost is None:
        return
    yield f"multiply-adds: {_macs(cost)}"
    yield f"weights: {in_bytes(cost.weight_bytes)}"
    yield f"live tensors: {bounded(cost.leading_peak, cost.peak_is_bound)}"
    if report.cache_bytes_per_token is not None:
        yield f"cache per token: {_byte_formula(report.cache_bytes_per_token)}"
    if cost.uncounted:
        yield f"not counted: {uncounted(cost)}"


def _byte_formula(formula: int | str) -> str:
    """Give a number, or a product such as `512*batch`, a unit that is easy to read."""
    factor, _, names = str(formula).partition("*")
    if not factor.isdigit() or " " in names:
        return f"{formula} bytes"
    if not names:
        return in_bytes(int(factor))
    return f"{in_bytes(int(factor))} * {names}"


def _macs(cost: Cost) -> str:
    return bounded(cost.leading_macs, cost.macs_is_bound)


def _heaviest(report: Report) -> Iterator[Row]:
    heaviest = report.heaviest[:MAX_EXAMPLES]
    short_names = [node_text(each.node) for each in heaviest]
    for each, name in zip(heaviest, short_names):
        if short_names.count(name) > 1:
            name = str(each.node)
        text = f"{each.share:4.0%}  {name}"
        if each.count > 1:
            text += f" and {each.count - 1} like it"
        yield [text]


def _dims(report: Report) -> str:
    parts = []
    if report.dims_named:
        parts.append(f"{counted(report.dims_named, 'unknown dim')} named")
    if report.equivalences:
        parts.append(f"{counted(len(report.equivalences), 'redundant name')} merged")
    if report.corrections:
        parts.append(f"{counted(len(report.corrections), 'declared shape')} replaced")
    return ", ".join(parts)


def _ports(ports: Iterable[Port]) -> list[Row]:
    """Ports of one type and shape share a row once there are many, as a KV cache has."""
    groups: dict[tuple[str | None, Shape | None], list[str]] = {}
    for port in ports:
        groups.setdefault((port.dtype, port.shape), []).append(short(port.name))
    rows: list[Row] = []
    for (dtype, shape), names in groups.items():
        if len(names) > MAX_EXAMPLES:
            names = [some(names, 1)]
        for name in names:
            rows.append([name, type_text(dtype, shape)])
    return rows


def _constraints(report: Report) -> list[Row]:
    rows: list[Row] = []
    for constraint in report.constraints:
        cause = "the fixed-size export shows no other sizes"
        if constraint.node:
            cause = f"at {node_text(constraint.node)}"
        row = [constraint.condition, cause]
        if constraint.examples:
            row.append(f"it accepts {constraint.examples}")
        rows.append(row)
    return rows


def _baked_dims(report: Report) -> Iterator[str]:
    flags = " ".join(f"--dynamic {shlex.quote(dim.flag)}" for dim in report.baked_dims)  # One may need another.
    for dim in report.baked_dims:
        cause = f"the exporter wrote the traced size into {node_text(dim.node)}"
        yield f"{dim.name} is pinned to {dim.size} by mistake: {cause}; free it with {flags}"


def _assumptions(report: Report) -> Iterator[Row]:
    for assumption in report.assumptions:
        if assumption.basis == "user":
            yield assumption.condition, "as you said"
        elif assumption.basis == "nonempty":
            yield assumption.condition, "--allow-empty turns this off"
        elif assumption.basis == "branch":
            yield assumption.condition, "only where the branch that needs it runs; --allow-empty turns this off"
    if any(assumption.basis == "fits" for assumption in report.assumptions):
        yield ["sizes stay exact where the model casts them (in float32, up to 16 million)"]


def _equivalences(report: Report) -> Iterator[Row]:
    """Leave out the names that an exporter made up for the axes of results, since no caller knows them."""
    input_dims = {dim for port in report.inputs for dim in port.shape or ()}
    groups: dict[int | str, list[str]] = {}
    for name, representative in report.equivalences.items():
        if name in input_dims or not _GENERATED_NAME.fullmatch(name):
            groups.setdefault(representative, []).append(name)
    for representative, names in groups.items():
        yield [f"{_some_names(names, MAX_EXAMPLES - 1)} = {representative}"]


def _corrections(report: Report) -> list[Row]:
    groups: dict[tuple[Shape, Shape, NodeRef | None], list[str]] = {}
    # Those of the main graph come first.
    for correction in sorted(report.corrections, key=lambda each: each.within is not None):
        key = (correction.declared, correction.derived, correction.within)
        groups.setdefault(key, []).append(correction.value)
    rows: list[Row] = []
    for (old, new, node), names in groups.items():
        place = "" if node is None else f"inside {node_text(node)}, "
        rows.append([f"{place}{_some_names(names, 1)}: {shape_text(old)} -> {shape_text(new)}"])
    return rows


def _fresh_dims(report: Report) -> list[Row]:
    """Say where each name in the outputs and the costs comes from. The others concern no caller."""
    texts = [shape_text(port.shape) for port in report.outputs]
    texts += _cost(report)
    return list(map(_fresh_dim, _dims_in(texts, report)))


def _dims_in(texts: Iterable[str], report: Report) -> list[FreshDim]:
    """Return the dims without a formula that `texts` name, in the order in which they do."""
    text = " ".join(texts)
    positions = {}
    for dim in report.fresh_dims:
        found = re.search(rf"(?<!\w){re.escape(dim.name)}(?!\w)", text)
        if found:
            positions[dim] = found.start()
    return sorted(positions, key=positions.__getitem__)


def _fresh_dim(dim: FreshDim) -> Row:
    name = short(dim.name)
    if dim.cases is not None:
        return [f"{name}: {dim.cases}"]
    upper = "or more" if dim.high is None else f"to {dim.high}"
    source = node_text(dim.node) or short(dim.value)
    return f"{name}: {dim.low} {upper}", f"decided at run time by {source}"


def _not_derived(report: Report) -> Iterator[Row]:
    for names, what in ((report.declared_only, "shape taken as declared"), (report.unknown_rank, "rank unknown")):
        if names:
            yield [f"{what}: {_some_names(names)}"]


def _fusions(report: Report) -> str:
    return tally(fused_nodes(report)) or "none"


def fused_nodes(report: Report) -> Counter[str]:
    """Count the fused nodes by operator."""
    counts: Counter[str] = Counter()
    for fused in report.fusions:
        if fused.op_type != _KEPT_APART:
            counts[fused.op_type] += fused.count
    return counts


def _notes(report: Report) -> Iterator[str]:
    if report.overridable and report.target is not None:
        listed = counted(report.overridable, "initializer")
        yield f"{listed} listed as input cannot be folded or fused: add --freeze, unless you override them"
    if report.withheld:
        names = _some_names(report.withheld)
        yield f"the shape of {names} is withheld from ONNX Runtime, whose fusion at load would change the result"
    slower = [fused.op_type for fused in report.fusions if f"com.microsoft.{fused.op_type}" in CPU.avoids]
    if slower:
        times = CPU.avoids[f"com.microsoft.{slower[0]}"]
        yield f"on recent CPU kernels, {slower[0]} takes about {times} times as long as its parts: use --target cpu"


def _near_misses(report: Report) -> Iterator[Row]:
    groups: dict[tuple[str, str], list[NearMiss]] = {}
    for miss in report.near_misses:
        groups.setdefault((miss.fusion, miss.reason), []).append(miss)
    for (fusion, reason), misses in groups.items():
        # The best example is one that an assumption would mend.
        first = next((miss for miss in misses if miss.assume), misses[0])
        yield [f"{times(len(misses), fusion)}: {reason}"]
        others = f" and {len(misses) - 1} more" if len(misses) > 1 else ""
        yield [f"  at {node_text(first.node)}{others}"]
        for a, b in first.unequal[:MAX_EXAMPLES]:
            yield [f"  {a} is not proved equal to {b}"]
        lead = "if you know so, add"
        for condition in first.assume:
            yield [f"  {lead} --assume {shlex.quote(condition)}"]
            lead = "and"


def _hints(report: Report) -> Iterator[Row]:
    for hint in report.hints:
        yield [hint.flag]
        yield [f"  {_saving(hint)}"]


def _saving(hint: Hint) -> str:
    return f"{hint.condition} {hint.share:.0%} of the multiply-adds"


def _streamable(report: Report) -> Iterator[Row]:
    for each in report.streamable:
        if each.refusal is not None:
            yield [f"not along {each.dim}: {each.refusal}"]
            continue
        yield [f"--stream {shlex.quote(each.dim)}"]
        text = f"  takes it piece by piece, {_look_ahead(each.look_ahead)}"
        if each.share:
            text += f"; a step skips {each.share:.1%} of the multiply-adds at a length of 128"
        yield [text]


def _look_ahead(positions: int) -> str:
    return f"with a look-ahead of {counted(positions, 'position')}" if positions else "with no look-ahead"


def _streaming(streaming: Streaming) -> Iterator[Field]:
    text = f"along {streaming.dim}, {_look_ahead(streaming.look_ahead)}"
    if streaming.once_nodes is not None:
        text += f"; the once model has {counted(streaming.once_nodes, 'node')}"
    yield Field("Streamed", text)
    if streaming.constraints:
        yield Field("In total", some(streaming.constraints, MAX_ROWS, "; "))
    sizes = []
    if streaming.bytes_per_position:
        sizes.append(f"{_byte_formula(streaming.bytes_per_position)} per position")
    if streaming.fixed_bytes:
        sizes.append(f"{_byte_formula(streaming.fixed_bytes)} of fixed size")
    yield Field("State", ", ".join([counted(len(streaming.state), "tensor"), *sizes]))
    rows = [f"{name}: {described}" for name, described in _ports(streaming.state)]
    if len(rows) > MAX_EXAMPLES + 2:
        rows[MAX_EXAMPLES + 1 :] = ["... (--report lists all)"]
    for row in rows:
        yield Field("", row)


def _freeable(report: Report) -> Iterator[Row]:
    for each in report.freeable:
        if each.refusal is not None:
            yield [f"not the batch: {each.refusal}"]
            continue
        flags = [f"--dynamic {shlex.quote(axis)}" for axis in each.axes]
        if all(axis.endswith(":0=batch") for axis in each.axes):
            flags = ["--dynamic batch"]
        text = some(flags, MAX_EXAMPLES + 1, " ")
        yield [", if ".join([text, *each.limits])]


def _packing(record: Mapping[str, Any]) -> str:
    """Name the mask, and each output that changes."""
    fills = record.get("fills", {})
    changed = [f"{short(name)} is {float(fills.get(name, 0)):g}" for name in record["zeroed"]]
    effect = f"at padded positions, {some(changed, MAX_ROWS)}" if changed else "no output changes"
    return f"by {short(record['mask'])}; {effect}"


def _some_names(names: Iterable[str], limit: int = MAX_EXAMPLES, separator: str = ", ") -> str:
    return some(list(map(short, names)), limit, separator)
