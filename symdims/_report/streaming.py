"""Say which dim of a model could be streamed, and what the state of a step model holds."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from symdims._algebra.expr import Atom, Dim, product, substitute, symbols, total
from symdims._algebra.printer import number_or_text
from symdims._cost.model import CostModel
from symdims._cost.units import TYPICAL_SIZE
from symdims._errors import SymdimsError
from symdims._graph.walks import given_inputs, reachable
from symdims._inference.declared import declared_dims
from symdims._inference.result import Inference
from symdims._report.costs import share_of
from symdims._report.describe import count_nodes
from symdims._report.records import Port, Streamable, Streaming
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.value_ranges import COMPARISONS
from symdims._transforms.records.stream import StreamRecord
from symdims._transforms.stream.describe import look_ahead
from symdims._transforms.stream.reach import Reach
from symdims._transforms.stream.timeline import NotStreamable

_ATTENTION = ("Softmax", "Attention", "MultiHeadAttention")


def streamable_dims(facts: GraphFacts) -> Iterator[Streamable]:
    """Try each dim that may be time. `facts` are those of a simplified model before its fusions."""
    if facts.inferred.metadata.changes_of(StreamRecord):
        return
    for name in _time_dims(facts.model.graph):
        reach = Reach(facts, name)
        try:
            reach.derive()
        except NotStreamable as refusal:
            if _is_near_miss(reach, refusal.node):
                yield Streamable(name, refusal=str(refusal))
        except SymdimsError:
            continue
        else:
            if reach.mixing:  # Otherwise the model takes pieces as it is.
                yield Streamable(name, look_ahead(reach), _saved_share(facts.inferred, name))


def _time_dims(graph: ir.Graph) -> list[str]:
    """Guess which input dims are time. A batch leads its inputs, and an image has two further dynamic dims."""
    names = []
    for value in graph.inputs:
        dims = declared_dims(value) or []
        dynamic = [dim for dim in dims if not isinstance(dim, int)]
        if not dynamic or len(dynamic) > 2:
            continue
        for name in dynamic:
            is_batch = name == dims[0] and len(dims) > 1 and not _has_batch_second(dims)
            if isinstance(name, str) and not is_batch and "batch" not in name.lower():
                names.append(name)
    return list(dict.fromkeys(names))


def _has_batch_second(dims: list[int | str | None]) -> bool:
    return dims[1] == 1 or "batch" in str(dims[1]).lower()


def _is_near_miss(reach: Reach, obstacle: ir.Node) -> bool:
    """Return whether the model is a decoder, or a signal model. An encoder and an image model are neither."""
    if any(node.op_type in _ATTENTION for node in reach.mixing):
        return True
    if any(_is_triangle(reach, node) for node in reach.recipes):
        return True
    is_image = any(reach.facts[value].rank > 3 for value in reach.inputs)
    has_attention = any(node.op_type in _ATTENTION for node in reachable([obstacle], ir.Node.successors))
    return bool(reach.mixing) and not is_image and not has_attention


def _is_triangle(reach: Reach, node: ir.Node) -> bool:
    """Return whether `node` makes a mask from the positions of a query and a key, as a decoder does."""
    timeline = reach.timelines.get(node.outputs[0])
    if timeline is None or not timeline.is_positional or len(timeline.axes) != 2:
        return False
    if node.op_type in COMPARISONS:
        return all(value in reach.timelines for value in given_inputs(node))
    return node.op_type in ("Trilu", "Slice")


def _saved_share(inferred: Inference, name: str) -> float:
    """Return the share of a run's multiply-adds that the earlier positions take, at a typical length."""
    costs = CostModel(inferred)
    macs = costs.macs(inferred.model.graph)
    before, whole = (costs.at({name: length}, least=True).sized(macs) for length in (TYPICAL_SIZE - 1, TYPICAL_SIZE))
    return share_of(before, whole)


def describe_stream(once: ir.Model | None, step: Inference) -> Streaming:
    record = step.metadata.changes_of(StreamRecord)[-1]
    inputs = {value.name: value for value in step.model.graph.inputs}
    ports = []
    growing: list[Dim] = []
    fixed: list[Dim] = []
    fed = {atom for name, value in inputs.items() if not str(name).startswith("past.") for atom in _names(step, value)}
    for name in record.state:
        past = inputs[f"past.{name}"]
        dtype = past.dtype
        assert dtype is not None
        ports.append(Port(f"past.{name}", dtype.name.lower(), tuple(declared_dims(past) or ())))
        own = {atom.name for atom in _names(step, past) - fed}
        size = product(step[past].dims) * int(dtype.itemsize)
        if own:
            growing.append(substitute(size, dict.fromkeys(own, 1)))
        else:
            fixed.append(size)
    return Streaming(
        dim=record.dim,
        state=tuple(ports),
        bytes_per_position=number_or_text(total(growing)),
        fixed_bytes=number_or_text(total(fixed)),
        look_ahead=record.look_ahead,
        constraints=record.constraints,
        once_nodes=None if once is None else count_nodes(once),
    )


def _names(step: Inference, value: ir.Value) -> set[Atom]:
    return {atom for dim in step[value].shape or () for atom in symbols(dim)}
