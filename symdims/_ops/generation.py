"""These are the rules of ONNX Runtime's operators for language models. A search's subgraphs are not inferred."""

from __future__ import annotations

from symdims._ops.op import Op
from symdims._ops.registry import Trait, contrib
from symdims._ops.tensor import DataType, Tensor, Unknown


@contrib("SwiGLU", traits=Trait.NO_MACS)
def gated_unit(op: Op, gate: Tensor, up: Tensor | None) -> Tensor:
    """A lone input holds both halves."""
    return gate.like() if up is not None else gate.with_dims([*gate.dims[:-1], gate.dims[-1] // 2])


@contrib("GreedySearch", "Sampling")
def search_greedily(op: Op, ids: Tensor, max_length: Tensor) -> list[Tensor]:
    """A sequence that ends early is padded."""
    batch = ids.dims[0] if ids.shape else Unknown()
    return [ids.with_dims([batch, max_length.as_size], DataType.INT32), Tensor(None).with_dims([batch, Unknown()])]


@contrib("BeamSearch", "WhisperBeamSearch")
def search_by_beams(
    op: Op,
    x: Tensor,
    max_length: Tensor,
    min_length: Tensor | None,
    beams: Tensor,
    returned: Tensor,
    penalty: Tensor | None,
) -> list[Tensor]:
    batch = x.dims[0] if x.shape else Unknown()
    count = returned.as_size
    scores = Tensor(penalty and penalty.dtype)
    return [
        x.with_dims([batch, count, max_length.as_size], DataType.INT32),
        scores.with_dims([batch, count]),
        scores.with_dims([Unknown(), batch, beams.as_size, Unknown()]),
        Tensor(DataType.FLOAT).with_dims([batch, count, Unknown(), Unknown(), Unknown()]),
        scores.with_dims([batch]),
    ]
