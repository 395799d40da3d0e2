"""Cases for the maps of `more_maps.py`, which `test_axis_maps.py` runs with its own."""

import numpy as np

Q = {"s": np.array(0.05, np.float32), "z": np.array(3, np.uint8)}
X, IMAGE, BYTES = "float[3,4] x", "float[3,4,5,6] x", "uint8[3,4,5,6] x"
FEATURES = "coefficients=[1.0,2.0,-3.0,4.0]"
TREE = """nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[1,0,0], nodes_values=[0.0,0.0,0.0],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]""".replace("\n", "")
LEAVES = "{0}_treeids=[0,0], {0}_nodeids=[1,2], {0}_ids=[0,0], {0}_weights=[0.2,0.9]"
SVM = f'{FEATURES}, kernel_type="LINEAR", kernel_params=[1.0,0.0,1.0], rho=[0.5]'
TF = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'


def row_cases(case):
    twice = np.array([1, 1, 2, 2], np.float32)
    return [
        case("3 4", X, "y = @QuantizeLinear(x, s, z)", **Q),
        case("3 4", "uint8[3,4] x", "y = @DequantizeLinear(x, s, z)", **Q),
        case("3", f"{BYTES}, uint8[2,4,2,2] w", "y = ConvInteger(x, w)"),
        case("3", f"{BYTES}, uint8[2,4,2,2] w", "y = QLinearConv(x, s, z, w, s, z, s, z)", **Q),
        case("3 4 6", "uint8[3,4,5] x, uint8[5,6] w", "y = QLinearMatMul(x, s, z, w, s, z, s, z)", **Q),
        case("3", "uint8[3,4] x, uint8[4,5] w, int32[5] c", "y = @QGemm(x, s, z, w, s, z, c)", **Q),
        *(
            case("3 4", "uint8[3,4] x, uint8[3,1] b", f"y = @QLinear{op}(x, s, z, b, s, z, s, z)", **Q)
            for op in ("Add", "Mul")
        ),
        *(case("3 4", "uint8[3,4] x", f"y = @QLinear{op}(x, s, z, s, z)", **Q) for op in ("LeakyRelu", "Sigmoid")),
        case("3 5 6", BYTES, "y = @QLinearSoftmax<axis=1, opset=13>(x, s, z, s, z)", **Q),
        case("3", "uint8[3,4] x, uint8[3,2] b", "y = @QLinearConcat<axis=1>(s, z, x, s, z, b, s, z)", **Q),
        case("3", BYTES, "y = @QLinearAveragePool<kernel_shape=[2,2]>(x, s, z, s, z)", **Q),
        case("3", BYTES, "y = @QLinearGlobalAveragePool(x, s, z, s, z)", **Q),
        case("3", "float[3,4,8] x, int32[3,4] m", "y = @Attention<num_heads=2>(x, w, b, m)", w=(8, 24), b=(24,)),
        case(
            "3",
            "int32[3,4] x, int32[3,4] m",
            'y, n = @EmbedLayerNormalization(x, "", w, w, "", g, g, m)',
            w=(9, 8),
            g=(8,),
        ),
        case("3 4", "int64[3,4] x", "y = OneHot<axis=1>(x, d, v)", d=[5], v=np.array([0, 1], np.float32)),
        case("3 5", "float[4,3,5] x, int64[3] n", "y = ReverseSequence(x, n)"),
        case("3", "float[3,16,1] x", "y = STFT(x, s, w)", s=np.array(4), w=(8,)),
        case("3 4", IMAGE, "y = Upsample(x, s)", 9, s=twice),
        case("3", IMAGE, 'y = Resize<axes=[2,3]>(x, "", "", s)', s=[7, 9]),
        case("3 4", IMAGE, f"y = Resize<{TF}>(x, r, r, s)", 11, r=np.zeros(0, np.float32), s=[3, 4, 7, 9]),
        case("3 4", IMAGE, f"y = Resize<{TF}>(x, r, s)", 11, r=np.zeros(0, np.float32), s=twice),
        case("3 4", X, "y = %Binarizer(x)"),
        case("3", X, "y = %Imputer<imputed_value_floats=[1.0]>(x)"),
        case("3", X, "y = %Normalizer(x)"),
        case("3", X, "y = %Scaler<offset=[1.0,2.0,3.0,4.0], scale=[1.0,2.0,3.0,4.0]>(x)"),
        case("3 4", "int64[3,4] x", "y = %LabelEncoder<keys_int64s=[0,1], values_int64s=[5,7]>(x)"),
        case("3", "int64[3,4] x", "y = %OneHotEncoder<cats_int64s=[0,1]>(x)"),
        case("3", X, "y = %ArrayFeatureExtractor(x, i)", i=[2, 0]),
        case("3", X, f"y = %LinearRegressor<{FEATURES}, targets=1>(x)"),
        case("3", X, f"y, p = %LinearClassifier<{FEATURES}, intercepts=[0.0], classlabels_ints=[0,1]>(x)"),
        case("3", X, f"y = %SVMRegressor<{SVM}>(x)"),
        case("3", X, f"y, p = %SVMClassifier<{SVM}, classlabels_ints=[0]>(x)"),
        case("3", X, f"y = %TreeEnsembleRegressor<{TREE}, {LEAVES.format('target')}, n_targets=1>(x)"),
        case("3", X, f"y, p = %TreeEnsembleClassifier<{TREE}, {LEAVES.format('class')}, classlabels_int64s=[0,1]>(x)"),
    ]
