"""The graph that ONNX Runtime's CPU provider makes of a model at load: fused, laid out and sorted in its own way."""

from __future__ import annotations

import tempfile
from contextlib import ExitStack
from pathlib import Path

import onnx
import onnx_ir as ir

from symdims import _files
from symdims._child.process import Child, Ended, NotStarted, Refused
from symdims._errors import SymdimsError
from symdims._files.errors import reporting
from symdims._files.writing import Writer
from symdims._inference.premises import Premises
from symdims._inference.result import Inference

_LOAD_SECONDS = 1800


def as_loaded(model: ir.Model, premises: Premises) -> Inference:
    """The large weights of the result cannot be read. The runtime gets a process of its own, since it may crash."""
    with ExitStack() as stack:
        with reporting("write to", Path(tempfile.gettempdir())):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="symdims-"))
            source, target = Path(folder, "model.onnx"), Path(folder, "loaded.onnx")
            Writer(model).write(source, "model.data", external=True)
            proto = onnx.ModelProto.FromString(source.read_bytes())
            _list_values(proto.graph)
            source.write_bytes(proto.SerializeToString())
        child = Child(Path(folder))
        try:
            child.ask(("save", str(source), str(target)), _LOAD_SECONDS)
        except (NotStarted, Refused, Ended) as error:
            said = " ".join(str(error).replace(str(source), "a copy").split())[:300]
            cause = "it crashed or hung" if isinstance(error, Ended) else said
            raise SymdimsError(f"cannot tell what fits: ONNX Runtime does not load the model: {cause}") from None
        finally:
            child.stop()
        return Inference(_files.load(target), premises)


def _list_values(graph: onnx.GraphProto) -> None:
    """The runtime writes what it knows of a shape only for the values that the model lists."""
    listed = {info.name for info in (*graph.value_info, *graph.output)}
    for node in graph.node:
        graph.value_info.extend(onnx.ValueInfoProto(name=name) for name in node.output if name and name not in listed)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _list_values(attribute.g)
