"""Make two models comparable, of which the second was asked to give something else than the first."""

from __future__ import annotations

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._inference.premises import DAMAGED, Metadata
from symdims._transforms.keep import keep
from symdims.passes._pipeline import snapshot


def as_asked(old: ir.Model, new: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Copies, with the changes that `new` has recorded beyond those of `old`."""
    before, after = Metadata.read(old).changes, Metadata.read(new).changes
    if after[: len(before)] != before or len(after) == len(before):
        return old, new
    old, new = snapshot(old), snapshot(new)
    try:
        for change in after[len(before) :]:
            if change.KEY == "keep":
                keep(old, change.to_json())
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise SymdimsError(DAMAGED) from error
    return old, new
