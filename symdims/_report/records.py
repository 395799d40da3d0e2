"""This module defines the report and its JSON form. docs/formats.md describes the fields."""

from __future__ import annotations

import dataclasses
import json
import re
import typing
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from symdims._errors import SymdimsError

REPORT_FORMAT = 1

Shape = tuple[int | str | None, ...]


@dataclass(frozen=True)
class NodeRef:
    op_type: str
    name: str  # A node without a name goes by that of its first output.

    def __str__(self) -> str:
        return f"{self.op_type} {self.name}"


def node_ref(node: ir.Node) -> NodeRef:
    """Name `node` as the user's file does, and not by a name that onnx-ir has made up."""
    name = node.name
    is_made_up = not name or re.fullmatch(rf"node_{re.escape(node.op_type)}_\d+", name)
    if is_made_up and node.outputs:
        name = node.outputs[0].name
    return NodeRef(node.op_type, name or "")


def optional_ref(node: ir.Node | None) -> NodeRef | None:
    return None if node is None else node_ref(node)


@dataclass(frozen=True)
class Port:
    """This describes an input or an output of the model."""

    name: str
    dtype: str | None
    shape: Shape | None


@dataclass(frozen=True)
class Constraint:
    """The input dims must meet this condition, which is in the syntax of `assume=`."""

    condition: str
    node: NodeRef | None  # It cannot run otherwise. A user's condition and an export's have none.
    examples: str = ""  # These are the first sizes that satisfy a periodic condition.

    def __str__(self) -> str:
        return self.condition


@dataclass(frozen=True)
class Assumption:
    """The dims and the rewrites only hold for inputs that meet this condition."""

    condition: str
    basis: str  # It is "user", "nonempty", "branch", "fits" or "export".
    node: NodeRef | None  # It needed the assumption. A user's and a stored one have none.

    def __str__(self) -> str:
        return self.condition


@dataclass(frozen=True)
class Correction:
    """A declared shape does not follow from the model, and the derived one replaces it."""

    value: str
    declared: Shape
    derived: Shape
    within: NodeRef | None = None  # A subgraph of this If or Loop declares it.


@dataclass(frozen=True)
class Conflict:
    """This node cannot run as it is written."""

    value: str
    node: NodeRef
    message: str


@dataclass(frozen=True)
class FreshDim:
    """This size has no formula: it depends on data, or its operator has no shape rule."""

    name: str
    value: str
    node: NodeRef | None
    low: int
    high: int | str | None
    cases: str | None = None  # An If gives a text such as "past + seq if use_cache, else seq".


@dataclass(frozen=True)
class Fused:
    """A fusion has made `count` nodes of this operator."""

    fusion: str
    op_type: str
    count: int


@dataclass(frozen=True)
class NearMiss:
    """A fusion found its pattern at `node`, and declined for this reason."""

    fusion: str
    node: NodeRef
    reason: str
    unequal: tuple[tuple[int | str, ...], ...]  # These pairs of dims were not proved equal.
    assume: tuple[str, ...]  # These assumptions would prove them equal.


@dataclass(frozen=True)
class Hint:
    """This flag would save work, by changing an output."""

    flag: str
    share: float  # It saves this share of the multiply-adds, at a typical length and other dims of 1.
    condition: str  # This text says when it pays.


@dataclass(frozen=True)
class Cost:
    """One run takes these amounts. Each is a number, or a formula of the dims without a size."""

    macs: int | str  # These are the multiply-adds of MatMul, Conv and their like.
    weight_bytes: int
    peak_bytes: int | str  # The tensors that are alive at once take this much, weights aside.
    macs_is_bound: bool = False  # A branch, a loop or a size that depends on data makes it a bound.
    peak_is_bound: bool = False
    uncounted: tuple[NodeRef, ...] = ()  # Their work or result is unknown, and is left out.
    leading_macs: str = ""  # These are the leading terms, rounded for people.
    leading_peak: str = ""


@dataclass(frozen=True)
class Heavy:
    """These nodes have one operator and the same multiply-adds."""

    node: NodeRef  # This is the first of them.
    count: int
    macs: int | str  # Each node has this many.
    share: float  # Together they have this share of all multiply-adds, at typical sizes.


@dataclass(frozen=True)
class Fit:
    """This is the largest size of a dim that a memory budget allows."""

    dim: str
    size: int
    sizes: dict[str, int]  # This has every input dim.
    memory: int
    needed: int
    limit: str | None  # This constraint rules out a larger size, where memory does not.
    provider: str = "CPUExecutionProvider"
    measured: bool = False  # If no run was made at this size, `needed` is an estimate.


@dataclass(frozen=True)
class Freeable:
    """`--dynamic` was tried on these fixed axes."""

    axes: tuple[str, ...]  # They are spelled as that flag takes them, as in "x:0=batch".
    limits: tuple[str, ...]  # The export would leave these constraints on them.
    refusal: str | None


@dataclass(frozen=True)
class Streamable:
    """`--stream` was tried on this dim. It is listed if that works, or nearly does."""

    dim: str
    look_ahead: int = 0  # An output would be final so many input positions later.
    share: float = 0.0  # A step of one position skips this share of a run's multiply-adds, at length 128.
    refusal: str | None = None


@dataclass(frozen=True)
class Streaming:
    """This describes a step model. Its bytes are numbers, or formulas of dims such as the batch."""

    dim: str
    state: tuple[Port, ...]
    bytes_per_position: int | str
    fixed_bytes: int | str
    look_ahead: int
    constraints: tuple[str, ...]  # Here `dim` is the length of all pieces together.
    once_nodes: int | None  # It is None without a once model.


@dataclass(frozen=True)
class BakedDim:
    """This dim is declared dynamic, but the exporter wrote its traced size into `node`. `--dynamic` frees it."""

    name: str
    size: int
    node: NodeRef
    flag: str  # This is the value for `--dynamic`.


@dataclass(frozen=True)
class NodeOperand(Port):
    """This describes what a node reads at real sizes. A vector of sizes also has its `elements`."""

    elements: Shape | None = None


@dataclass(frozen=True)
class SizeStep:
    """A size becomes this number in `value`."""

    size: int
    formula: str | None  # A size that is fixed in the model has none.
    value: str
    node: NodeRef | None  # An input and a fixed size have none.


@dataclass(frozen=True)
class Parting:
    """Two sizes that must be equal go the `shared` steps from an input together, and then each its own.

    A size that fails by itself has only shared steps.
    """

    shared: tuple[SizeStep, ...]
    first: tuple[SizeStep, ...]
    second: tuple[SizeStep, ...]


@dataclass(frozen=True)
class Failure:
    """This says why the model does not take an input."""

    node: NodeRef | None = None  # It is the first that cannot run. A broken assumption stops no node.
    reason: str = ""
    operands: tuple[NodeOperand, ...] = ()
    parting: Parting | None = None
    conditions: tuple[str, ...] = ()  # The input breaks these. There are none if its data is at fault.
    nearest: str = ""  # This text names the nearest valid sizes.

    def __str__(self) -> str:
        parts = []
        if self.node is not None:
            parts.append(f"{self.node.op_type} {self.node.name!r} cannot run")
        if self.conditions:
            parts.append(f"the model needs {', and '.join(self.conditions)}")  # "a or b and c" would mislead.
        else:
            parts.append(self.reason)
        return "; ".join(filter(None, [": ".join(parts), self.nearest]))


@dataclass(frozen=True)
class InputCheck:
    """One of the user's feeds either has a `failure`, or gives these `outputs` at this `cost`."""

    sizes: dict[str, int]
    failure: Failure | None
    outputs: tuple[Port, ...] = ()
    cost: Cost | None = None
    not_run: str | None = None  # This is why only its shapes were checked.


@dataclass(frozen=True)
class Check:
    """This says how the command line's verification ended."""

    status: str
    message: str
    sizes: tuple[dict[str, int], ...]
    max_error: float | None
    details: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


@dataclass(frozen=True)
class Report:
    """This describes a model as it came. `target` to `verification` describe the result."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    equivalences: dict[str, int | str] = field(default_factory=dict)  # It maps aliases to dims.
    corrections: tuple[Correction, ...] = ()
    conflicts: tuple[Conflict, ...] = ()
    fresh_dims: tuple[FreshDim, ...] = ()
    declared_only: tuple[str, ...] = ()  # The shapes of these values are believed, not derived.
    unknown_rank: tuple[str, ...] = ()
    dims_named: int = 0  # This many dynamic dims had no name.
    nodes: int = 0  # Constant nodes are not counted.
    target: str | None = None
    nodes_after: int | None = None
    fusions: tuple[Fused, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()
    verification: Check | None = None
    rule_failures: tuple[Conflict, ...] = ()  # These are bugs in symdims, not faults of the model.
    withheld: tuple[str, ...] = ()  # ONNX Runtime would misuse the shapes of these values.
    overridable: int = 0  # This many initializers are also inputs, and so no constants.
    changes: tuple[dict[str, Any], ...] = ()  # They are as in the result's metadata.
    hints: tuple[Hint, ...] = ()  # An optimization looks for `--pack` alone.
    cost: Cost | None = None
    cost_after: Cost | None = None
    heaviest: tuple[Heavy, ...] = ()
    cache_bytes_per_token: int | str | None = None
    file_bytes: int | None = None  # The command line fills this, and counts external data.
    file_bytes_after: int | None = None
    fit: Fit | None = None  # Only --fit fills this.
    freeable: tuple[Freeable, ...] = ()  # Only inspecting fills this.
    streamable: tuple[Streamable, ...] = ()  # Only inspecting fills this.
    streaming: Streaming | None = None  # Only --stream fills this.
    baked_dims: tuple[BakedDim, ...] = ()
    input_checks: tuple[InputCheck, ...] = ()  # Only --inputs without an output fills this.

    def to_json(self) -> str:
        return json.dumps({"format": REPORT_FORMAT, **dataclasses.asdict(self)}, indent=2)

    @staticmethod
    def from_json(text: str) -> Report:
        """Read what `to_json` or `--report` wrote, in this release or an earlier one."""
        try:
            data = json.loads(text)
            if data["format"] > REPORT_FORMAT:
                raise SymdimsError("the report is of a newer format: upgrade symdims")
            report: Report = _read(Report, data)
        except (ValueError, KeyError, TypeError) as error:
            raise SymdimsError("this is not a symdims report") from error
        return report


def _read(hint: Any, data: Any) -> Any:
    """Convert `data` to the type `hint`. JSON has only lists and dicts for tuples and records."""
    if data is None:
        return None
    for choice in (hint, *typing.get_args(hint)):
        if isinstance(data, list):
            if typing.get_origin(choice) is tuple:
                return tuple(_read(typing.get_args(choice)[0], item) for item in data)
        elif isinstance(choice, type) and dataclasses.is_dataclass(choice):
            fields = typing.get_type_hints(choice)
            return choice(**{name: _read(fields[name], data[name]) for name in fields if name in data})
    if isinstance(data, list):
        return tuple(_read(None, item) for item in data)
    return data
