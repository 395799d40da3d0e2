"""The examples in the README and the manual run, and their links lead somewhere."""

import importlib.util
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from symdims._cli.command import main
from symdims._ops.registry import OPERATORS
from tests.support import TESTDATA

ROOT = TESTDATA.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language, text=""):
    return [pytest.param(page, id=page.name) for page in PAGES if any(text in b for b in blocks(page, language))]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with small models under the names that examples use, in which examples may also register rules."""
    for name, export in {"model": "llama", "smollm2": "llama", "minilm": "bert", "reranker": "bert"}.items():
        shutil.copy(TESTDATA / f"corpus/{export}.ts.onnx", tmp_path / f"{name}.onnx")
    os.symlink(TESTDATA, tmp_path / "testdata")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    records = dict(OPERATORS)
    yield
    OPERATORS.clear()
    OPERATORS.update(records)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, workspace):
    """The blocks of a page build on each other. PyTorch is no dependency, so its example runs where it is installed."""
    namespace = {}
    for block in blocks(page, "python"):
        if "import torch" not in block or importlib.util.find_spec("torch"):
            exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", pages_with("sh", "symdims "))
def test_shell_examples(page, workspace):
    commands = re.findall(r"(?:^|\.venv/bin/)symdims (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    assert commands
    for command in commands:
        assert main(shlex.split(command, comments=True)) == 0, command


@pytest.mark.parametrize("page", pages_with("console"))
def test_shown_output_is_the_real_output(page, workspace, capsys):
    for block in blocks(page, "console"):
        command, _, shown = block.partition("\n")
        assert main(shlex.split(command.removeprefix("$ symdims "))) == 0
        without_rounding = re.compile(r"\d(\.\d+)?e-\d+")
        assert without_rounding.sub("", capsys.readouterr().out).split() == without_rounding.sub("", shown).split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = Path(page.parent, path) if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
