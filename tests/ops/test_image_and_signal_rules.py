"""Sampling, cropping, Fourier transforms and windows."""

import numpy as np

from tests.ops.operator_cases import Case, table

ZERO_INDICES = {"at": lambda r, **_: [0] * r}


@table(
    Case("float[n,c,h,w] x, float[m,i,j,2] grid", "y = GridSample(x, grid)"),
    Case("float[n,2,d,3,w] x, float[n,i,j,k,3] grid", "y = GridSample(x, grid)"),
    Case("float[n,c,h,w] x, float[m,i,j,2] grid", "y = @GridSample(x, grid)"),
    Case("float[m,2,3] theta, float[n,c,h,w] x", "size = Shape(x) \n y = AffineGrid(theta, size)"),
    Case("float[n,3,4] theta, float[n,1,d,h,w] x", "size = Shape(x) \n y = AffineGrid(theta, size)"),
    Case(
        "float[n,c,h,w] x, float[q,4] rois, int64[r] at",
        "y = RoiAlign<output_height=2, output_width=3>(x, rois, at)",
        values=ZERO_INDICES,
    ),
    Case(
        "float[n,c,h,w] x, float[r,5] rois",
        "y = MaxRoiPool<pooled_shape=[2,3]>(x, rois)",
        values={"rois": lambda r, **_: np.zeros((r, 5))},
    ),
    Case(
        "float[n,c,h,w] x, float[q,4] rois, int32[r] at",
        "y = @CropAndResize(x, rois, at, size)",
        size=np.int32([2, 3]),
        values=ZERO_INDICES,
    ),
    Case('float[n,"4*c",6] x, float[c] unused', "y = Col2Im(x, image, block)", image=[3, 4], block=[2, 2]),
    Case("float[n,2,h,w] x, float[n,18,i,j] offsets", "y = DeformConv<pads=[1,1,1,1]>(x, k, offsets)", k=(3, 2, 3, 3)),
    Case(
        "float[n,c,h,w] x, int64[n,c,h,w] at", "y = MaxUnpool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,0,0]>(x, at)"
    ),
    Case(
        "float[n,c,h] x, int64[n,c,h] at, float[n,c,9] like",
        "size = Shape(like) \n y = MaxUnpool<kernel_shape=[2]>(x, at, size)",
    ),
    Case("float[h,w,c] x", "y = CenterCropPad<axes=[0,-2]>(x, size)", size=[3, 5]),
    Case("float[b,n,1] x", "y = DFT(x)"),
    Case("float[b,n,m,1] x", "y = DFT<onesided=1>(x)", 17),
    Case("float[b,n,m,1] x", "y = DFT<onesided=1>(x)"),
    Case("float[b,n,m,2] x, float[k] like", "length = Size(like) \n y = DFT<inverse=1>(x, length, axis)", axis=1),
    Case("float[b,n,2] x", "y = DFT<inverse=1, onesided=1>(x)"),
    Case("float[b,n,2] x", "y = DFT<inverse=1, onesided=1>(x, length)", length=7),
    Case("float[b,n,1] x, float[k] window", "y = STFT(x, step, window)", step=2, nonzero="k"),
    Case("float[b,n] x", "y = STFT<onesided=0>(x, step, , length)", step=3, length=3),
    *(
        Case("float[n] x", f"size = Size(x) \n y = {name}Window<output_datatype=11>(size)")
        for name in ("Blackman", "Hamming", "Hann")
    ),
    Case(
        "float[m] x, float[n] like",
        "bins = Size(x) \n length = Size(like) \n y = MelWeightMatrix(bins, length, rate, low, high)",
        rate=8000,
        low=np.float32(0),
        high=np.float32(2000),
    ),
)
def test_rule_agrees_with_onnx_runtime(case):
    case.check()
