import dataclasses
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import symdims
from symdims._cli import steps
from symdims._report.records import Assumption
from tests.support import TESTDATA, parse, session

LLAMA, GPT2, BERT = (TESTDATA / f"corpus/{name}.ts.onnx" for name in ("llama", "gpt2", "bert"))


def ranges(text):
    return [word for each in text.split() for word in ("--range", each)]


def printed_shapes(out):
    """As trtexec reads them."""
    flags = dict(word.split("=", 1) for word in shlex.split(out.splitlines()[-1]))
    assert list(flags) == ["--minShapes", "--optShapes", "--maxShapes"]
    specs = [[spec.rpartition(":") for spec in text.split(",")] for text in flags.values()]
    return [{name.strip("'"): [*map(int, dims.split("x"))] for name, _, dims in each} for each in specs]


def assert_all_run(path, shapes):
    model = onnx.load(path)
    types = {
        each.name: onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type) for each in model.graph.input
    }
    for each in shapes:
        session(model).run(None, {name: np.ones(each[name], dtype) for name, dtype in types.items()})


def saved(text, names=()):
    model = parse(text)
    for info, name in zip(model.graph.input, names):
        model.graph.node[0].input[list(model.graph.node[0].input).index(info.name)] = info.name = name
    onnx.save(model, "in.onnx")
    return "in.onnx"


@pytest.mark.parametrize("path", [LLAMA, GPT2, TESTDATA / "corpus/llama.dynamo.onnx"], ids=lambda path: path.name)
def test_a_decoder_runs_each_set_of_shapes(run, path):
    status, out, err = run(path, *ranges("batch=1:2:4 seq=1:3:16 past=0:8:48"))
    assert (status, err) == (0, "")
    assert out.splitlines()[:-1] == ["Follows  total=1:11:64, by total == past + seq"]
    shapes = printed_shapes(out)
    assert [each["attention_mask"] for each in shapes] == [[1, 1], [2, 11], [4, 64]]
    assert_all_run(path, shapes)


@pytest.mark.parametrize(
    ("options", "masks", "caches"),
    [
        (ranges("seq=2 past=3 total=5:6:9"), [5, 6, 9], [3, 3, 3]),
        (ranges("seq=2 total=2:6:9"), [2, 6, 9], [0, 4, 7]),
        (["--dim", "seq=1", "--dim", "total=9"], [9, 9, 9], [8, 8, 8]),
        ([*ranges("seq=2 total=2:6:9"), "--assume", "total == past + seq"], [2, 6, 9], [0, 4, 7]),
        ([*ranges("seq=1:2:3 past=3"), "--assume", "total == past + seq + 1"], [5, 6, 7], [3, 3, 3]),
        ([*ranges("cache=1:2:3"), "--dim", "seq=1", "--dim", "past=cache"], [2, 3, 4], [1, 2, 3]),
    ],
)
def test_the_other_options_decide_what_follows(run, options, masks, caches):
    shapes = printed_shapes(run(LLAMA, "--range", "batch=2", *options)[1])
    assert [each["attention_mask"][1] for each in shapes] == masks
    assert [each["past_key_values.0.key"][2] for each in shapes] == caches
    assert_all_run(LLAMA, shapes)


@pytest.mark.parametrize(
    ("graph", "sizes"),
    [
        ('g (float[n] x, float["2*n + 1"] y) => (float[?] z) { z = Concat<axis=0>(x, y) }', [5, 7, 9]),
        ("g (float[n] x, float[m] y) => (float[?] z) { z = Add(x, y) }", [2, 3, 4]),
        ("g (float[n] x, float[m] y) => (float z) { z = MatMul(x, y) }", [2, 3, 4]),
        ("g (float[n,5] x, float[m] y) => (float[n] z) { z = MatMul(x, y) }", [5, 5, 5]),
    ],
)
def test_a_formula_or_a_constraint_ties_a_dim(run, graph, sizes):
    shapes = printed_shapes(run(saved(graph), "--range", "n=2:3:4")[1])
    assert [each["y"] for each in shapes] == [[size] for size in sizes]
    assert_all_run("in.onnx", shapes)


def test_with_an_output_the_shapes_are_those_of_the_result(run):
    status, out, _ = run(BERT, "out.onnx", "--no-verify", "--dim", "batch=2", "--range", "seq=1:8:64", "--report", "r")
    assert status == 0
    assert_all_run("out.onnx", printed_shapes(out))
    text = Path("r").read_text()
    assert [each["shapes"] for each in json.loads(text)["ranges"].values()] == printed_shapes(out)
    assert symdims.Report.from_json(text).nodes_after


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
@pytest.mark.parametrize("name", ["input:0", "[bold]a b", '$HOME:"x"!', ":smile:", "x" * 200])
def test_a_shell_passes_the_line_on_as_trtexec_wants_it(run, name):
    path = saved("g (float[n,3] x, float s) => (float[n,3] y) { y = Mul(x, s) }", [name])
    (line,) = run(path, "--range", "n=1:2:3", "-q")[1].splitlines()
    words = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True, check=True).stdout
    spelled = f"'{name}'" if ":" in name else name
    assert words.splitlines() == [f"--{p}Shapes={spelled}:{n}x3" for n, p in enumerate(("min", "opt", "max"), 1)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([LLAMA, *ranges("batch=1")], "add --range seq=LEAST:USUAL:MOST --range past=LEAST:USUAL:MOST\n"),
        ([GPT2, *ranges("batch=1 seq=4")], "add --range past=LEAST:USUAL:MOST\n"),
        ([TESTDATA / "corpus/d_fine.ts.onnx", *ranges("batch=1 height=32")], "add --range width="),
        ([BERT, *ranges("batch=1 seq=1:8:65")], "most sizes of --range, at batch=1, seq=65: it needs seq <= 64; "),
        ([GPT2, *ranges("batch=1 seq=1:1:8 past=0:1:60")], "sizes are past=56 (below) or seq=4 (below)"),
        ([LLAMA, *ranges("batch=0:1:1 seq=1 past=0")], "size is batch=1 (above)"),
        ([LLAMA, *ranges("batch=1 seq=1:4:4 total=4"), "--assume", "total == past + seq"], "'past' is 3:0:0"),
        ([BERT, *ranges("batch=1:2:3 seq=1"), "--dim", "batch=2"], "--dim pins it to 2"),
        ([BERT, *ranges("rows=1:2:3")], "the input dims are 'batch', 'seq'"),
        ([BERT, *ranges("batch=1:2")], "such as batch=1:8:32"),
        ([BERT, *ranges("batch=-1:2:3")], "such as batch=1:8:32"),
        ([BERT, *ranges("batch=1:32:8")], "least <= usual <= most"),
        ([BERT, *ranges("batch=1 batch=2")], "two ranges"),
    ],
)
def test_a_bad_range_is_refused_and_nothing_is_written(run, tmp_path, arguments, cause):
    status, out, err = run(*arguments, "out.onnx")
    assert (status, out) == (2, "")
    assert cause in err
    assert not list(tmp_path.iterdir())


def test_a_range_must_keep_to_what_the_result_assumes(run, tmp_path, monkeypatch):
    rewritten = steps.rewritten

    def assuming(*args):
        model, report = rewritten(*args)
        return model, dataclasses.replace(report, assumptions=(Assumption("n >= 1", "nonempty", None),))

    monkeypatch.setattr(steps, "rewritten", assuming)
    path = saved("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    status, _, err = run(path, "out.onnx", "--no-verify", "--range", "n=0:1:2")
    assert (status, "assumes n >= 1" in err, (tmp_path / "out.onnx").exists()) == (2, True, False)
    assert run(path, "out.onnx", "--no-verify", "--range", "n=1:1:2")[0] == 0


def test_inputs_that_trtexec_cannot_take(run):
    path = saved("g (float[n] x) => (float[n] y) { y = Neg(x) }", ["a,b"])
    assert "rename the input" in run(path, "--range", "n=1")[2]
    path = saved("g (float[n] x, float[] s) => (float[] y) { y = Mul(x, s) }")
    assert "input 's'" in run(path, "--range", "n=1")[2]


def test_each_model_of_a_folder_gets_its_own_line(run, tmp_path):
    (tmp_path / "in").mkdir()
    for path in (BERT, GPT2):
        shutil.copy(path, "in")
    status, out, _ = run("in", "-q", *ranges("batch=1:2:3 seq=1:2:3 past=0:1:2"))
    lines = out.splitlines()
    assert (status, lines[::2]) == (0, [BERT.name, GPT2.name])
    for path, line in zip((BERT, GPT2), lines[1::2]):
        assert_all_run(path, printed_shapes(line))
    assert "gpt2.ts.onnx: every free dim needs" in run("in", "out", *ranges("batch=1 seq=1"))[2]
    assert "none of the models" in run("in", "out", *ranges("rows=1"))[2]
    assert not (tmp_path / "out").exists()


def test_a_static_result_gets_no_shapes_but_its_dynamic_original_does(run):
    path = saved("g (float[n] x) => (float[n] y) { y = Neg(x) }")
    pinned = ["--dim", "n=2", "--range", "n=2"]
    assert printed_shapes(run(path, *pinned)[1]) == [{"x": [2]}] * 3
    assert run(path, "out.onnx", "--no-verify", "-q", *pinned) == (0, "", "")
    assert "trtexec takes no shapes" in run(path, "out.onnx", "--no-verify", *pinned)[1]
    assert "trtexec takes no shapes" in run("out.onnx", "--range", "n=2")[2]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 23, reason="needs the standard Attention")
def test_only_a_standard_attention_is_made_decomposable(run):
    sizes = ["-q", *ranges("batch=1:2:3 seq=1:2:3")]
    standard = ["--no-verify", "--target", "onnx", "--opset", "23"]
    for arguments, expected in ([BERT], False), ([BERT, "a.onnx", *standard], True), (["a.onnx"], True):
        words = shlex.split(run(*arguments, *sizes)[1])
        assert (words[3:] == ["--decomposableAttentions=*"]) == expected
    assert "decomposable" not in run(BERT, "b.onnx", "--no-verify", *sizes)[1]
