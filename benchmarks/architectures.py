"""Tiny exports, with random weights, of architectures that the tests do not hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import feeds
from benchmarks.exporting import Axes, export
from benchmarks.recipes import DECODER_AXES, DECODER_SIZES, EXPORTERS, TEXT_AXES, TEXT_SIZES, Recipe


@dataclass(frozen=True)
class _Inputs:
    feed: Callable[..., feeds.Feed]
    axes: Axes
    example: tuple[int, ...]
    sizes: Sequence[tuple[int, ...]]


class _Tiny:
    def __init__(self, model_type: str, inputs: _Inputs, **config: Any) -> None:
        self.model_type, self.inputs, self.config = model_type, inputs, config

    def dynamic(self) -> Recipe:
        inputs = self.inputs
        return Recipe(partial(self._write, inputs.example, inputs.axes), inputs.feed, inputs.sizes, EXPORTERS)

    def fixed(self) -> Recipe:
        """Return the recipe for an export at batch 1, with feeds at other batches too."""
        sizes = [(batch, *self.inputs.example[1:]) for batch in (1, 2, 3)]
        axes: Axes = {name: {} for name in self.inputs.axes}
        return Recipe(partial(self._write, sizes[0], axes), self.inputs.feed, sizes, EXPORTERS)

    def _write(self, size: tuple[int, ...], axes: Axes, target: Path) -> None:
        import torch
        from transformers import AutoConfig, AutoModel

        torch.manual_seed(0)
        model = AutoModel.from_config(AutoConfig.for_model(self.model_type, **self.config))
        for parameter in model.parameters():  # zero biases and even attention would hide a wrong rewrite
            parameter.data += 0.1 * torch.randn_like(parameter)
        export(model, self.inputs.feed(*size), axes, target)


_TEXT = _Inputs(feeds.padded_text, TEXT_AXES, (2, 9), TEXT_SIZES)
_TRANSLATION = _Inputs(
    feeds.translation,
    TEXT_AXES | {"decoder_input_ids": {0: "batch", 1: "target"}},
    (2, 9, 5),
    [(1, 7, 3), (3, 7, 4), (2, 13, 6), (1, 2, 2)],
)
_DECODER = _Inputs(partial(feeds.tokens, layers=2, heads=2, head_size=16), DECODER_AXES, (2, 5, 7), DECODER_SIZES)
_IMAGE = _Inputs(
    feeds.image,
    {"pixel_values": {0: "batch", 2: "height", 3: "width"}},
    (2, 64, 96),
    [(1, 64, 96), (3, 64, 96), (2, 97, 70), (2, 128, 161)],
)
_SQUARE = _Inputs(feeds.image, {"pixel_values": {0: "batch"}}, (2, 32, 32), [(1, 32, 32), (3, 32, 32), (5, 32, 32)])
_WAVE = _Inputs(feeds.waveform, {"input_values": {0: "batch", 1: "samples"}}, (2, 800), [(1, 640), (3, 640), (2, 1013)])
_MELS = _Inputs(feeds.waveform, {"input_values": {0: "batch"}}, (2, 64, 32), [(1, 64, 32), (3, 64, 32), (5, 64, 32)])

_LAYERS: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_ENCODER = _LAYERS | {"intermediate_size": 128}
_WORDS: dict[str, Any] = {"vocab_size": 100, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_BART: dict[str, Any] = {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}
_STAGES: dict[str, Any] = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}

_MODELS = {
    "albert.ts": _Tiny("albert", _TEXT, **_ENCODER, **_WORDS, embedding_size=32),
    "roberta.dynamo": _Tiny("roberta", _TEXT, **_ENCODER, **_WORDS),
    "modernbert.dynamo": _Tiny("modernbert", _TEXT, **_ENCODER, **_WORDS, local_attention=8),
    "bart.ts": _Tiny("bart", _TRANSLATION, **_BART, **_WORDS, d_model=64, use_cache=False),
    "qwen2.dynamo": _Tiny("qwen2", _DECODER, **_ENCODER, **_WORDS, num_key_value_heads=2),
    "gpt_neox.ts": _Tiny("gpt_neox", _TEXT, **_ENCODER, **_WORDS, use_cache=False),
    "clip.ts": _Tiny("clip_vision_model", _SQUARE, **_ENCODER, image_size=32, patch_size=8),
    "dinov2.dynamo": _Tiny("dinov2", _SQUARE, **_LAYERS, image_size=32, patch_size=8),
    "segformer.ts": _Tiny("segformer", _IMAGE, **_STAGES, num_attention_heads=[1, 2, 3, 4]),
    "convnext.dynamo": _Tiny("convnext", _IMAGE, **_STAGES),
    "hubert.ts": _Tiny("hubert", _WAVE, **_ENCODER, conv_dim=[16] * 7, num_conv_pos_embeddings=16),
    "ast.dynamo": _Tiny("audio-spectrogram-transformer", _MELS, **_ENCODER, max_length=64, num_mel_bins=32),
}
RECIPES = {name: tiny.dynamic() for name, tiny in _MODELS.items()}
FIXED = {f"fixed-{name}": tiny.fixed() for name, tiny in _MODELS.items()}
