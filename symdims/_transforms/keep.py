"""Cut a model to the outputs, and the parts of them, that the user reads."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from types import EllipsisType
from typing import TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._errors import SymdimsError
from symdims._graphs import defined_values
from symdims._inference.ops.slicing import Cut
from symdims._inference.premises import Metadata, Premises
from symdims._inference.result import Inference
from symdims._rewriting.context import Context
from symdims._rewriting.editor import Editor
from symdims._rewriting.plan import Operand, ints, new
from symdims._simplify.slices import sliced
from symdims._transforms.records.keep import KeepRecord

Index: TypeAlias = tuple[int | slice | EllipsisType, ...]

_NUMBER = r"\s*(?:([-+\u2212]?)\s*([0-9]{1,18})\s*)?"
_ITEM = re.compile(f"{_NUMBER}(?:(:){_NUMBER}(?::{_NUMBER})?)?")
_END = 2**63 - 1
_STEPS_OPSET = 10


def keep(model: ir.Model, requests: Sequence[str]) -> None:
    """Apply the requests and record them. Nodes that nothing reads any more are left for simplification."""
    record = KeepRecord(tuple(requests))
    stored = Metadata.read(model)
    if record in stored.changes:  # A second run must not take a part of the part.
        return
    _apply(model, requests)
    stored.changes.append(record)
    stored.write(model)


def _apply(model: ir.Model, requests: Sequence[str]) -> None:
    graph = model.graph
    kept = _resolved(graph, requests)
    order = [*(value for value in graph.outputs if value in kept), *(v for v in kept if not v.is_graph_output())]
    editor = Editor(Inference(model, Premises(allow_empty=True)), Context())
    for value, (request, index) in kept.items():
        _check(request, index, editor[value].shape, editor.opset)
        if index and value.producer() is None:
            raise SymdimsError(f"cannot keep {request!r}: a part of an input or a weight would need another name")
        if value.type is None and (editor[value].dtype is None or editor[value].shape is None):
            raise SymdimsError(f"cannot keep {request!r}: an output needs a type and a rank, and these are unknown")
    graph.outputs.clear()
    graph.outputs.extend(order)
    for value, (_, index) in kept.items():
        if any(item not in (slice(None), ...) for item in index):
            editor.change_output(value, partial(_part, index, editor[value].rank), KeepRecord.KEY)


def names_a_tensor(graph: ir.Graph, request: str) -> bool:
    """True if a request matches a tensor that the main graph computes."""
    outputs, named = _tensors_by_name(graph)
    name, _ = _split(request, named)
    return bool(_matching(name, outputs, named))


def _tensors_by_name(graph: ir.Graph) -> tuple[dict[str, ir.Value], dict[str, ir.Value]]:
    """Return the outputs, and all tensors that can be kept."""
    outputs = {value.name or "": value for value in graph.outputs}
    return outputs, outputs | {value.name: value for node in graph for value in node.outputs if value.name}


def _matching(name: str, outputs: Mapping[str, ir.Value], named: Mapping[str, ir.Value]) -> list[str]:
    """Return the names that a name or a glob stands for. A glob matches inner tensors only if it matches no output."""
    if name in named:
        return [name]
    pattern = re.escape(re.sub(r"\*+", "*", name)).replace(r"\*", ".*").replace(r"\?", ".")
    glob = re.compile(pattern, re.DOTALL)
    return list(filter(glob.fullmatch, outputs)) or list(filter(glob.fullmatch, named))


def _resolved(graph: ir.Graph, requests: Sequence[str]) -> dict[ir.Value, tuple[str, Index]]:
    """What is asked for by its exact name wins over what a glob matches."""
    outputs, named = _tensors_by_name(graph)
    exact: dict[ir.Value, tuple[str, Index]] = {}
    matched: dict[ir.Value, tuple[str, Index]] = {}
    for request in requests:
        name, index = _split(request, named)
        found = _matching(name, outputs, named)
        if not found:
            raise SymdimsError(f"cannot keep {request!r}: {_missing(graph, name, outputs, named)}")
        for each in found:
            earlier = (exact if name in named else matched).setdefault(named[each], (request, index))
            if earlier[1] != index:
                raise SymdimsError(f"cannot keep both {earlier[0]!r} and {request!r}: {each!r} can be only one output")
    return matched | exact


def _missing(graph: ir.Graph, name: str, outputs: Mapping[str, ir.Value], named: Mapping[str, ir.Value]) -> str:
    if any(value.name == name for value in defined_values(graph)):
        return f"no node of the main graph computes {name!r}"
    plain = name.replace("*", "")
    nearest = difflib.get_close_matches(plain, outputs, 3, 0.5) or difflib.get_close_matches(plain, named, 3, 0.7)
    nearest = nearest or difflib.get_close_matches(plain, outputs, 3, 0)
    return f"no tensor matches {name!r}; the nearest names are {', '.join(map(repr, nearest))}"


def _split(request: str, names: Mapping[str, ir.Value]) -> tuple[str, Index]:
    if request in names:
        return request, ()
    name, bracket, items = request.strip().rpartition("[")
    if request.strip() in names or not bracket or not items.endswith("]"):
        return request.strip(), ()
    index = tuple(_item(request, text) for text in items[:-1].rstrip().removesuffix(",").split(","))
    return name if name in names else name.strip(), index


def _item(request: str, text: str) -> int | slice | EllipsisType:
    if text.strip() in ("...", "\u2026"):
        return ...
    if not text.strip() or (match := _ITEM.fullmatch(text)) is None:
        raise SymdimsError(f"cannot keep {request!r}: {text.strip()!r} is not an integer, a slice or '...'")
    start, stop, step = (
        None if match[at] is None else int(match[at]) * (1 if match[at - 1] in "+" else -1) for at in (2, 5, 7)
    )
    return start if start is not None and not match[3] else slice(start, stop, step)


def _by_axis(index: Index, rank: int) -> list[tuple[int, int | slice]]:
    gap = index.index(...) if ... in index else len(index)
    return [(at if at < gap else at + rank - len(index), x) for at, x in enumerate(index) if x is not ...]


def _check(request: str, index: Index, dims: Sequence[Dim] | None, opset: int) -> None:
    def refuse(reason: str) -> SymdimsError:
        return SymdimsError(f"cannot keep {request!r}: {reason}")

    if not index:
        return
    if dims is None:
        raise refuse("it is no tensor of known rank")
    if index.count(...) > 1:
        raise refuse("an index has at most one '...'")
    if len(index) - index.count(...) > len(dims):
        raise refuse(f"the tensor has only {len(dims)} axes")
    for axis, item in _by_axis(index, len(dims)):
        if isinstance(item, int) and isinstance(size := dims[axis], int) and not -size <= item < size:
            raise refuse(f"axis {axis} has only {size} positions")
        if isinstance(item, slice) and item.step == 0:
            raise refuse("a step cannot be 0")
        if isinstance(item, slice) and item.step not in (None, 1) and opset < _STEPS_OPSET:
            raise refuse(f"a step needs opset {_STEPS_OPSET}")


def _part(index: Index, rank: int, x: Operand) -> Operand:
    for axis, item in reversed(_by_axis(index, rank)):
        if isinstance(item, int):
            x = new("Gather", x, ints(item), axis=axis)
        elif item != slice(None):
            start, stop, step = item.start, item.stop, item.step or 1
            if step < 0:  # ONNX clamps the start of a backward slice otherwise than NumPy
                x = sliced(x, [Cut(axis, -1, -_END, -1)])
                start, stop, step = *(None if bound is None else -1 - bound for bound in (start, stop)), -step
            x = sliced(x, [Cut(axis, start or 0, _END if stop is None else stop, step)])
    return x
