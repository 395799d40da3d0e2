"""The files in testdata/formats were written when their format was the newest. Each must open whole."""

import json

import onnx
import pytest

import symdims
from tests.support import TESTDATA, load


def stored(model):
    return json.loads({entry.key: entry.value for entry in model.metadata_props}["symdims"])


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_model_metadata_opens_whole(version):
    model = onnx.load(TESTDATA / f"formats/metadata-{version}.onnx")
    assert stored(model)["format"] == version
    again = stored(symdims.infer(model, plain_names=bool(stored(model)["formulas"])))
    assert again == {"changes": [], "folded_bytes": 0} | stored(model) | {"format": 4}


def test_a_recorded_change_is_verified():
    assert symdims.verify(load("formats/source"), load("formats/metadata-3"))
    assert symdims.verify(load("formats/stream-source"), load("formats/metadata-4"))


@pytest.mark.parametrize("name", ["report-1", "folder-report-1"])
def test_a_report_opens_whole(name):
    old = json.loads((TESTDATA / f"formats/{name}.json").read_text())
    if "folder_format" in old:
        old = old["models"]["model.onnx"]["report"]
    new = json.loads(symdims.Report.from_json(json.dumps(old)).to_json())

    def holds(after, before):
        if isinstance(before, dict):
            return all(holds(after[key], value) for key, value in before.items() if key != "format")
        return len(after) == len(before) and all(map(holds, after, before)) if type(before) is list else after == before

    assert old["near_misses"]
    assert holds(new, old)
