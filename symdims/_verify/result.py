"""This module defines the verdict and its wording."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from symdims._errors import SymdimsError

_MAX_SHOWN_DIMS = 6
_MAX_NAME = 40


@dataclass(frozen=True)
class Verification:
    """A verification says what `verify` found. It is true only if the status is "verified"."""

    status: Literal["verified", "not verified", "mismatch"]
    message: str
    sizes: tuple[dict[str, int], ...] = ()
    """The input sizes at which the models agree; for a mismatch, those at which they do not."""
    max_error: float | None = None
    """The largest absolute difference between float outputs; None if none was measured."""
    details: tuple[str, ...] = ()
    """What was run, what was left out, and why. The message is only the verdict's one line."""

    def __bool__(self) -> bool:
        return self.status == "verified"

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


class Unverifiable(SymdimsError):
    """Ends the check as "not verified". The message says why."""


@dataclass
class Gaps:
    """The runs that were meant to be made and were not, by cause. Each is known by its sizes or by a label."""

    for_time: list[Mapping[str, int] | str] = field(default_factory=list)
    for_memory: list[Mapping[str, int] | str] = field(default_factory=list)
    rejected: list[Mapping[str, int] | str] = field(default_factory=list)
    unread: list[Mapping[str, int] | str] = field(default_factory=list)  # Inputs whose runs may have missed a use.

    def remarks(self) -> Iterator[str]:
        causes = {
            "time left out": self.for_time,
            "memory left out": self.for_memory,
            "the original rejects": self.rejected,
            "only the original reads": self.unread,
        }
        for cause, runs in causes.items():
            texts = [run if isinstance(run, str) else f"the run {at_sizes(run)}" for run in runs]
            yield from (f"{cause} {text}" for text in dict.fromkeys(texts))


def at_sizes(sizes: Mapping[str, int]) -> str:
    """Word the sizes of a run, as in "at batch=2, seq=5"."""
    if not sizes:
        return "at the model's fixed sizes"
    parts = []
    for name, size in sizes.items():
        if len(name) > _MAX_NAME:
            name = name[:_MAX_NAME] + "..."
        parts.append(f"{name}={size}")
    if len(parts) > _MAX_SHOWN_DIMS:
        parts[_MAX_SHOWN_DIMS:] = ["..."]
    return "at " + ", ".join(parts)


def up_to_sizes(sizes: Sequence[Mapping[str, int]]) -> str:
    """Give the largest size that each dim had, as in "up to batch=5, seq=134"."""
    largest = {name: max(each.get(name, 0) for each in sizes) for name in sizes[0]}
    if all(each == largest for each in sizes):
        return at_sizes(largest)
    return "up to " + at_sizes(largest).removeprefix("at ")
