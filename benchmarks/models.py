"""The models of the benchmark, made once and kept in the cache folder."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnx

from benchmarks import architectures, feeds, published
from benchmarks.isolation import Failure, isolated
from benchmarks.recipes import Recipe

_DATA = Path(__file__).resolve().parent.parent / "testdata"
_STORED = {
    "tested": {path.stem: path for path in sorted(_DATA.glob("corpus/*.onnx"))},
    "exporters": {path.stem: path for path in sorted(_DATA.glob("exporters/*.onnx"))},
}
_RECIPES = {
    "other": architectures.RECIPES,
    "published": published.RECIPES,
    "partly read": published.PARTLY_READ,
    "speech and vision": published.SPEECH_AND_VISION,
    "stateless": published.STATELESS,
    "fixed": architectures.FIXED,
}


@dataclass(frozen=True)
class Model:
    group: str
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    def load(self) -> onnx.ModelProto:
        return onnx.load(self.path)

    def feeds(self) -> list[feeds.Feed]:
        return feeds.load(self.path.with_suffix(".npz"))


def names(*groups: str) -> list[str]:
    """Return the models of these groups, or of all."""
    members: dict[str, Collection[str]] = {**_STORED, **_RECIPES}
    return [name for group in groups or members for name in members[group]]


def collect(wanted: Collection[str], folder: Path, skip: Callable[[str, str], None]) -> Iterator[Model]:
    """Make the models that `folder` lacks. `skip` hears the name of each that cannot be made, and why."""
    for group, paths in _STORED.items():
        yield from (Model(group, path) for name, path in paths.items() if name in wanted)
    folder.mkdir(parents=True, exist_ok=True)
    for group, recipes in _RECIPES.items():
        for name in filter(wanted.__contains__, recipes):
            path = folder / f"{name}.onnx"
            try:
                _make(recipes[name], path)
            except Failure as failure:
                skip(name, str(failure))
            else:
                yield Model(group, path)


def _make(recipe: Recipe, path: Path) -> None:
    feeds_path = path.with_suffix(".npz")
    if path.exists() and feeds_path.exists():  # the feeds are written last, so the model is whole
        return
    if missing := [module for module in recipe.needs if not find_spec(module)]:
        raise Failure(f"needs {' and '.join(missing)}")
    print(f"making {path}", flush=True)
    isolated(partial(recipe.write, path))
    feeds.save(feeds_path, [recipe.feed(*size) for size in recipe.sizes])
