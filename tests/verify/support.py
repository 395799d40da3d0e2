import numpy as np

from tests.support import parse


def unary(body, output="float[?,?,8]", **weights):
    return parse(f"g (float[batch,seq,8] x) => ({output} y) {{ {body} }}", **weights)


def scalars(**numbers):
    return {name: np.float32(number) for name, number in numbers.items()}


def said(result):
    return "; ".join([result.message, *result.details])


def assert_mismatch(result, *words):
    assert result.status == "mismatch" and not result, result
    assert all(word in result.message for word in words), result
    assert len(result.sizes) == 1


def reordered(tail, output="float[?,?,?]", width=4096, **weights):
    """Two models that differ only in rounding. Both have a tensor `p`, but not the same one."""
    head = f"g (float[batch,seq,64] x) => ({output} y)"
    starts = "p = MatMul(x, a) h = MatMul(p, b)", "p = MatMul(a, b) h = MatMul(x, p)"
    return [parse(f"{head} {{ {start} {tail} }}", a=(64, 64), b=(64, width), **weights) for start in starts]


def added_by(model, **rules):
    """Name the node of each tensor as a rewrite names those that it adds."""
    graphs = [model.graph]
    while graphs:
        for number, node in enumerate(graphs.pop().node):
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            if node.output[0] in rules:
                node.name = f"symdims/{rules[node.output[0]]}/{node.op_type}_{number}"
    return model
