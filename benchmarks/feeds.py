"""Inputs for each kind of model, and the .npz files that hold them. Equal sizes give equal inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]


def save(path: Path, feeds: Sequence[Feed]) -> None:
    arrays = {f"{index}:{name}": array for index, feed in enumerate(feeds) for name, array in feed.items()}
    np.savez(path, **arrays)


def load(path: Path) -> list[Feed]:
    feeds: dict[str, Feed] = {}
    with np.load(path) as arrays:
        for key in arrays:
            index, name = key.split(":", 1)
            feeds.setdefault(index, {})[name] = arrays[key]
    return list(feeds.values())


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-0.5, 0.5, shape).astype(np.float32)


def ids(batch: int, length: int, low: int = 3, high: int = 100) -> np.ndarray:
    return np.random.default_rng(0).integers(low, high, (batch, length))


def padded_text(batch: int, seq: int) -> Feed:
    """The second row is padded on the right."""
    mask = np.ones((batch, seq), np.int64)
    mask[1:2, max(1, seq * 2 // 3) :] = 0
    return {"input_ids": ids(batch, seq), "attention_mask": mask}


def sentences(batch: int, seq: int) -> Feed:
    return padded_text(batch, seq) | words(batch, seq) | {"token_type_ids": np.zeros((batch, seq), np.int64)}


def ragged(batch: int, seq: int) -> Feed:
    """The lengths fall evenly from `seq` to an eighth of it."""
    return _of_lengths(np.linspace(seq, max(1, seq // 8), batch), seq)


def skewed(batch: int, seq: int) -> Feed:
    """The lengths fall by a constant factor from `seq` to a sixteenth of it, so most rows are short."""
    return _of_lengths(np.geomspace(seq, max(1, seq // 16), batch), seq)


def _of_lengths(lengths: np.ndarray, seq: int) -> Feed:
    mask = np.arange(seq) < lengths.astype(np.int64)[:, None]
    return sentences(len(lengths), seq) | {"attention_mask": mask.astype(np.int64)}


def translation(batch: int, seq: int, target: int) -> Feed:
    return padded_text(batch, seq) | {"decoder_input_ids": ids(batch, target)}


def tokens(batch: int, seq: int, past: int, *, layers: int, heads: int, head_size: int) -> Feed:
    """Return a decoder's step with its cache. The second row is padded on the left."""
    mask = np.ones((batch, past + seq), np.int64)
    mask[1:2, :2] = 0
    positions = np.maximum(mask.cumsum(1) - 1, 0)[:, past:].copy()
    names = [f"past_key_values.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
    cache = {name: noise(batch, heads, past, head_size, seed=seed) for seed, name in enumerate(names)}
    return {"input_ids": ids(batch, seq), "attention_mask": mask, "position_ids": positions} | cache


def smollm2_tokens(batch: int, seq: int, past: int) -> Feed:
    return tokens(batch, seq, past, layers=30, heads=3, head_size=64)


def words(batch: int, seq: int) -> Feed:
    return {"input_ids": ids(batch, seq, 1000, 20000)}


def transcript(batch: int, seq: int) -> Feed:
    """Whisper's decoder reads the encoded 30 seconds beside its tokens."""
    return words(batch, seq) | {"encoder_hidden_states": noise(batch, 1500, 384)}


def frames(batch: int, seq: int) -> Feed:
    return {"frames": noise(batch, 192, seq)}


def phonemes(batch: int, length: int) -> Feed:
    quiet = np.array([0, 1, 0], np.float32)  # no sampling noise, so that runs repeat
    return {"input": ids(batch, length), "input_lengths": np.full(batch, length), "scales": quiet}


def image(batch: int, height: int, width: int, *, name: str = "pixel_values") -> Feed:
    return {name: noise(batch, 3, height, width)}


def waveform(*shape: int) -> Feed:
    return {"input_values": noise(*shape)}


def spectrogram(batch: int) -> Feed:
    """Whisper always takes 30 seconds."""
    return {"input_features": noise(batch, 80, 3000)}


def audio_chunk(batch: int, samples: int, rate: int) -> Feed:
    return {"input": noise(batch, samples), "state": noise(2, batch, 128), "sr": np.array(rate)}
