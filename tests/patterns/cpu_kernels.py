"""Layers that the target `cpu` writes in another form, for the sake of a faster kernel."""

import numpy as np

from tests.patterns.builder import pattern

CHANNELS = 16


def weight(g, *shape):
    """Its sums stay about as large as its inputs."""
    numbers = np.random.default_rng(g.random.getrandbits(32)).uniform(-1, 1, shape)
    return g.const(numbers / np.sqrt(np.prod(shape[1:])), g.dtype)


def same_length_conv(g, x):
    taps, dilation = g.mostly(g.pick(3, 5), 1, 33), g.pick(1, 1, 2)
    group = g.mostly(g.pick(1, 1, CHANNELS), 2)
    reach = (taps - 1) * dilation
    padding = g.mostly({"pads": g.pick([reach // 2] * 2, [reach, 0])}, {"auto_pad": "SAME_LOWER"})
    bias = [g.weight(CHANNELS)] * g.chance(0.5)
    return g.Conv(x, weight(g, CHANNELS, CHANNELS // group, taps), *bias, group=group, dilations=[dilation], **padding)


@pattern(makes="Unsqueeze", weight=2)
def residual_conv_1d(g):
    x = g.input("batch", CHANNELS, "seq")
    y = g.op(g.pick("Relu", "LeakyRelu", "Tanh", "Sigmoid"), same_length_conv(g, x))
    if g.chance(0.5):
        y = y * g.weight(*g.mostly([CHANNELS, 1], [1], [2, 1, 1], [1, 1, 1, 1]))
    y = same_length_conv(g, y)
    dims = g.pick(["batch", CHANNELS, 1], ["batch", 1, "seq"], [CHANNELS, "seq"], ["seq"])
    other = g.pick(x, same_length_conv(g, x), g.input(*dims))
    return g.Relu(g.op(g.mostly("Add", "Sum", "Mul", "Sub"), *g.pick((y, other), (other, y))))


@pattern(drops="ConvTranspose")
def upsampling_1d(g):
    stride = g.mostly(g.pick(2, 4), 1, 3)
    taps = g.mostly(stride * g.pick(1, 2, 3), stride + 1)
    pads = [g.pick(*range(taps)), g.pick(*range(taps))]
    x = g.input("batch", CHANNELS, "seq + 4")
    bias = [g.weight(8)] * g.chance(0.5)
    extra = g.mostly(None, [stride - 1])
    return g.ConvTranspose(x, weight(g, CHANNELS, 8, taps), *bias, strides=[stride], pads=pads, output_padding=extra)


@pattern(makes="MatMul")
def interpolated_positions(g):
    g.is_traceable = False  # a stretched table would look like one that was cut
    x = g.input("batch", CHANNELS, "seq + 1", "width + 1")
    sizes = g.Concat([g.mostly(1, 2), CHANNELS], g.size(x, 2), g.size(x, 3), axis=0)
    coordinates = g.mostly(g.pick("half_pixel", "align_corners", "pytorch_half_pixel"), "asymmetric")
    attributes = {
        "mode": g.mostly("cubic", "linear"),
        "coordinate_transformation_mode": coordinates,
        "cubic_coeff_a": g.pick(None, -0.5),
        "exclude_outside": g.pick(0, 1),
        "antialias": g.mostly(None, 1),
    }
    nothing = g.const(np.zeros(0, np.float32)) if g.opset < 13 else None
    return x + g.Resize(g.weight(1, CHANNELS, 4, g.mostly(3, 1)), nothing, nothing, sizes, **attributes)
