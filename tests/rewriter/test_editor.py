import numpy as np
import onnx
import onnx_ir as ir
import pytest

from symdims._inference.result import Inference
from symdims._rewriter.context import RewriteContext
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Input, Plan, new
from tests.support import parse


def editor_of(text, opset=21, **weights):
    editor = Editor(Inference(ir.from_proto(parse(text, opset, **weights))), Options())
    return editor, {node.outputs[0].name: node for node in editor.positions}


def op_types(editor):
    onnx.checker.check_model(ir.to_proto(editor.model), full_check=True)
    return [node.op_type for node in editor.model.graph]


def test_a_new_node_is_inferred_and_takes_over_the_name():
    editor, nodes = editor_of("g (float[a,2] x) => (float[?,?] y) { m = Mul(x, w)  y = Transpose(m) }", w=(2,))
    graph = editor.model.graph
    editor.commit(Plan({nodes["m"].outputs[0]: new("Neg", graph.inputs[0])}), "mine")
    assert op_types(editor) == ["Neg", "Transpose"]
    assert graph[0].name.startswith("symdims/mine/Neg_")
    assert graph[0].outputs[0].name == "m"
    assert editor[graph[0].outputs[0]].shape == editor[graph.inputs[0]].shape
    assert not graph.initializers


def test_an_input_reaches_an_output_through_one_identity():
    editor, _ = editor_of("g (float[a] x) => (float[a] y) { y = Relu(x) }")
    graph = editor.model.graph
    editor.commit(Plan({graph.outputs[0]: graph.inputs[0]}), "mine")
    edits = editor.edits
    editor.commit(Plan({graph.outputs[0]: graph.inputs[0]}), "mine")
    assert editor.edits == edits
    assert op_types(editor) == ["Identity"]
    assert graph.outputs[0].name == "y"


def test_one_input_is_replaced():
    editor, nodes = editor_of("g (float[a] x) => (float[a] y) { s = Sin(x)  y = Cos(s) }")
    editor.commit(Plan({Input(nodes["y"], 0): new("Abs", nodes["s"].outputs[0])}), "mine")
    assert op_types(editor) == ["Sin", "Abs", "Cos"]


@pytest.mark.parametrize(("opset", "inputs"), [(12, 1), (13, 2)])
def test_an_attribute_becomes_an_input_where_the_opset_has_it_so(opset, inputs):
    editor, _ = editor_of("g (float[a] x) => (float[?,?] y) { y = Flatten<axis=0>(x) }", opset)
    graph = editor.model.graph
    editor.commit(Plan({graph.outputs[0]: new("Unsqueeze", graph.inputs[0], axes=[0])}), "mine")
    assert op_types(editor) == ["Unsqueeze"]
    assert len(graph[0].inputs) == inputs


def test_removing_a_node_frees_what_its_subgraphs_used():
    editor, nodes = editor_of("""g (float[a] x, bool c) => (float[a] y) {
        s = Sin(x)
        r = If(c) <then_branch = p () => (float[?] t) { t = Neg(s) }, else_branch = q () => (float[?] e) { e = Abs(s) }>
        y = Cos(r) }""")
    editor.commit(Plan({Input(nodes["y"], 0): editor.model.graph.inputs[0]}), "mine")
    assert op_types(editor) == ["Cos"]
    assert list(editor.positions) == [nodes["y"]]


def test_small_constants_are_shared_by_type_and_shape_under_fresh_names():
    editor, _ = editor_of("g (float[a] x) => (float[a] y) { const_1 = Sin(x)  y = Cos(const_1) }")
    zeros = [np.zeros(1, np.int32), np.zeros(1, np.float32), np.zeros((), np.int32)]
    values = [editor.constants.add(array) for array in zeros]
    assert len({"const_1", *(value.name for value in values)}) == 4
    assert editor.constants.add(zeros[0].copy()) is values[0]


def test_an_overridable_initializer_has_no_known_contents():
    editor, nodes = editor_of("g (float[2] w) => (float[2] y) { y = Add(w, fixed) }", w=(2,), fixed=[np.float32(1)] * 2)
    context = RewriteContext(editor, nodes["y"])
    overridable, fixed = nodes["y"].inputs
    assert context.array(overridable, 8) is None
    assert context.array(fixed, 8).tolist() == [1, 1]
    assert context.array(fixed, 1) is None


@pytest.mark.parametrize(
    ("order", "axes", "rule", "copies"),
    [
        ("yz", (0, 0), "mine", 1),
        ("zy", (0, 0), "mine", 2),  # The first one is computed too late for the second plan.
        ("yz", (0, 1), "mine", 2),
        ("yz", (0, 0), "guard", 2),
    ],
)
def test_an_operand_of_an_earlier_plan_is_built_once(order, axes, rule, copies):
    editor, nodes = editor_of("g (float[a,b] x) => (float[a,b] y, float[a,b] z) { y = Sin(x)  z = Cos(x) }")
    x = editor.model.graph.inputs[0]
    for name, axis in zip(order, axes):
        editor.commit(Plan({Input(nodes[name], 0): new("Neg", new("Softmax", x, axis=axis))}), rule)
    assert op_types(editor).count("Softmax") == copies
