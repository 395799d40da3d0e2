"""The operators of ai.onnx.ml."""

from tests.ops.operator_cases import Case, table

ROWS = "float[n,2] x"
STUMP = """nodes_treeids=[0], nodes_nodeids=[0], nodes_featureids=[0], nodes_modes=["LEAF"], nodes_values=[0.0],
    nodes_truenodeids=[0], nodes_falsenodeids=[0]""".replace("\n", "")
VOTES = "class_treeids=[0], class_nodeids=[0], class_ids=[0], class_weights=[1.0]"
TARGETS = "target_treeids=[0], target_nodeids=[0], target_ids=[0], target_weights=[1.0]"
TREE = """tree_roots=[0], nodes_featureids=[0], nodes_modes=uint8[1] {0}, nodes_splits=double[1] {0.0},
    nodes_truenodeids=[0], nodes_trueleafs=[1], nodes_falsenodeids=[1], nodes_falseleafs=[1], leaf_targetids=[0,1],
    leaf_weights=double[2] {1.0, 2.0}""".replace("\n", "")


def ones(count):
    return [1.0] * count


def svm(classes, extra=""):
    sizes = f"vectors_per_class={[1] * classes}, support_vectors={ones(2 * classes)}"
    weights = f"coefficients={ones(classes * (classes - 1))}, rho={ones(classes * (classes - 1) // 2)}"
    attributes = f"classlabels_ints={list(range(classes))}, kernel_params={ones(3)}, {sizes}, {weights}{extra}"
    return Case(ROWS, f"label, scores = %SVMClassifier<{attributes}>(x)")


@table(
    Case("float[n,m] x", "y = %Binarizer(x)"),
    Case("float[n,m] x", "y = %Imputer<imputed_value_floats=[1.0]>(x)"),
    Case("int64[n,m] x", 'y = %Normalizer<norm="L1">(x)'),
    Case("double[n,m] x", "y = %Scaler<offset=[1.0], scale=[1.0]>(x)"),
    Case("int64[n,m] x", 'y = %CategoryMapper<cats_int64s=[1], cats_strings=["a"]>(x)'),
    Case("int64[n,m] x", "y = %LabelEncoder<keys_int64s=[1], values_floats=[2.0]>(x)"),
    Case("int64[n,m] x", "y = %OneHotEncoder<cats_int64s=[0,1,2]>(x)"),
    Case("float[n,3] x, int64[i,j] at", "y = %ArrayFeatureExtractor(x, at)"),
    Case("float[3] x, int64[i] at", "y = %ArrayFeatureExtractor(x, at)"),
    Case("float[n,m] x, float[n,2] w", "y = %FeatureVectorizer<inputdimensions=[3,2]>(x, w)", nonzero="n"),
    Case("float[m] x", "y = %FeatureVectorizer<inputdimensions=[3]>(x)"),
    Case(ROWS, f"y = %LinearRegressor<targets=3, coefficients={ones(6)}>(x)"),
    Case("float[2] x, float[n] unused", f"y = %LinearRegressor<coefficients={ones(2)}>(x)"),
    Case(ROWS, f"y = %SVMRegressor<coefficients={ones(2)}, rho=[1.0], kernel_params={ones(3)}, n_supports=0>(x)"),
    Case(ROWS, f"y = %TreeEnsembleRegressor<n_targets=2, {STUMP}, {TARGETS}>(x)"),
    Case(ROWS, f'label, scores = %TreeEnsembleClassifier<classlabels_strings=["a","b"], {STUMP}, {VOTES}>(x)'),
    Case(ROWS, f"label, scores = %TreeEnsembleClassifier<classlabels_int64s=[0,1,2], {STUMP}, {VOTES}>(x)"),
    Case(
        ROWS, f"label, scores = %LinearClassifier<classlabels_ints=[0,1], coefficients={ones(2)}, intercepts=[1.0]>(x)"
    ),
    Case(
        ROWS,
        f"label, scores = %LinearClassifier<classlabels_ints=[0,1,2], coefficients={ones(6)}, intercepts={ones(3)}>(x)",
    ),
    Case(
        ROWS,
        f"label, scores = %SVMClassifier<classlabels_ints=[0,1,2], coefficients={ones(6)}, rho=[1.0], "
        f"kernel_params={ones(3)}>(x)",
    ),
    svm(2),
    svm(4),
    svm(4, f", prob_a={ones(6)}, prob_b={ones(6)}"),
    Case("double[n,2] x", f"y = %TreeEnsemble<n_targets=2, {TREE}>(x)"),
)
def test_rule_agrees_with_onnx_runtime(case):
    case.check()
