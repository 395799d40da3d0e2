"""Lay out whether the model takes an input, and if not, why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from symdims._cli.terminal import Field, Rows, Screen, ScreenPart
from symdims._cli.wording import MAX_ROWS, bounded, first_rows, node_text, short, type_text, uncounted
from symdims._cost.units import in_bytes
from symdims._report.records import Failure, InputCheck, NodeOperand, Parting, Port, SizeStep
from symdims._verify.result import at_sizes

_MAX_STEPS = 6


def input_checks(checks: Sequence[InputCheck]) -> Screen:
    fields: list[ScreenPart] = []
    for number, check in enumerate(checks):
        if number:
            fields.append(Rows([[""]], indent=0))
        label = "Input" if len(checks) == 1 else f"Feed {number}"
        if check.failure is not None:
            fields.append(Field(label, f"fails {at_sizes(check.sizes)}", "red"))
            fields += failure_fields(check.failure)
        elif check.not_run is not None:
            verdict = f"has valid shapes {at_sizes(check.sizes)}, but was not run: {check.not_run}"
            fields += [Field(label, verdict, "yellow"), *_results(check)]
        else:
            fields += [Field(label, f"runs {at_sizes(check.sizes)}", "green"), *_results(check)]
    return fields


def failure_fields(failure: Failure) -> list[Field]:
    fields = []
    if failure.node is not None:
        fields.append(Field("Node", f"{node_text(failure.node)}: {failure.reason}"))
    elif failure.reason:
        fields.append(Field("Error", failure.reason))
    fields += _labelled("Takes", [_operand(each) for each in failure.operands])
    if failure.parting is not None:
        steps = list(_parting(failure.parting))  # Each path is cut short by itself.
        fields += _labelled("Because", steps, limit=len(steps))
    fields += _labelled("Needs", failure.conditions)
    if failure.nearest:
        fields.append(Field("Try", failure.nearest))
    return fields


def _results(check: InputCheck) -> list[Field]:
    fields = _labelled("Gives", [_port(each) for each in check.outputs])
    cost = check.cost
    if cost is not None:
        work = f"{bounded(cost.leading_macs, cost.macs_is_bound)} multiply-adds"
        memory = f"{bounded(cost.leading_peak, cost.peak_is_bound)} of live tensors"
        text = f"{work}, {memory}, {in_bytes(cost.weight_bytes)} of weights"
        if cost.uncounted:
            text += f"; not counted: {uncounted(cost)}"
        fields.append(Field("Cost", text))
    return fields


def _labelled(label: str, texts: Sequence[str], limit: int = MAX_ROWS) -> list[Field]:
    """Give each text a line, and only the first the label."""
    rows = first_rows([[text] for text in texts], limit)
    return [Field("" if index else label, text) for index, (text,) in enumerate(rows)]


def _port(port: Port) -> str:
    return f"{short(port.name)}: {type_text(port.dtype, port.shape)}"


def _operand(operand: NodeOperand) -> str:
    text = _port(operand)
    if operand.elements is not None:
        text += f", which holds {', '.join(map(str, operand.elements))}"
    return text


def _parting(parting: Parting) -> Iterator[str]:
    """Yield a line for each step of the two sizes: first those that they share, and then each path."""
    if not parting.shared:
        yield from _steps(parting.first) + _steps(parting.second)
        return
    yield from _steps(parting.shared)
    paths = [steps for steps in (parting.first, parting.second) if steps]
    for lead, steps in zip(("on one path,", "on the other,"), paths):
        yield lead
        yield from (f"  {text}" for text in _steps(steps))
    if len(paths) == 1:
        yield f"on the other, it stays {parting.shared[-1].size}"


def _steps(steps: Sequence[SizeStep]) -> list[str]:
    texts = list(map(_step, steps))
    if len(texts) > _MAX_STEPS:
        texts[2:-3] = [f"... {len(texts[2:-3])} more steps ..."]
    return texts


def _step(step: SizeStep) -> str:
    if step.formula is None:
        return f"{step.size} is fixed in {short(step.value)}"
    if step.node is None:
        return f"{step.formula} is {step.size}"
    return f"{node_text(step.node)} makes {step.size}"
