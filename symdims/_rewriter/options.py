"""The options of a run are kept here, once they are checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from symdims._inference.assumptions import UserAssumptions
from symdims._ort.targets import ORT, Target


@dataclass(frozen=True)
class Options:
    """These are the checked keywords of `optimize`. They never change, so that runs may share them."""

    user_assumptions: UserAssumptions = field(default_factory=UserAssumptions)
    target: Target = ORT
    skip: frozenset[str] = frozenset()
    plain_names: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)  # The assumptions use the new names.
    opset: int | None = None
    freeze: bool = False
    fold_limit: int | None = None  # Folding may add so many bytes. The default depends on the weights.
    keep: tuple[str, ...] = ()
    cut: tuple[str, ...] = ()
    pack: bool = False
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    edits_per_node: int = 200  # This ends a run in which rules undo each other. Real models take a few.
