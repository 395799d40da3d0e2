"""These are the rules of the operators on text."""

from __future__ import annotations

from symdims._ops.axis_maps import AxisSpec, equation
from symdims._ops.op import Op
from symdims._ops.registry import Trait, axis_map, contrib, rule
from symdims._ops.tensor import DataType, Tensor, Unknown


@rule("StringConcat")
def string_concat(op: Op, x: Tensor, y: Tensor) -> Tensor:
    return x.with_dims(op.broadcast(x.dims, y.dims))


@rule("StringSplit", traits=Trait.NO_MACS)
def string_split(op: Op, x: Tensor) -> list[Tensor]:
    return [x.with_dims([*x.dims, Unknown()]), x.like(DataType.INT64)]


@rule("StringNormalizer", traits=Trait.NO_MACS)
def string_normalizer(op: Op, x: Tensor) -> Tensor:
    """One empty string stands in if no word is left."""
    most = op.max(x.dims[-1], 1)
    return x.with_dims([*x.dims[:-1], Unknown(1, most) if op.attr("stopwords") else most])


@contrib("Tokenizer", traits=Trait.NO_MACS)
def tokenizer(op: Op, x: Tensor) -> Tensor:
    """The longest text sets the new axis. An empty input gets none."""
    is_filled = all(op.assume_nonempty(dim) for dim in x.dims)
    return x.with_dims([*x.dims, Unknown()]) if is_filled else Tensor(x.dtype)


@rule("TfIdfVectorizer")
def tf_idf(op: Op, x: Tensor) -> Tensor:
    return x.with_dims([*x.dims[:-1], max(op.attr("ngram_indexes")) + 1], DataType.FLOAT)


@axis_map("TfIdfVectorizer")
def tf_idf_axes(op: Op, y: Tensor) -> AxisSpec | None:
    return equation("b_->b_") if y.rank == 2 else None
