"""Sizes that depend on data, text, and losses."""

import numpy as np

from tests.ops.operator_cases import Case, table


def words(*texts):
    return {"x": lambda n, **_: np.resize(np.array(texts, object), n)}


GRAMS = 'mode="TF", min_gram_length=1, max_gram_length=1, max_skip_count=0, ngram_counts=[0], pool_int64s=[0,1]'


@table(
    Case("float[n,m] x, bool[k] keep", "y = Compress<axis=-1>(x, keep)", exact=False),
    Case("float[n,m] x, bool[k] keep", "y = Compress(x, keep)", exact=False),
    Case("float[n,m] x", "y = Compress<axis=0>(x, keep)", keep=[True, False, True, True, False, True]),
    Case("float[n,3] x", "y = Compress<axis=1>(x, keep)", keep=[True, False, True, True]),
    Case("int64[n,m] x", "y, first, inverse, counts = Unique(x)", exact=False),
    Case("int64[n,m] x", "y, first, inverse, counts = Unique<axis=1>(x)", exact=False),
    Case(
        "float[a,m,4] boxes, float[b,c,n] scores",
        "y = NonMaxSuppression(boxes, scores, limit, overlap)",
        limit=[2],
        overlap=np.float32([1]),
        exact=False,
    ),
    Case("float[a,m,4] boxes, float[b,c,n] scores", "y = NonMaxSuppression(boxes, scores)"),
    Case("int64[a,b] x", "y = OneHot<axis=1>(x, depth, levels)", depth=np.float32(3.7), levels=(2,)),
    Case("int64[a] x, float[n] like", "depth = Size(like) \n y = OneHot(x, depth, levels)", levels=(2,)),
    Case("float[b,c] x", "y = Multinomial<sample_size=3, dtype=7>(x)"),
    Case("string[n] x", "y = StringConcat(x, w)", w=np.array([["a"], ["b"]], object), values=words("a")),
    Case("string[n] x", "y, counts = StringSplit(x)", exact=False, values=words("", "a b c")),
    Case("string[n] x", 'y = StringNormalizer<is_case_sensitive=1, locale="C">(x)', values=words("a")),
    Case(
        "string[n] x",
        'y = StringNormalizer<is_case_sensitive=1, locale="C", stopwords=["a"]>(x)',
        exact=False,
        values=words("a", "b"),
    ),
    Case("int64[b,n] x", f"y = TfIdfVectorizer<{GRAMS}, ngram_indexes=[4,1]>(x)"),
    Case("int64[n] x", f"y = TfIdfVectorizer<{GRAMS}, ngram_indexes=[0,1]>(x)"),
    Case("float[n,3,d] x, int64[m,e] labels", 'y = NegativeLogLikelihoodLoss<reduction="none">(x, labels)'),
    Case("float[n,3] x, int64[n] labels", "y, logs = SoftmaxCrossEntropyLoss(x, labels)"),
)
def test_rule_agrees_with_onnx_runtime(case):
    case.check()
