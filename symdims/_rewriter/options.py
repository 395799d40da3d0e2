from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from symdims._inference.assumptions import UserAssumptions
from symdims._ort.targets import ORT, Target


@dataclass(frozen=True)
class Options:
    """The options, target and budgets of a run. It never changes, so that runs may share one."""

    user_assumptions: UserAssumptions = field(default_factory=UserAssumptions)
    target: Target = ORT
    skip: frozenset[str] = frozenset()
    plain_names: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)  # `user_assumptions` are in the new names
    opset: int | None = None
    freeze: bool = False
    fold_limit: int | None = None  # the bytes that folding may add to the model; by default, it depends on its weights
    keep: tuple[str, ...] = ()
    pack: bool = False
    dynamic_axes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    edits_per_node: int = 200  # ends a run in which rules undo each other; real models take a few
