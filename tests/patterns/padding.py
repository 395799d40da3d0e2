"""Encoders on padded batches, which `pack` rewrites."""

import numpy as np

from tests.patterns.builder import END, pattern

WIDTH = 8
LOWERED = -1e4  # what a head adds to its logits at padded positions


def padding_mask(padding):
    """Each row is padded on the right, on the left, with holes, wholly or not at all."""

    def draw(rng, shape):
        is_real = rng.random(shape) < rng.choice([0, 0.6, 0.6, 0.6, 1], [*shape[:-1], 1])
        for row in is_real.reshape(-1, shape[-1]) if is_real.size else ():
            row[:] = [row, np.sort(row), np.sort(row)[::-1]][rng.integers(3)]
        return is_real != padding

    return draw


def key_bias(g, real):
    low = g.mostly(g.pick(-1e4, float(np.finfo(g.dtype).min)), -5.0)
    bias = (1.0 - real) * low if g.chance(0.6) else g.Where(g.cast(real, bool), 0.0, low)
    return g.Unsqueeze(bias, axes=g.mostly([1, 2], [1, 3]))


def self_attention(g, x, bias):
    projections = [g.Reshape(x @ g.weight(WIDTH, WIDTH), [0, 0, 2, WIDTH // 2]) for _ in "qkv"]
    q, v = (g.Transpose(each, perm=[0, 2, 1, 3]) for each in projections[::2])
    k = g.Transpose(projections[1], perm=[0, 2, 3, 1])
    mixed = g.Softmax(q @ k * 0.25 + bias, axis=3) @ v
    return g.Reshape(g.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH]) @ g.weight(WIDTH, WIDTH)


def along_tokens(g, x, real):
    """These read padded positions, unless the mask has made them 0."""
    x = x * g.Unsqueeze(real, axes=[2]) if g.chance(0.5) else x
    return g.pick(
        lambda: g.CumSum(x, 1),
        lambda: x - g.ReduceMean(x, axes=[1]),
        lambda: g.cut(x, -1, -END, axis=1, step=-1),
    )()


def head(g, hidden, real):
    column = g.Unsqueeze(real, axes=[2])
    return g.pick(
        lambda: hidden,
        lambda: g.Gather(hidden, g.pick(0, -1), axis=1) @ g.weight(WIDTH, 2),
        lambda: g.cut(hidden, *g.pick((0, 1), (-1, END), (1, END)), axis=1),
        lambda: g.ReduceSum(hidden * column, axes=[1]) / g.Max(g.ReduceSum(column, axes=[1]), 1.0),
        lambda: g.ReduceMax(g.Where(g.cast(column, bool), hidden, -100.0), axes=[1]),
        lambda: g.Where(g.cast(column, bool), hidden @ g.weight(WIDTH, 2), g.pick(-100.0, 0.0)),
        lambda: g.Where(g.cast(column, bool), g.weight(WIDTH), hidden),
        lambda: hidden @ g.weight(WIDTH, 2) + (1.0 - column) * LOWERED,
        lambda: g.ReduceMean(hidden, axes=[1]),
    )()


@pattern(weight=3)
def padded_encoder(g):
    g.loudest = 1.5  # the proof of a mask takes scores to be far smaller than its fill
    x, padding = g.input("batch", "seq", WIDTH), g.pick(0, 0, 1)
    mask = g.input("batch", "seq", dtype=g.pick(np.int64, np.int64, bool), draw=padding_mask(padding))
    g.padding[mask.name] = padding
    real = 1.0 - g.cast(mask, g.dtype) if padding else g.cast(mask, g.dtype)
    x = g.Tanh(x + self_attention(g, x, key_bias(g, real)))
    if g.chance(g.oddness):
        x = along_tokens(g, x, real)
    x = x + g.Relu(x @ g.weight(WIDTH, WIDTH) + g.weight(WIDTH)) @ g.weight(WIDTH, WIDTH)
    outputs = [head(g, x, real) for _ in range(g.pick(1, 2))]
    return list({output.name: output for output in outputs}.values())
