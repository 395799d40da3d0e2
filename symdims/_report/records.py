"""The report, and its JSON form."""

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
    name: str  # the node's name, or its first output's if the model gives it none

    def __str__(self) -> str:
        return f"{self.op_type} {self.name}"


def node_ref(node: ir.Node) -> NodeRef:
    """onnx-ir makes up a name for a node that has none, but only its output can be found in the user's file."""
    made_up = not node.name or re.fullmatch(rf"node_{re.escape(node.op_type)}_\d+", node.name)
    return NodeRef(node.op_type, (node.outputs[0].name if made_up and node.outputs else node.name) or "")


@dataclass(frozen=True)
class Port:
    """An input or output of the model."""

    name: str
    dtype: str | None
    shape: Shape | None


@dataclass(frozen=True)
class Constraint:
    """A condition on the input dims, in the syntax of `assume=`."""

    condition: str
    node: NodeRef | None  # that cannot run otherwise; None for a user's assumption or pin, and a limit of an export
    examples: str = ""  # the first sizes that satisfy it, where they are hard to see

    def __str__(self) -> str:
        return self.condition


@dataclass(frozen=True)
class Assumption:
    condition: str
    basis: str  # "user", "nonempty", "branch", "fits" or "export"
    node: NodeRef | None  # that needed it; None if it is the user's, or was stored in the model

    def __str__(self) -> str:
        return self.condition


@dataclass(frozen=True)
class Correction:
    """A declared shape that does not follow from the model, and what replaces it."""

    value: str
    declared: Shape
    derived: Shape
    within: NodeRef | None = None  # the If or Loop whose subgraph declares it


@dataclass(frozen=True)
class Conflict:
    """A node that cannot run as it is written."""

    value: str
    node: NodeRef
    message: str


@dataclass(frozen=True)
class FreshDim:
    """A size with no formula: it depends on data, or comes from an operator without a rule."""

    name: str
    value: str
    node: NodeRef | None
    low: int
    high: int | str | None
    cases: str | None = None  # of the result of an If, such as "past + seq if use_cache, else seq"


@dataclass(frozen=True)
class Fused:
    fusion: str
    op_type: str
    count: int


@dataclass(frozen=True)
class NearMiss:
    fusion: str
    node: NodeRef
    reason: str
    unequal: tuple[tuple[int | str, ...], ...]  # pairs of dims that were not proved equal
    assume: tuple[str, ...]  # assumptions that would prove them equal


@dataclass(frozen=True)
class Hint:
    """A flag that would save work, because it changes an output."""

    flag: str
    share: float  # of the multiply-adds, with 128 for the length and 1 for the other dims
    condition: str  # under which it pays


@dataclass(frozen=True)
class Cost:
    """What one run takes. An amount is a number, or a formula of the dims that were given no size."""

    macs: int | str  # the multiply-adds of products and convolutions
    weight_bytes: int
    peak_bytes: int | str  # of the tensors that are alive at once, weights aside
    macs_is_bound: bool = False  # an upper bound, because of a branch, a loop or a size that depends on data
    peak_is_bound: bool = False
    uncounted: tuple[NodeRef, ...] = ()  # whose work or result is unknown, and missing from the amounts
    leading_macs: str = ""  # the leading terms, rounded for people
    leading_peak: str = ""


@dataclass(frozen=True)
class Heavy:
    """Nodes of one operator that have the same multiply-adds."""

    node: NodeRef  # the first of them
    count: int
    macs: int | str  # of each
    share: float  # of all multiply-adds, at typical sizes


@dataclass(frozen=True)
class Fit:
    """The largest size of a dim that a memory budget allows."""

    dim: str
    size: int
    sizes: dict[str, int]  # of all input dims
    memory: int
    needed: int
    limit: str | None  # the constraint that rules out more, where memory does not
    provider: str = "CPUExecutionProvider"
    measured: bool = False  # If no run was made at this size, `needed` is an estimate.


@dataclass(frozen=True)
class Freeable:
    """Fixed axes that `--dynamic` was tried on."""

    axes: tuple[str, ...]  # as that flag takes them, such as "x:0=batch"
    limits: tuple[str, ...]  # the constraints that the export would leave on them
    refusal: str | None


@dataclass(frozen=True)
class Check:
    """How the command line's verification ended."""

    status: str
    message: str
    sizes: tuple[dict[str, int], ...]
    max_error: float | None
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Report:
    """What symdims found in a model as it came. From `target` to `verification`, it describes the result."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    equivalences: dict[str, int | str] = field(default_factory=dict)  # each name that lost, with its representative
    corrections: tuple[Correction, ...] = ()
    conflicts: tuple[Conflict, ...] = ()
    fresh_dims: tuple[FreshDim, ...] = ()
    declared_only: tuple[str, ...] = ()  # values whose shape is believed from the model, not derived
    unknown_rank: tuple[str, ...] = ()
    dims_named: int = 0  # dynamic dims that had no name
    nodes: int = 0  # Constant nodes aside
    target: str | None = None
    nodes_after: int | None = None
    fusions: tuple[Fused, ...] = ()
    near_misses: tuple[NearMiss, ...] = ()
    verification: Check | None = None
    rule_failures: tuple[Conflict, ...] = ()  # a bug in a shape rule, and no fault of the model
    withheld: tuple[str, ...] = ()  # values whose shape is kept from ONNX Runtime, which would fuse them wrongly
    overridable: int = 0  # initializers that are also inputs, and so no constants
    changes: tuple[dict[str, Any], ...] = ()  # as in the result's metadata
    hints: tuple[Hint, ...] = ()  # only from inspecting
    cost: Cost | None = None
    cost_after: Cost | None = None
    heaviest: tuple[Heavy, ...] = ()
    cache_bytes_per_token: int | str | None = None
    file_bytes: int | None = None  # with external data; only when the command line writes a model
    file_bytes_after: int | None = None
    fit: Fit | None = None  # only from --fit
    freeable: tuple[Freeable, ...] = ()  # only from inspecting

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
    """`data` as the type `hint`: JSON has only lists and dicts for our tuples and records."""
    choices = [hint, *typing.get_args(hint)]
    if isinstance(data, list):
        element = next((typing.get_args(c)[0] for c in choices if typing.get_origin(c) is tuple), None)
        return tuple(_read(element, item) for item in data)
    record = next((c for c in choices if isinstance(c, type) and dataclasses.is_dataclass(c)), None)
    if record is None or data is None:
        return data
    return record(**{name: _read(t, data[name]) for name, t in typing.get_type_hints(record).items() if name in data})
