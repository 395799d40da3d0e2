"""An explanation names the nodes that gave a size."""

import pytest

import symdims
from tests.sizes.test_constraints import PYRAMID
from tests.support import load, parse


def test_explain_lists_only_the_nodes_that_change_a_size():
    text = symdims.analyze(parse(PYRAMID % "Add", w=(1, 1, 3))).explain("y")
    assert text.splitlines() == [
        "y (from Add y) is [1, 1, 2*((h + 7)//8)]",
        "  h: axis 2 of input x",
        "  (h + 3)//4: Conv fine",
        "  (h + 7)//8: Conv coarse",
        "  2*((h + 7)//8): Resize up",
        "  Add y demands that h % 8 == 0 or h % 8 >= 5 or h <= 4",
    ]


def test_explain_keeps_each_chain_together_and_leaves_out_shape_arithmetic():
    model = parse("""g (float[h,w] x) => (float[?] y) <int64[2] two = {2, 2}, int64[1] flat = {-1}> {
        s = Shape(x) half = Div(s, two) pads = Concat<axis=0>(half, half) p = Pad(x, pads) y = Reshape(p, flat) }""")
    causes = [line.split(": ")[1] for line in symdims.analyze(model).explain("y").splitlines()[1:]]
    assert causes[:4] == ["axis 0 of input x", "Pad p", "axis 1 of input x", "Pad p"]
    assert len(causes) == 5 and causes[4].startswith("Reshape y, from ")


def test_explain_takes_the_node_that_a_constraint_names():
    analysis = symdims.analyze(load("corpus/bert.ts"))
    text = analysis.explain(analysis.violations({"batch": 1, "seq": 65})[0].node.name)
    assert ": [1, Min(seq, 64), 64]" in text and "so the model needs seq <= 64" in text


@pytest.mark.parametrize(
    ("case", "name", "phrase"),
    [
        ("nonzero_counts_are_distinct", "nonzero_1", "NonZero neg, where it depends on data"),
        ("core_two_names_proved_by_ops", "m", "because Concat cat demands that m == n"),
        ("squeeze_without_axes_rank_varies", "q", "lost at Squeeze q"),
        ("core_two_names_value_info_alias", "s27", "s27 is the same as seq\n  because the model gives that name to"),
        ("slice_table_by_seq_is_clamped", "seq", "seq is an input dim"),
    ],
)
def test_explain_gives_the_cause(case, name, phrase):
    assert phrase in symdims.analyze(load(f"cases/{case}")).explain(name)


def test_explain_takes_a_name_that_a_screen_has_cut_short():
    analysis = symdims.analyze(load("corpus/bert.ts"))
    text = analysis.explain(".../layer.1/attention/self/query/MatMul")
    assert text.startswith("MatMul /model/encoder/layer.1/attention/self/query/MatMul\n")
    with pytest.raises(symdims.SymdimsError, match="did you mean"):
        analysis.explain(".../attention/self/query/MatMul")  # Both layers have one.


def test_explain_suggests_a_name():
    with pytest.raises(symdims.SymdimsError, match="did you mean 'batch'"):
        symdims.analyze(load("corpus/bert.ts")).explain("bacth")
