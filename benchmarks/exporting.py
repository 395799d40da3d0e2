"""Export a model of the transformers library with either of PyTorch's exporters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from benchmarks.feeds import Feed

Axes = Mapping[str, Mapping[int, str]]
Reading = Callable[[Any, Mapping[str, Any]], Any]  # from the first output and the inputs, what is exported in its place

_CACHE = "past_key_values."


def export(model: Any, example: Feed, axes: Axes, target: Path, read: Reading = lambda output, _: output) -> None:
    """`target` is NAME.ts.onnx for TorchScript, else dynamo. `axes` has one entry for all of a cache's inputs."""
    import torch

    names = list(example)
    present = [name.replace(_CACHE, "present.") for name in names if name.startswith(_CACHE)]
    dims = [dict(axes[name.split(".")[0]]) for name in names]
    arguments = ([torch.from_numpy(array) for array in example.values()],)
    module = _with_flat_inputs(model, names, read).eval()
    options: dict[str, Any] = {"input_names": names, "output_names": ["output", *present], "opset_version": 18}
    if target.name.endswith(".ts.onnx"):
        torch.onnx.export(module, arguments, target, dynamo=False, dynamic_axes=dict(zip(names, dims)), **options)
    else:
        program = torch.onnx.export(module, arguments, dynamic_shapes=(dims,), verbose=False, **options)
        assert program is not None
        program.save(target, external_data=False)


def _with_flat_inputs(model: Any, names: list[str], read: Reading) -> Any:
    import torch

    class Flat(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: list[Any]) -> tuple[Any, ...]:
            named = {name: tensor for name, tensor in zip(names, inputs) if not name.startswith(_CACHE)}
            past = inputs[len(named) :]
            if not past:
                return (read(self.model(**named)[0], named),)
            result = self.model(**named, past_key_values=_cache(model.config, past), use_cache=True)
            present = [tensor for layer in result.past_key_values.layers for tensor in (layer.keys, layer.values)]
            return read(result[0], named), *present

    return Flat()


def _cache(config: Any, past: list[Any]) -> Any:
    from transformers import DynamicCache

    cache: Any = DynamicCache(config=config)
    for layer, keys, values in zip(cache.layers, past[::2], past[1::2]):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    return cache
