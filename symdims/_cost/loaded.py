"""The graph that ONNX Runtime's CPU provider makes of a model at load: fused, laid out and sorted in its own way."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir

from symdims import _files
from symdims._errors import SymdimsError
from symdims._files.errors import reporting
from symdims._files.writing import Writer
from symdims._inference.premises import Premises
from symdims._inference.result import Inference

_LOAD_SECONDS = 1800
_SCRIPT = """
import sys
source, target, *sys.path[:] = sys.argv[1:]
import onnxruntime
options = onnxruntime.SessionOptions()
options.log_severity_level, options.intra_op_num_threads, options.optimized_model_filepath = 4, 1, target
options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "loaded.data")
options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "2048")
options.add_session_config_entry("session.disable_prepacking", "1")
try:
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)
except Exception as error:
    sys.exit(" ".join(str(error).replace(source, "a copy").split()))
"""


def as_loaded(model: ir.Model, premises: Premises) -> Inference:
    """The large weights of the result cannot be read. The runtime gets a process of its own, since it may crash."""
    with reporting("write to", Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="symdims-") as folder:
        source, target = Path(folder, "model.onnx"), Path(folder, "loaded.onnx")
        Writer(model).write(source, "model.data", external=True)
        proto = onnx.ModelProto.FromString(source.read_bytes())
        _list_values(proto.graph)
        source.write_bytes(proto.SerializeToString())
        paths = (str(Path(entry).absolute()) for entry in sys.path)
        command = [sys.executable, "-c", _SCRIPT, str(source), str(target), *paths]
        try:
            done = subprocess.run(command, capture_output=True, cwd=folder, timeout=_LOAD_SECONDS, check=False)
        except subprocess.TimeoutExpired:
            raise SymdimsError("cannot tell what fits: ONNX Runtime hangs while it loads the model") from None
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300] or "it crashed"
            raise SymdimsError(f"cannot tell what fits: ONNX Runtime does not load the model: {cause}")
        return Inference(_files.load(target), premises)


def _list_values(graph: onnx.GraphProto) -> None:
    """The runtime writes what it knows of a shape only for the values that the model lists."""
    listed = {info.name for info in (*graph.value_info, *graph.output)}
    for node in graph.node:
        graph.value_info.extend(onnx.ValueInfoProto(name=name) for name in node.output if name and name not in listed)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _list_values(attribute.g)
