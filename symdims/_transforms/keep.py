"""Cut a model to the outputs, and the parts of them, that the user reads."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.condition import at_least, show_condition
from symdims._algebra.expr import Dim, symbols
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values
from symdims._inference.assumptions import Metadata, UserAssumptions
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._ops.slicing import Cut
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import END, Operand, ints, new
from symdims._simplify.slices import sliced
from symdims._transforms.records.keep import KeepRecord

Index: TypeAlias = tuple[int | slice | EllipsisType, ...]

_NUMBER = re.compile(r"\s*([-+\u2212]?)\s*([0-9]{1,18})\s*")
_STEPS_OPSET = 10


class _KeepRequest(NamedTuple):
    text: str
    items: Index


def keep(model: ir.Model, requests: Sequence[str], *, allow_empty: bool = False) -> None:
    """Apply the requests and record them. Nodes that nothing reads any more are left for simplification."""
    record = KeepRecord(tuple(requests))
    stored = Metadata.read(model)
    if record in stored.changes:  # A second run must not take a part of the part.
        return
    graph = model.graph
    kept = _resolved(graph, requests)
    editor = Editor(Inference(model, UserAssumptions(allow_empty=True)), Options())
    for value, request in kept.items():
        reason = _objection(editor, value, request.items)
        if reason:
            raise SymdimsError(f"cannot keep {request.text!r}: {reason}")

    outputs = [value for value in graph.outputs if value in kept]
    outputs += [value for value in kept if not value.is_graph_output()]
    graph.outputs.clear()
    graph.outputs.extend(outputs)
    for value, request in kept.items():
        if all(item in (slice(None), ...) for item in request.items):
            continue
        if not allow_empty:
            stored.assumptions += _nonempty_axes(editor.inferred, editor[value].dims, request.items)
        editor.change_output(value, partial(_part, request.items, editor[value].rank), KeepRecord.KEY)
    stored.assumptions = list(dict.fromkeys(stored.assumptions))
    stored.changes.append(record)
    stored.write(model)


def names_a_tensor(graph: ir.Graph, request: str) -> bool:
    """True if the name or glob in `request` matches a tensor that could be kept."""
    named = _candidates(graph)
    name, _ = _split(request, named)
    return name in named or bool(_matching(name, named))


def _candidates(graph: ir.Graph) -> dict[str, ir.Value]:
    outputs = {value.name or "": value for value in graph.outputs}
    return outputs | {value.name: value for node in graph for value in node.outputs if value.name}


def _resolved(graph: ir.Graph, requests: Sequence[str]) -> dict[ir.Value, _KeepRequest]:
    """Return the request for each kept tensor. An exact name wins over a glob."""
    outputs = {value.name or "": value for value in graph.outputs}
    named = _candidates(graph)
    by_name: dict[ir.Value, _KeepRequest] = {}
    by_glob: dict[ir.Value, _KeepRequest] = {}
    for text in requests:
        name, index = _split(text, named)
        if name in named:
            found, kept = [name], by_name
        else:
            found, kept = _matching(name, outputs) or _matching(name, named), by_glob
        if not found:
            raise SymdimsError(f"cannot keep {text!r}: {_missing(graph, name, outputs, named)}")
        for each in found:
            earlier = kept.setdefault(named[each], _KeepRequest(text, index))
            if earlier.items != index:
                raise SymdimsError(f"cannot keep both {earlier.text!r} and {text!r}: {each!r} can be only one output")
    return by_glob | by_name


def _matching(glob: str, names: Mapping[str, ir.Value]) -> list[str]:
    escaped = re.escape(re.sub(r"\*+", "*", glob))
    pattern = re.compile(escaped.replace(r"\*", ".*").replace(r"\?", "."), re.DOTALL)
    return [name for name in names if pattern.fullmatch(name)]


def _missing(graph: ir.Graph, name: str, outputs: Mapping[str, ir.Value], named: Mapping[str, ir.Value]) -> str:
    if any(value.name == name for value in defined_values(graph)):
        return f"no node of the main graph computes {name!r}"
    plain = name.replace("*", "")
    nearest = difflib.get_close_matches(plain, outputs, 3, 0.5) or difflib.get_close_matches(plain, named, 3, 0.7)
    nearest = nearest or difflib.get_close_matches(plain, outputs, 3, 0)
    return f"no tensor matches {name!r}; the nearest names are {', '.join(map(repr, nearest))}"


def _split(request: str, names: Mapping[str, ir.Value]) -> tuple[str, Index]:
    """Return the name and the index of a request. A name may itself end in brackets."""
    if request in names:
        return request, ()
    name, bracket, items = request.strip().rpartition("[")
    if request.strip() in names or not bracket or not items.endswith("]"):
        return request.strip(), ()
    if name not in names:
        name = name.strip()
    texts = items[:-1].rstrip().removesuffix(",").split(",")
    return name, tuple(_item(request, text) for text in texts)


def _item(request: str, text: str) -> int | slice | EllipsisType:
    if text.strip() in ("...", "\u2026"):
        return ...
    parts = text.split(":")
    is_valid = all(_NUMBER.fullmatch(part) or not part.strip() for part in parts)
    if not is_valid or not text.strip() or len(parts) > 3:
        raise SymdimsError(f"cannot keep {request!r}: {text.strip()!r} is not an integer, a slice or '...'")
    numbers = [_number(part) for part in parts]
    if len(numbers) == 1 and numbers[0] is not None:
        return numbers[0]
    return slice(*numbers)


def _number(text: str) -> int | None:
    match = _NUMBER.fullmatch(text)
    if match is None:
        return None
    sign, digits = match.groups()
    return int(digits) if sign in ("", "+") else -int(digits)


def _by_axis(index: Index, rank: int) -> list[tuple[int, int | slice]]:
    found = []
    skipped = 0  # The axes that a '...' stands for, beyond one.
    for position, item in enumerate(index):
        if item is ...:
            skipped = rank - len(index)
        else:
            found.append((position + skipped, item))
    return found


def _objection(editor: Editor, value: ir.Value, index: Index) -> str | None:
    dims = editor[value].shape
    if index and dims is None:
        return "it is no tensor of known rank"
    if index.count(...) > 1:
        return "an index has at most one '...'"
    if dims is not None:
        if len(index) - index.count(...) > len(dims):
            return f"the tensor has only {len(dims)} axes"
        for axis, item in _by_axis(index, len(dims)):
            size = dims[axis]
            if isinstance(item, int) and isinstance(size, int) and not -size <= item < size:
                return f"axis {axis} has only {size} positions"
            if isinstance(item, slice) and item.step == 0:
                return "a step cannot be 0"
            if isinstance(item, slice) and item.step not in (None, 1) and editor.opset < _STEPS_OPSET:
                return f"a step needs opset {_STEPS_OPSET}"
    if index and value.producer() is None:
        return "a part of an input or a weight would need another name"
    if value.type is None and (editor[value].dtype is None or dims is None):
        return "an output needs a type and a rank, and these are unknown"
    return None


def _nonempty_axes(inferred: Inference, dims: Sequence[Dim], index: Index) -> list[tuple[Basis, str]]:
    """Assume that an axis has the one position that `[-1:]` or `[:1]` takes.

    The output then declares the number 1 and not `Min(seq, 1)`, which callers that allocate it cannot read.
    """
    assumptions = []
    for axis, item in _by_axis(index, len(dims)):
        if not isinstance(item, slice) or any(len(range(size)[item]) != 1 for size in (1, 2, END)):
            continue
        names = {atom.name for atom in symbols(dims[axis])}
        if names and names <= inferred.input_dims.keys() and not inferred.table().at_least(dims[axis], 1):
            assumptions.append((Basis.NONEMPTY, show_condition((at_least(dims[axis], 1),))))
    return assumptions


def _part(index: Index, rank: int, x: Operand) -> Operand:
    for axis, item in reversed(_by_axis(index, rank)):
        if isinstance(item, int):
            x = new("Gather", x, ints(item), axis=axis)
        elif item != slice(None):
            start, stop, step = item.start, item.stop, item.step or 1
            if step < 0:  # ONNX clamps the start of a backward slice otherwise than NumPy, so reverse the axis first.
                x = sliced(x, [Cut(axis, -1, -END, -1)])
                start, stop, step = _mirrored(start), _mirrored(stop), -step
            x = sliced(x, [Cut(axis, start or 0, END if stop is None else stop, step)])
    return x


def _mirrored(bound: int | None) -> int | None:
    return None if bound is None else -1 - bound
