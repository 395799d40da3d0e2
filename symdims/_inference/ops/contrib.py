"""Register rules for ONNX Runtime's own operators, which onnx cannot be asked about."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from symdims._inference.rules import Function, Op, rule
from symdims._inference.tensor import DataType, Tensor, UnknownRank

MICROSOFT = "com.microsoft"


def contrib(
    *op_types: str, dtypes: tuple[int | DataType, ...] = (0,), domain: str = MICROSOFT
) -> Callable[[Function], Function]:
    """Like `rule`, but the outputs still get `dtypes` if the rule needs a rank that is unknown.

    Each entry is a dtype, or the position of the input that has it. The last one also serves further outputs.
    """

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def typed(op: Op, *inputs: Any) -> Any:
            try:
                return function(op, *inputs)
            except UnknownRank:
                sources = (*dtypes, *dtypes[-1:] * op.output_count)[: op.output_count]
                return [Tensor(each if isinstance(each, DataType) else inputs[each].dtype) for each in sources]

        rule(*op_types, domain=domain)(typed)
        return function

    return register
