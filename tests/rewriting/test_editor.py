import numpy as np
import onnx
import onnx_ir as ir

from symdims._inference.result import Inference
from symdims._rewriting.editor import Editor
from symdims._rewriting.site import Site
from tests.support import parse


def editor_of(text, **weights):
    editor = Editor(Inference(ir.from_proto(parse(text, **weights))))
    return editor, {node.outputs[0].name: node for node in editor.nodes()}


def op_types(editor):
    onnx.checker.check_model(ir.to_proto(editor.model), full_check=True)
    return [node.op_type for node in editor.model.graph]


def test_a_new_node_is_inferred_and_takes_over_the_output_name():
    editor, nodes = editor_of("g (float[a,2] x) => (float[?,?] y) { m = Mul(x, w)  y = Transpose(m) }", w=(2,))
    new = Site(editor, nodes["y"]).add("Transpose", editor.model.graph.inputs[0])
    assert editor[new].shape == editor[nodes["y"].outputs[0]].shape
    assert editor.replace(nodes["y"].outputs[0], new)
    assert op_types(editor) == ["Transpose"]
    assert new.name == "y"
    assert not editor.model.graph.initializers


def test_an_input_reaches_an_output_through_one_identity():
    editor, nodes = editor_of("g (float[a] x) => (float[a] y) { y = Relu(x) }")
    graph = editor.model.graph
    assert editor.replace(nodes["y"].outputs[0], graph.inputs[0])
    assert not editor.replace(graph.outputs[0], graph.inputs[0])
    assert op_types(editor) == ["Identity"]


def test_removing_a_node_frees_what_its_subgraphs_used():
    editor, nodes = editor_of("""g (float[a] x, bool c) => (float[a] y) {
        s = Sin(x)
        r = If(c) <then_branch = p () => (float[?] t) { t = Neg(s) }, else_branch = q () => (float[?] e) { e = Abs(s) }>
        y = Cos(r) }""")
    editor.set_input(nodes["y"], 0, editor.model.graph.inputs[0])
    assert op_types(editor) == ["Cos"]


def test_small_constants_are_shared_by_type_and_shape_under_fresh_names():
    editor, _ = editor_of("g (float[a] x) => (float[a] y) { const_1 = Sin(x)  y = Cos(const_1) }")
    zeros = [np.zeros(1, np.int32), np.zeros(1, np.float32), np.zeros((), np.int32)]
    values = [editor.constant(array) for array in zeros]
    assert len({"const_1", *(value.name for value in values)}) == 4
    assert editor.constant(zeros[0].copy()) is values[0]


def test_an_overridable_initializer_has_no_known_contents():
    editor, nodes = editor_of("g (float[2] w) => (float[2] y) { y = Add(w, fixed) }", w=(2,), fixed=[np.float32(1)] * 2)
    overridable, fixed = nodes["y"].inputs
    assert editor.array(overridable, 8) is None
    assert editor.array(fixed, 8).tolist() == [1, 1]
    assert editor.array(fixed, 1) is None
