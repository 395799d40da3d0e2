"""A case is a model with its feeds and the calls of symdims to try on it. Files keep it as the patterns change."""

import json
from dataclasses import dataclass, field, fields

import numpy as np
import onnx


@dataclass
class Case:
    model: onnx.ModelProto  # what symdims is given
    source: onnx.ModelProto  # what gives the expected outputs: the model itself, or what it is an export of
    feeds: list
    sizes: list  # for each feed, the size of each dim
    idle: list  # for each feed, whether an If around the whole model gives constants
    dtype: str
    data: list  # the inputs that hold ordinary numbers, and no mask, index or constant
    size_tests: list  # the outputs that only tell whether a size is 0
    about: str
    calls: list = field(default_factory=list)  # pairs of an entry point's name and its options
    padding: dict = field(default_factory=dict)  # for each mask, its value at a padded position; None for either


NOTES = [each.name for each in fields(Case) if each.name not in ("model", "source", "feeds")]


def case_of(g, about):
    """Return the case of a graph under construction, without calls."""
    model = g.model()
    feeds = g.feeds()
    sizes = [g.sizes(index) for index in range(len(feeds))]
    idle = [bool(g.is_idle(*pair)) for pair in zip(sizes, feeds)]
    data = [name for name, x in g.inputs.items() if np.dtype(x.dtype).kind == "f" and not x.draw]
    padding = {name: value for name, value in g.padding.items() if name in g.inputs}
    return Case(
        model, model, feeds, sizes, idle, np.dtype(g.dtype).name, data, sorted(g.size_tests), about, [], padding
    )


def save_case(case, folder, name):
    """Write NAME.onnx, whose doc string holds the notes, NAME.npz and, for an export, NAME.source.onnx."""
    folder.mkdir(parents=True, exist_ok=True)
    noted = onnx.ModelProto()
    noted.CopyFrom(case.model)
    noted.doc_string = json.dumps({key: getattr(case, key) for key in NOTES})
    onnx.save(noted, folder / f"{name}.onnx")
    if case.source != case.model:
        onnx.save(case.source, folder / f"{name}.source.onnx")
    arrays = {f"{index}:{key}": array for index, feed in enumerate(case.feeds) for key, array in feed.items()}
    np.savez_compressed(folder / f"{name}.npz", **arrays)


def load_case(folder, name):
    model = onnx.load(folder / f"{name}.onnx")
    notes = json.loads(model.doc_string)
    model.ClearField("doc_string")
    source = model
    if (folder / f"{name}.source.onnx").exists():
        source = onnx.load(folder / f"{name}.source.onnx")
    feeds = [{} for _ in notes["sizes"]]
    with np.load(folder / f"{name}.npz") as arrays:
        for key, array in arrays.items():
            index, input_name = key.split(":", 1)
            feeds[int(index)][input_name] = array
    for _, options in notes["calls"]:
        for input_name, axes in options.get("dynamic_axes", {}).items():
            options["dynamic_axes"][input_name] = {int(axis): dim for axis, dim in axes.items()}  # JSON's keys are text
    return Case(model, source, feeds, **notes)


def case_names(folder):
    return sorted(path.stem for path in folder.glob("*.npz"))
