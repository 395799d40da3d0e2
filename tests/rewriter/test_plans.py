"""Asking changes nothing, and what is done is told."""

import dataclasses
import json

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from symdims._inference.result import Inference
from symdims._ort.targets import ONNX, TARGETS
from symdims._pipeline import ALL_STAGES
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Declined, new
from symdims._rewriter.worklist import Walk, names_in
from symdims._simplify import SIMPLIFICATIONS
from symdims.fusions._rules import FUSIONS
from symdims.passes import FusePass, OptimizePass, SimplifyShapesPass
from tests.fusions.attention_models import GUARD, block, cached, masked
from tests.support import TESTDATA, assert_same_outputs, check_optimization, feed, load, op_counts, parse

RULES = [rule for stage in ALL_STAGES if not isinstance(stage, Walk) for family in stage.values() for rule in family]
CASES = sorted(f"cases/{path.stem}" for path in (TESTDATA / "cases").glob("*.onnxtxt"))
SYMBOLIC_HEAD = """g (float[b,2,s,d] q, float[b,2,d,s] k, float[b,2,s,d] v) => (float[?,?,?,?] y) {
    scores = MatMul(q, k)  p = Softmax<axis=-1>(scores)  y = MatMul(p, v) }"""


def state(inferred):
    scopes = [inferred.scope(graph) for graph in inferred.model.graphs()]
    tables = [
        (s.table.version, dict(s.table.domains), dict(s.table.replacements), dict(s.table.floors)) for s in scopes
    ]
    return ir.to_proto(inferred.model).SerializeToString(), tables, [(dict(s.facts), dict(s.conflicts)) for s in scopes]


def models():
    yield from map(load, [*CASES, "corpus/bert.ts", "corpus/llama.dynamo"])
    for opset in (13, 21, 23):
        yield from (parse(SYMBOLIC_HEAD, opset), block(opset), cached(opset=opset), block(opset, softmax=GUARD))
        yield masked("scores = Add(x, m)", opset=opset)


def test_rule_finds_nothing_where_the_worklist_passes_over_it():
    passed_over = 0
    exports = sorted(f"{path.parent.name}/{path.stem}" for path in TESTDATA.glob("corpus*/*.onnx"))
    for model in map(load, [*CASES, *exports]):
        editor = Editor(Inference(ir.from_proto(model)), Options())
        for node in editor.positions:
            sources = {source.op_type for source in node.predecessors()}
            for rule in RULES:
                if editor.kind(node) in rule.anchors and rule.after and rule.after.isdisjoint(sources):
                    assert rule.apply(RewriteContext(editor, node)) is None
                    passed_over += 1
    assert passed_over > 1000


@pytest.mark.parametrize("target", TARGETS)
def test_no_rule_changes_anything_whether_it_plans_or_declines(target):
    rng, plans, declined, assuming = np.random.default_rng(0), 0, 0, 0
    for model in models():
        symdims.infer(loaded := ir.from_proto(model))
        editor = Editor(Inference(loaded), Options(target=TARGETS[target]))
        before = state(editor.inferred)
        trials = [
            (n, r) for n in editor.positions for r in RULES if not n.domain and n.op_type in (r.anchors or [n.op_type])
        ]
        for index in rng.permutation(len(trials)):
            node, rule = trials[index]
            try:
                plan = rule.apply(RewriteContext(editor, node))
            except Declined:
                declined += 1
            else:
                plans, assuming = plans + (plan is not None), assuming + bool(plan and plan.assumptions)
        assert state(editor.inferred) == before
    assert plans > 100
    assert declined
    assert assuming or target != "onnx"  # the others have kernels that take empty tensors


@pytest.mark.parametrize(("opset", "is_fused"), [(21, False), (23, True)])
def test_only_a_block_that_is_fused_stores_its_assumption(opset, is_fused):
    result = symdims.optimize(parse(SYMBOLIC_HEAD, opset), target="onnx")
    stored = [each for entry in result.metadata_props for each in json.loads(entry.value)["assumptions"]]
    assert ("d >= 1" in [each["condition"] for each in stored]) == is_fused
    assert op_counts(result)["Softmax"] == (not is_fused)


def test_dropping_an_initializer_is_a_change():
    model = symdims.infer(ir.from_proto(parse("g (float[n] x) => (float[n] y) { y = Relu(x) }", spare=(3,))))
    assert SimplifyShapesPass()(model).modified
    assert not model.graph.initializers


def test_a_fourth_target_is_one_record(monkeypatch):
    operators = {"com.microsoft.MultiHeadAttention": range(1, 30)}
    monkeypatch.setitem(TARGETS, "mine", dataclasses.replace(ONNX, name="mine", operators=operators))
    report = OptimizePass(target="mine")(ir.from_proto(load("corpus/llama.dynamo"))).report
    assert (report.target, {fused.op_type for fused in report.fusions}) == ("mine", {"MultiHeadAttention"})


@pytest.mark.parametrize(
    ("family", "body"),
    [
        ("transposes", "t = Transpose(x)  u = Transpose(t)  y = Abs(u)"),
        ("casts", "t = Cast<to=11>(x)  u = Cast<to=1>(t)  y = Abs(u)"),
        ("duplicates", "t = Sin(x)  u = Sin(x)  y = Add(t, u)"),
        ("unused", "t = Sin(x)  y = Abs(x)"),
    ],
)
def test_a_family_of_simplifications_can_be_skipped(family, body):
    model = parse(f"g (float[a,b] x) => (float[?,?] y) {{ {body} }}")
    assert op_counts(symdims.optimize(model, skip=[family])) == op_counts(model) != op_counts(symdims.optimize(model))


@pytest.mark.parametrize("family", names_in(SIMPLIFICATIONS))
def test_the_other_rules_are_right_without_one_family(family):
    model = load("corpus/bert.ts")
    sizes = dict.fromkeys((dim.dim_param for dim in model.graph.input[0].type.tensor_type.shape.dim), 3)
    assert_same_outputs(model, symdims.optimize(model, skip=[family]), [feed(model, **sizes)])


def test_fused_operators_are_merged_and_dropped_too():
    text = """g (float[a,4] x) => (float[?,?] y) {
        t = com.microsoft.QuickGelu(x)  u = com.microsoft.QuickGelu(x)  spare = com.microsoft.Gelu(x)
        y = Add(t, u) }"""
    assert op_counts(check_optimization(parse(text), {"a": 2})) == {"QuickGelu": 1, "Add": 1}


def test_rounds_come_to_an_end_however_large_the_model(monkeypatch):
    rounds = []

    def swap_once_a_round(context):
        if context.inferred not in rounds:
            rounds.append(context.inferred)
            return context.replace(new("Add", *context.node.inputs[::-1]))

    monkeypatch.setitem(FUSIONS, "gelu", [on("Add")(swap_once_a_round)])
    chain = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(8))
    FusePass()(ir.from_proto(parse(f"g (float[a] t0, float[a] z) => (float[a] y) {{ {chain} y = Add(t8, z) }}")))
    assert 1 < len(rounds) < 2 * Options().edits_per_node


def test_rules_that_undo_each_other_come_to_an_end(monkeypatch):
    monkeypatch.setitem(
        FUSIONS, "gelu", [on("Add")(lambda context: context.replace(new("Add", *context.node.inputs[::-1])))]
    )
    model = parse("g (float[a] x, float[a] z) => (float[a] y) { y = Add(x, z) }")
    result = FusePass()(ir.from_proto(model))
    assert_same_outputs(model, ir.to_proto(result.model), [feed(model, a=2)])
    (failure,) = result.report.rule_failures
    assert "stopped at 'gelu'" in failure.message
    with pytest.warns(RuntimeWarning, match="stopped at 'gelu'") as caught:
        symdims.optimize(model)
    assert caught[0].filename == __file__
