"""Each layer imports only from those before it."""

import ast
from pathlib import Path

import pytest

import symdims

PACKAGE = Path(symdims.__file__).parent
LAYERS = [
    {"_errors", "_progress", "_version"},
    {"_algebra", "_graph", "_ort.child"},
    {"_transforms.records"},  # What a transform must give is stated apart from the code that applies it.
    {"_inference.table", "_inference.facts"},
    {"_inference.scope", "_sizes.solver"},
    {"_ops", "_sizes.valid_sizes"},
    {"_ort.targets"},
    {"_inference", "_files"},
    {"_rewriter", "_cost", "_report.records"},
    {"_ort", "_sizes"},
    {"_simplify", "fusions"},
    {"_transforms"},
    {"_report"},
    {"_pipeline"},
    {"_options", "_streaming"},
    {"passes", "_verify"},
    {"_benchmark"},
    {"_analysis"},
    {"_api"},
    {"_cli", "plugin"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))


def imports(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    two = ".".join(path[:2])
    return two if two in LEVEL else path[0]


def test_imports_point_one_way():
    upward = set()
    for module in MODULES:
        own = layer_of(module.with_suffix("").parts)
        for path in imports(module):
            if path[0] == "symdims" and layer_of(path[1:]) != own:
                if LEVEL[layer_of(path[1:])] >= LEVEL[own]:
                    upward.add(f"{module} imports {'.'.join(path[:-1])}")
    assert not upward, "\n".join(sorted(upward))


def test_the_algebra_knows_nothing_of_onnx():
    used = {path[0] for module in MODULES if module.parts[0] == "_algebra" for path in imports(module)}
    assert "symdims" in used
    assert not any(name.startswith("onnx") for name in used)


def test_nothing_private_of_onnxscript_or_onnx_ir_is_imported():
    foreign = [path for module in MODULES for path in imports(module) if path[0].startswith("onnx")]
    assert foreign
    assert not [path for path in foreign if any(part.startswith("_") for part in path)]


@pytest.mark.parametrize("module", [symdims, symdims.passes, symdims.plugin])
def test_every_public_name_is_documented(module):
    manual = "".join(path.read_text() for path in (Path(__file__).parent.parent / "docs").glob("*.md"))
    assert not [name for name in module.__all__ if name not in manual]
