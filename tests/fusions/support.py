"""Ask why a fusion declined, and what ONNX Runtime makes of a model at load."""

import onnx
import onnx_ir as ir
import onnxruntime as ort

from symdims._inference.result import Inference
from symdims._ort.targets import TARGETS
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.worklist import Log, run_to_fixpoint
from symdims.fusions._rules import FUSIONS
from tests.support import op_counts

SIZES = [{"b": 2, "s": 3}, {"b": 1, "s": 1}, {"b": 3, "s": 1}, {"b": 0, "s": 3}, {"b": 2, "s": 0}]


def misses(model, target="ort"):
    """The near misses of a model in which nothing may be fused. Checks that the graph stays as it is."""
    loaded = ir.from_proto(model)
    before = ir.to_proto(loaded)
    editor, log = Editor(Inference(loaded), Options(target=TARGETS[target])), Log(100)
    run_to_fixpoint(editor, [FUSIONS], log)
    assert editor.edits == 0
    assert ir.to_proto(loaded) == before
    return list(log.misses.values())


def reasons(model, target="ort"):
    return [miss.reason for miss in misses(model, target)]


def ops_after_loading(model, folder):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return op_counts(onnx.load(folder / "loaded.onnx"))
