"""The table of the fusions that ONNX Runtime gets wrong at load.

An original may hide such a pattern behind a node that does nothing, or behind a shape that the runtime
does not know. We remove the one and declare the other, so every result is searched for all of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from symdims._ort import barriers, reshape_targets, short_patterns, skip_norms, spelled_norms
from symdims._ort.loaded_graph import FaultMatch, LoadedGraph
from symdims._rewriter.context import RewriteContext
from symdims._rewriter.plan import Plan


@dataclass(frozen=True, eq=False)
class OptimizerFault:
    """A fault is one fusion that omits a check."""

    case: str  # the model in testdata/optimizer_faults that shows it
    versions: tuple[str, ...]  # those in which it was seen, of the two that the tests run
    ops: tuple[str, ...]  # the operators at which `pattern` is tried
    pattern: Callable[[LoadedGraph, ir.Node], FaultMatch | None]
    guard: Callable[[RewriteContext, FaultMatch], Plan | None] = barriers.insert_barrier
    early: bool = False  # the guard leaves work for the simplifications, and so runs among them


_OLD, _NEW = "1.20", "1.32"

FAULTS = (
    # Add and LayerNormalization become SkipLayerNormalization, which normalizes the last axis alone.
    OptimizerFault(
        case="skip_norm_of_other_axes",
        versions=(_OLD, _NEW),
        ops=("LayerNormalization",),
        pattern=skip_norms.norm_of_other_axes,
        guard=skip_norms.respell_add,
    ),
    # The same kernel rounds differently, and a dynamic quantizer turns the last bit into a step.
    OptimizerFault(
        case="skip_norm_before_quantizer",
        versions=(_OLD, _NEW),
        ops=("LayerNormalization", "ReduceMean"),
        pattern=skip_norms.norm_before_quantizer,
        guard=skip_norms.respell_add,
    ),
    # On CUDA up to 1.27, it sums the squares in float16, and overflows.
    OptimizerFault(
        case="skip_norm_in_float16",
        versions=(),
        ops=("LayerNormalization",),
        pattern=skip_norms.norm_in_float16,
        guard=skip_norms.respell_half_add,
    ),
    # The operators of a norm become one, whatever their exponent, epsilon, axes and order of operands.
    OptimizerFault(
        case="norm_of_fourth_moment",
        versions=(_OLD, _NEW),
        ops=("Mul",),
        pattern=spelled_norms.false_norm,
    ),
    # The one computed size of a Reshape target becomes -1, which fails on an empty tensor.
    OptimizerFault(
        case="reshape_of_empty_tensor",
        versions=(_OLD, _NEW),
        ops=("Reshape",),
        pattern=reshape_targets.reshape_of_empty_tensor,
    ),
    # Transpose and MatMul become FusedMatMul, which does not transpose beside a vector.
    OptimizerFault(
        case="transposed_times_vector",
        versions=(_OLD, _NEW),
        ops=("MatMul",),
        pattern=short_patterns.transposed_times_vector,
    ),
    # The same fusion moves a Cast above the Transpose, and then gives up over the ranks. The process crashes.
    OptimizerFault(
        case="cast_of_transposed_batch",
        versions=(_OLD, _NEW),
        ops=("MatMul",),
        pattern=short_patterns.cast_of_transposed_batch,
    ),
    # A Transpose moves below a Pad or a Resize, as if these had a number for each axis. The run fails.
    OptimizerFault(
        case="transposed_before_axes",
        versions=(_OLD, _NEW),
        ops=("Pad", "Resize"),
        pattern=short_patterns.transposed_before_axes,
        guard=barriers.insert_flat_barrier,
        early=True,
    ),
    # Range and Gather become a Slice, which counts negative bounds from the end.
    OptimizerFault(
        case="gather_of_negative_range",
        versions=(_OLD, _NEW),
        ops=("Gather",),
        pattern=short_patterns.gather_of_negative_range,
    ),
    # `(1/x) * z` becomes `z/x`, also for integers, and without the axes of the 1.
    OptimizerFault(
        case="integer_reciprocal",
        versions=(_OLD, _NEW),
        ops=("Mul",),
        pattern=short_patterns.times_inexact_reciprocal,
    ),
    # A scale or a bias goes into a MatMul or an activation, and the axes that it added are lost.
    OptimizerFault(
        case="scale_raises_rank",
        versions=(_OLD, _NEW),
        ops=("Add", "Mul", "Div"),
        pattern=short_patterns.absorbed_operand_raises_rank,
        guard=barriers.raise_rank_first,
    ),
    # Relu and Clip become one Clip, also if the Relu gives a bound. On integers the load fails.
    OptimizerFault(
        case="relu_as_clip_bound",
        versions=(_OLD, _NEW),
        ops=("Clip",),
        pattern=short_patterns.relu_before_clip,
    ),
    # A Pad goes into the Conv that reads it, also if it pads the weights. The load fails.
    OptimizerFault(
        case="padded_weights",
        versions=(_OLD, _NEW),
        ops=("Conv",),
        pattern=short_patterns.padded_weights,
    ),
    # Two pairs of QuantizeLinear and DequantizeLinear become one, which has the steps of neither.
    OptimizerFault(
        case="quantized_twice",
        versions=(_OLD, _NEW),
        ops=("QuantizeLinear",),
        pattern=short_patterns.quantized_twice,
        early=True,
    ),
    # An Expand to a constant 0 is dropped as if it did nothing. In 1.20, so is arithmetic with an empty constant.
    OptimizerFault(
        case="expand_to_zero",
        versions=(_OLD, _NEW),
        ops=("Expand", *short_patterns.ARITHMETIC),
        pattern=short_patterns.broadcast_to_constant_zero,
        guard=barriers.empty_first,
        early=True,
    ),
    # A Pad with zeros becomes the padding of a pool, which does not count as zeros.
    OptimizerFault(
        case="zeros_before_pool",
        versions=(_OLD,),
        ops=("MaxPool", "AveragePool"),
        pattern=short_patterns.zeros_before_pool,
    ),
    # MatMul and BatchNormalization become a Gemm, whichever axis holds the channels.
    OptimizerFault(
        case="batch_norm_of_other_axis",
        versions=(_OLD,),
        ops=("BatchNormalization",),
        pattern=short_patterns.batch_norm_of_other_axis,
    ),
    # `x * sigmoid(x)` becomes QuickGelu, which has no float64 kernel. The load fails.
    OptimizerFault(
        case="silu_in_float64",
        versions=(_OLD,),
        ops=("Mul",),
        pattern=short_patterns.silu_in_float64,
    ),
)
