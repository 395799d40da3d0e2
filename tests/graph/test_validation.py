import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._errors import SymdimsError
from symdims._graph.validation import MAX_NESTING, check, from_proto


def parse(body, functions="", opsets='"": 18, "local": 1'):
    return onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{opsets}]> g (float[n] x, bool c) => (float[n] y) {{ {body} }} {functions}"
    )


def function(name, body):
    return f'<domain: "local", opset_import: ["": 18, "local": 1]> {name} (x, c) => (y) {{ {body} }}'


def branch(output, body, result):
    return f"""{output} = If(c) <then_branch = t () => (float[n] {result}) {{ {body} }},
        else_branch = e () => (float[n] e{output}) {{ e{output} = Neg(x) }}>"""


def nested(depth, call="Neg(x)"):
    names = ["y", *(f"y{i}" for i in range(depth))]
    body = f"{names[-1]} = {call}"
    for i in reversed(range(depth)):
        body = branch(names[i], body, names[i + 1])
    return body


def calls(depth):
    chain = "".join(function(f"F{i}", f"y = local.F{i + 1}(x, c)") for i in range(1, depth))
    return parse("y = local.F1(x, c)", chain + function(f"F{depth}", "y = Neg(x)"))


@pytest.mark.parametrize(
    ("proto", "is_sorted"),
    [
        (parse('a = Clip(x, "", x) y = Neg(a)'), True),
        (parse("y = Neg(a) a = Neg(x)"), False),
        (parse("a = Neg(x) " + branch("y", "b = Neg(a)", "b")), True),
        (parse(branch("y", "b = Neg(a)", "b") + " a = Neg(x)"), False),
        (parse(branch("y", "b = Neg(a) a = Neg(x)", "b")), False),
        (parse("y = local.F(x, c)", function("F", "y = Neg(a) a = Neg(x)")), False),
        (parse("y = local.Mystery(x)", opsets='"local": 1'), True),
        (parse(nested(MAX_NESTING)), True),
        (calls(MAX_NESTING), True),
    ],
)
def test_valid(proto, is_sorted):
    model = from_proto(proto)
    before = ir.to_proto(model).SerializeToString()
    assert check(model) is is_sorted
    assert ir.to_proto(model) == onnx.load_from_string(before)


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (parse("y = Neg(a) a = Relu(b) b = Relu(a)"), "cycle through Relu"),
        (parse("y = Neg(y)"), "cycle through Neg .*'y'"),
        (parse(branch("y", "b = Neg(y)", "b")), "cycle through If"),
        (parse("y = Add(x, ghost)"), "input 'ghost' of Add"),
        (parse(branch("y", "b = Neg(ghost)", "b")), "input 'ghost' of Neg"),
        (parse(branch("a", "b = Neg(x)", "b") + " y = Relu(b)"), "input 'b' of Relu"),
        (parse("a = Neg(x)"), "output 'y' is not defined"),
        (parse("y = Neg(x) y = Neg(x)"), "'y' is redeclared"),
        (parse("y = Neg(x)", function("F", "a = Neg(x)")), "function output 'y'"),
        (parse("y = Neg(x)", function("F", "y = Neg(ghost)")), "input 'ghost'"),
        (parse("y = Neg(x)", function("F", "y = local.G(x, c)") + function("G", "y = local.F(x, c)")), "recursive"),
        (parse("y = Neg(x)", opsets='"local": 1'), "no opset"),
        (parse(nested(MAX_NESTING + 1)), "nested more than"),
        (calls(MAX_NESTING + 1), "nested more than"),
        (parse(nested(12, "local.F(x, c)"), function("F", nested(MAX_NESTING - 12))), "nested more than"),
    ],
)
def test_invalid(proto, cause, caplog):
    with pytest.raises(SymdimsError, match=cause) as raised:
        check(from_proto(proto))
    assert "\n" not in str(raised.value)
    assert not caplog.records


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda proto: proto.training_info.add(), "training_info"),
        (lambda proto: proto.graph.input[0].type.map_type.SetInParent(), "Map types"),
        (lambda proto: proto.graph.input.add(name="x"), "'x' is declared twice"),
    ],
)
def test_what_onnx_ir_cannot_hold(change, cause):
    proto = parse("y = Neg(x)")
    change(proto)
    with pytest.raises(SymdimsError, match=cause):
        check(from_proto(proto))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Reshape(a)", "Reshape .* lacks its input 'shape'"),
        ("y = Slice(a)", "Slice .* lacks its input 'starts'"),
        ('y = Add("", a)', "Add .* lacks its input 'A'"),
        ("y = If(c)", "If .* lacks its attribute '...._branch'"),
        (branch("y", "b = Expand(a)", "b"), "Expand .* lacks its input 'shape'"),
    ],
)
def test_an_incomplete_node_is_refused_before_any_change(body, cause):
    model = from_proto(parse("a = Identity(x) " + body))
    before = ir.to_proto(model)
    with pytest.raises(SymdimsError, match=cause):
        symdims.optimize(model)
    assert ir.to_proto(model) == before


def test_the_default_domain_has_one_spelling():
    assert from_proto(parse("y = Neg(x)", opsets='"ai.onnx": 18')).opset_imports == {"": 18}


def test_a_long_reversed_chain_needs_no_recursion():
    chain = " ".join(f"v{i} = Neg(v{i + 1})" for i in range(2000))
    assert not check(from_proto(parse(f"y = Neg(v0) {chain} v2000 = Neg(x)")))


class FakeTensor:
    """Like PyTorch's class of this name, it has a shape and no values."""

    shape, is_meta = (2,), False

    def __array__(self, *args, **kwargs):
        raise RuntimeError(".numpy() is not supported for tensor subclasses.")


class MetaTensor(FakeTensor):
    is_meta = True


@pytest.mark.parametrize("weight", [FakeTensor(), MetaTensor()], ids=["fake", "meta"])
@pytest.mark.parametrize("function", ["analyze", "infer", "optimize"])
def test_weights_without_values_are_refused_by_name(weight, function):
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> {y=Add(x, w)}'
    model = ir.from_onnx_text(text)
    model.graph.initializers["w"].const_value = ir.Tensor(weight, ir.DataType.FLOAT, name="w")
    with pytest.raises(SymdimsError, match=r"weight 'w' is a fake .*apply_weights before"):
        getattr(symdims, function)(model)
