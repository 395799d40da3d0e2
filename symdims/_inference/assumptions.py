"""Apply what a run takes for granted, and store it in a model's metadata."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeVar

import onnx_ir as ir

from symdims._algebra.condition import Condition, Relation, condition_symbols, equals
from symdims._algebra.expr import Dim, substitute
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dim
from symdims._inference.facts import Basis, Fact
from symdims._inference.scope import Scope
from symdims._inference.table import LearnOutcome
from symdims._sizes.valid_sizes import STATED
from symdims._transforms.records import read_record, stored_form
from symdims._transforms.records.base import Record, Shapes
from symdims._transforms.records.dynamic import DynamicRecord

METADATA_KEY = "symdims"
METADATA_FORMAT = 4
DAMAGED = f"the model's {METADATA_KEY!r} metadata is damaged: remove that entry"


_Change = TypeVar("_Change", bound=Record)


class Contradiction(SymdimsError):
    """The user's assumptions cannot all hold. `Inference` adds to the message which sizes could."""


@dataclass(frozen=True)
class UserAssumptions:
    """The user states this about the inputs. A run takes it as true, and refuses it if the model contradicts it.

    For example, `UserAssumptions(assume=("seq <= 512",), dims={"batch": 1})` bounds one dim and pins another.
    """

    assume: tuple[str, ...] = ()
    dims: Mapping[str, int] = field(default_factory=dict)
    allow_empty: bool = False


def checked_sizes(sizes: Mapping[str, Any]) -> dict[str, int]:
    """Return the user's sizes as plain integers, or raise an error that names the one that is no size."""
    if not isinstance(sizes, Mapping):
        raise SymdimsError(f'sizes are a mapping such as {{"batch": 1}}, not {type(sizes).__name__}')
    checked = {}
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral) or not 0 <= int(size) < 2**63:
            raise SymdimsError(f"{name!r} cannot be {size!r}: a size is a whole number, 0 or more")
        checked[name] = int(size)
    return checked


@dataclass
class Metadata:
    """symdims writes this metadata into a model."""

    assumptions: list[tuple[Basis, str]] = field(default_factory=list)
    formulas: dict[str, str] = field(default_factory=dict)  # what each plain name stands for
    changes: list[Record] = field(default_factory=list)  # the transforms, in order
    folded_bytes: int = 0  # what folding has added, if the limit kept it from adding more

    @staticmethod
    def read(model: ir.Model) -> Metadata:
        """Return what `model` stores, in any format up to the current one."""
        if METADATA_KEY not in model.metadata_props:
            return Metadata()
        try:
            data = json.loads(model.metadata_props[METADATA_KEY])
            if data["format"] > METADATA_FORMAT:
                raise SymdimsError(f"the model's {METADATA_KEY!r} metadata is of a newer format: upgrade symdims")
            assumptions = []
            for entry in data["assumptions"]:
                assumptions.append((Basis(entry["basis"]), str(entry["condition"])))
            formulas = {name: str(text) for name, text in dict(data["formulas"]).items()}
            changes = [_read_change(entry, model.graph) for entry in data.get("changes", ())]
            return Metadata(assumptions, formulas, changes, max(int(data.get("folded_bytes", 0)), 0))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise SymdimsError(DAMAGED) from error

    def changes_of(self, kind: type[_Change]) -> list[_Change]:
        """Return the records of one transform, in order."""
        return [record for record in self.changes if isinstance(record, kind)]

    def write(self, model: ir.Model) -> bool:
        """Store this in `model`, and return whether that changed it."""
        old = model.metadata_props.get(METADATA_KEY)
        if self.assumptions or self.formulas or self.changes or self.folded_bytes:
            assumptions = [{"basis": basis.value, "condition": text} for basis, text in self.assumptions]
            data = {
                "format": METADATA_FORMAT,
                "assumptions": assumptions,
                "formulas": self.formulas,
                "changes": [stored_form(record) for record in self.changes],
                "folded_bytes": self.folded_bytes,
            }
            model.metadata_props[METADATA_KEY] = json.dumps(data)
        else:
            model.metadata_props.pop(METADATA_KEY, None)
        return old != model.metadata_props.get(METADATA_KEY)


def _read_change(entry: Any, graph: ir.Graph) -> Record:
    record = read_record(entry)
    if isinstance(record, DynamicRecord):
        return record.with_output_axes(declared_shapes(graph.inputs), declared_shapes(graph.outputs))
    return record


def declared_shapes(values: Iterable[ir.Value]) -> Shapes:
    return {value.name or "": tuple(map(declared_dim, value.shape or ())) for value in values}


def establish(user_assumptions: UserAssumptions, stored: Metadata, meanings: Mapping[str, Dim], scope: Scope) -> None:
    """Tell the table the pins and the assumptions, the stored ones included."""
    for name, size in user_assumptions.dims.items():
        if name not in meanings:
            raise SymdimsError(f"cannot pin {name!r}: {name!r} is not an input dim; {list_dims(meanings)}")
        if scope.table.learn((equals(meanings[name], size),)) is LearnOutcome.FALSE:
            raise Contradiction(f"cannot pin {name!r} to {size}: that contradicts the other pinned dims")
    for basis, text in stored.assumptions:
        if basis in STATED or (basis is Basis.NONEMPTY and not user_assumptions.allow_empty):
            try:
                conditions = _read(text, meanings)
            except SymdimsError:
                continue  # Another tool has since renamed or fixed its dims.
            # No assumption of ours may decide a test that the model itself makes.
            if basis in STATED or scope.tested.isdisjoint(condition_symbols(sum(conditions, ()))):
                _assume(basis, text, conditions, scope)
    for text in user_assumptions.assume:
        _assume(Basis.USER, text, _read(text, meanings), scope)


def _read(text: str, meanings: Mapping[str, Dim]) -> list[Condition]:
    """Parse an assumption into conditions on the input dims."""
    try:
        conditions = parse_conditions(text, meanings)
        names = condition_symbols(sum(conditions, ()))
        unknown = sorted(name.name for name in names if name.name not in meanings)
        if unknown:
            raise SymdimsError(f"cannot assume {text!r}: {unknown[0]!r} is not an input dim; {list_dims(meanings)}")
        translated = []
        for condition in conditions:
            translated.append(tuple(Relation(substitute(dim, meanings), exact) for dim, exact in condition))
        return translated
    except (ParseError, ZeroDivisionError) as error:
        raise SymdimsError(f"cannot read the assumption {text[:200]!r}: {error}") from None


def _assume(basis: Basis, text: str, conditions: list[Condition], scope: Scope) -> None:
    for condition in conditions:
        if scope.table.learn(condition) is LearnOutcome.FALSE:
            raise Contradiction(
                f"cannot assume {text!r}: no sizes satisfy it together with the pinned dims and the other "
                "assumptions, those stored in the model included"
            )
        scope.record(Fact(basis, condition))


def list_dims(meanings: Mapping[str, Dim]) -> str:
    """Return the end of an error message that lists the input dims."""
    if not meanings:
        return "the inputs have no dynamic dim"
    return f"the input dims are {', '.join(map(repr, meanings))}"
