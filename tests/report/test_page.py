"""A browser drives the page. ONNX Runtime says which shapes and failures it must show."""

import itertools
import re
import shutil

import numpy as np
import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

from symdims._algebra.expr import broadcast, maximum, minimum, substitute, symbol
from symdims._analysis import Analysis
from symdims._cli.command import main
from symdims._report.page.formulas import FormulaTable
from symdims._report.records import Fit
from tests.support import TESTDATA, computed_tensors, feed, parse, session

LLAMA = TESTDATA / "corpus/llama.ts.onnx"
MARKUP = "</script><img src=x onerror=alert(1)><!--{{7*7}}'\"&amp;"
POOL_AND_JOIN = """g (float[n,1,h,w] x) => (float[?,?,?,?] y) {
    [pool] small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
    scales = Constant<value = float[4] {1,1,2,2}>()
    [up] large = Resize(small, , scales)
    [join] joined = Concat<axis=1>(x, large)
    [act] y = Relu(joined)
}"""
OPEN_ALL = """() => {
    const closed = () => document.querySelectorAll(".flow :is(details:not([open]) > summary, button:not([hidden]))");
    while (closed().length) closed().forEach((each) => each.click());
}"""
READ_SHAPES = """(shapes) => shapes.map((shape) => [
    shape.dataset.value, shape.querySelector(".sizes").textContent || shape.children[1].textContent,
])"""


@pytest.fixture(scope="module")
def browser():
    found = list(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])))
    if not found:
        pytest.skip("the page is tested in Chromium, and none is on the path")
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=found[0], args=["--disable-gpu", "--disable-quic"])
        yield launched.new_context()
        launched.close()


@pytest.fixture
def show(browser, tmp_path, monkeypatch):
    """Run the command, and open its page. No page may raise, open a dialog or load anything."""
    monkeypatch.chdir(tmp_path)
    page = browser.new_page()
    troubles = []
    for event in "pageerror", "dialog", "console":
        page.on(event, lambda trouble: troubles.append(trouble))
    address = (tmp_path / "page.html").as_uri()
    page.on("request", lambda request: request.url == address or troubles.append(request.url))

    def show(model, *args, status=0):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, "in.onnx")
            model = "in.onnx"
        assert main([str(model), *args, "--report", "page.html"]) == status
        page.goto(address)
        page.wait_for_selector(".ports")
        return page

    yield show
    page.close()
    assert not troubles


def enter(page, **sizes):
    for name, size in sizes.items():
        page.locator(f"input[name={name}]").fill(str(size))


def shapes_on(page):
    return page.locator(".shape").evaluate_all(READ_SHAPES)


def test_a_new_size_gives_the_shapes_of_onnx_runtime_before_and_after(show):
    page = show(LLAMA, "out.onnx")
    expect(page.locator(".verdict")).to_contain_text("verified")
    expect(page.locator(".repeat > summary .label")).to_have_text("layers×2")  # noqa: RUF001
    page.evaluate(OPEN_ALL)
    sizes = {"batch": 3, "seq": 5, "past": 4, "total": 9}
    enter(page, **sizes)

    original = onnx.load(LLAMA)
    inputs = feed(original, **sizes)
    (before,) = computed_tensors(original, [inputs])
    (after,) = computed_tensors(onnx.load("out.onnx"), [inputs])
    real = {**inputs, **after, **before}
    compared = set()
    for name, text in shapes_on(page):
        if name in real:
            assert text == str(list(real[name].shape)), name
            compared.add(name)
    for model in original, onnx.load("out.onnx"):
        assert compared >= {node.output[0] for node in model.graph.node if node.op_type != "Constant"}


def test_a_bad_size_marks_the_node_that_fails_and_offers_good_ones(show):
    model = parse(POOL_AND_JOIN)
    with pytest.raises(Exception, match="Name:'join'"):
        session(model).run(None, feed(model, n=1, h=7, w=4))
    page = show(model)
    enter(page, n=1, h=7, w=4)
    answer = page.get_by_role("status")
    expect(answer).to_contain_text("h % 2 == 0")
    assert not page.locator(".sizes:not(:empty)").count()
    answer.get_by_role("button", name="Concat join").press("Enter")
    expect(page.locator(".node > .failing .name")).to_have_text("join")
    expect(page.locator(".node > .failing")).to_be_focused()

    answer.get_by_role("button", name="h = 8").click()
    (y,) = session(model).run(None, feed(model, n=1, h=8, w=4))
    assert dict(shapes_on(page))["y"] == str(list(y.shape))
    assert not page.locator(".failing").count()

    for text in "", "-2", "2.5", "1,5", "2*4":
        enter(page, h=text)
        expect(answer).to_contain_text("h needs a whole number")
    enter(page, h=" 1,024 ")
    assert dict(shapes_on(page))["y"] == "[1, 2, 1024, 4]"


def test_the_page_opens_at_the_sizes_of_an_input_that_fails(show):
    model = parse(POOL_AND_JOIN)
    np.savez("frame.npz", **feed(model, n=1, h=6, w=5))
    page = show(model, "--inputs", "frame.npz", status=2)
    expect(page.locator("input[name=w]")).to_have_value("5")
    expect(page.get_by_role("status")).to_contain_text("Concat join")
    expect(page.get_by_role("list", name="Fusions")).to_contain_text("would turn")  # Nothing was optimized.


def test_names_stay_text(show):
    model = parse("g (float[n,4] x) => (float[n,4] y) { a = MatMul(x, w) y = Relu(a) }", w=(4, 4))
    matmul, relu = model.graph.node
    matmul.name = f"/{MARKUP}/MatMul"
    relu.name = "/__proto__/constructor"
    model.graph.input[0].name = matmul.input[0] = MARKUP
    for port in *model.graph.input, *model.graph.output:
        port.type.tensor_type.shape.dim[0].dim_param = "<img src=x>"
    onnx.save(model, "<img src=x>.onnx")
    page = show("<img src=x>.onnx", "--assume", "<img src=x> >= 1")
    page.evaluate(OPEN_ALL)
    expect(page.locator("h1")).to_have_text("<img src=x>.onnx")
    expect(page.locator(".ports .name").first).to_have_text(MARKUP)
    page.get_by_label("<img src=x>").fill("7")
    assert dict(shapes_on(page))["y"] == "[7, 4]"
    page.get_by_role("searchbox").fill("onerror")
    expect(page.locator(".matches .name")).to_have_text([matmul.name])
    assert not page.locator("img").count()
    assert page.locator("script").count() == 1


def test_layers_without_names_are_folded_and_share_the_work(show):
    body = "".join(f"a{i} = MatMul(x{i}, up) b{i} = Relu(a{i}) x{i + 1} = MatMul(b{i}, down) " for i in range(5))
    text = f"g (float[n,4] x0) => (float[n,80] y) {{ {body} y = MatMul(x5, head) }}"
    page = show(parse(text, up=(4, 6), down=(6, 4), head=(4, 80)))
    enter(page, n=1000)
    expect(page.locator("[data-cost=macs]")).to_have_text("560k")  # 10*24 + 320 for each row
    expect(page.locator(".label")).to_have_text([re.compile(r"layer.5"), "MatMul"])
    expect(page.locator(".percent")).to_have_text(["43%", "57%"])


def test_a_tied_dim_follows_until_it_is_given(show):
    text = """g (float[a] x, float[b] w, float[c,2] z) => (float[?,?] y) {
        j = Concat<axis=0>(x, w)
        last = Constant<value = int64[1] {1}>()
        u = Unsqueeze(j, last)
        [join] y = Concat<axis=1>(u, z)
    }"""
    page = show(parse(text))
    enter(page, a=3, b=4)
    assert dict(shapes_on(page))["y"] == "[7, 3]"
    enter(page, c=8)
    expect(page.get_by_role("status")).to_contain_text("Concat join")


def test_a_folder_has_all_its_models_and_its_failures(show, tmp_path):
    (tmp_path / "in").mkdir()
    onnx.save(parse(POOL_AND_JOIN), "in/a.onnx")
    shutil.copy(TESTDATA / "corpus/loop.ts.onnx", "in/b.onnx")
    (tmp_path / "in/c.onnx").write_text("no model")
    page = show("in", status=1)
    page.get_by_role("link", name="b.onnx").click()
    expect(page.locator("h1:visible")).to_have_text("b.onnx")
    expect(page.locator(".control > summary:visible").first).to_contain_text("Loop")
    page.get_by_role("link", name="c.onnx").click()
    expect(page.locator(".notice:visible")).to_contain_text("c.onnx")
    assert str(tmp_path) not in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_formulas_are_evaluated_exactly(show):
    a, b = symbol("a"), symbol("b")
    dims = [(a - 5 * b) // 3, (a - 7) // (b - 2), 2**62 * a * a + 1, minimum(a, b) - maximum(a, 3), broadcast(a, b)]
    table = FormulaTable()
    indices = list(map(table.index, dims))
    page = show(parse(POOL_AND_JOIN))
    script = """([entries, indices, a, b]) => {
        const evaluation = new Evaluation(entries, new Map([["a", BigInt(a)], ["b", BigInt(b)]]));
        return indices.map((index) => String(evaluation.value(index)));
    }"""
    for x, y in itertools.product([0, 1, 4, 2**53 + 1], [0, 1, 4]):
        expected = [str(substitute(dim, {"a": x, "b": y})) for dim in dims]
        assert page.evaluate(script, [table.entries, indices, str(x), str(y)]) == expected


def test_the_answer_to_fit_is_a_page_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Analysis, "_fit", lambda *_: Fit("n", 77, {"n": 77}, 10**9, 10**8, None))
    onnx.save(parse(POOL_AND_JOIN), "in.onnx")
    assert main(["in.onnx", "--fit", "1GB", "--report", "page.html"]) == 0
    assert "fits in 1 GB (extrapolated): n=77</li>" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_only_an_earlier_page_is_replaced(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse(POOL_AND_JOIN), "in.onnx")
    assert main(["in.onnx", "--report", "page.html"]) == 0
    assert main(["in.onnx", "--report", "page.html"]) == 0
    (tmp_path / "mine.html").write_text("<!DOCTYPE html><p>mine")
    assert main(["in.onnx", "--report", "mine.html"]) == 2
    assert (tmp_path / "mine.html").read_text() == "<!DOCTYPE html><p>mine"
    assert main(["in.onnx", "new.html"]) == 2
    assert "write --report new.html" in capsys.readouterr().err
