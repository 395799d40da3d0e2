"""The verdict, and how it is worded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

_MAX_SHOWN_DIMS = 6
_MAX_SHOWN_RUNS = 6
_MAX_SHOWN_LABELS = 2
_MAX_NAME = 40


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true only if the status is "verified"."""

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


class Unverifiable(Exception):
    """Ends the check as "not verified". The message says why."""


@dataclass
class Gaps:
    """The runs that were meant to be made and were not, by cause. Each is known by its sizes or by a label."""

    for_time: list[Mapping[str, int] | str] = field(default_factory=list)
    for_memory: list[Mapping[str, int] | str] = field(default_factory=list)
    rejected: list[Mapping[str, int] | str] = field(default_factory=list)
    unread: list[Mapping[str, int] | str] = field(default_factory=list)  # Inputs whose runs may have missed a use.

    def remarks(self) -> Iterator[str]:
        causes = {"time left out": self.for_time, "memory left out": self.for_memory}
        causes |= {"the original rejects": self.rejected, "only the original reads": self.unread}
        for cause, runs in causes.items():
            labels = list(dict.fromkeys(run for run in runs if isinstance(run, str)))
            if (more := len(labels) - _MAX_SHOWN_LABELS) > 0:
                labels[_MAX_SHOWN_LABELS:] = [f"{more} more"]
            if sizes := [run for run in runs if not isinstance(run, str)]:
                labels.insert(0, f"{len(sizes)} run{'s' * (len(sizes) > 1)} {at_sizes(*sizes)}")
            if labels:
                yield f"{cause} {' and '.join(labels)}"


def at_sizes(*sizes: Mapping[str, int]) -> str:
    """Such as "at batch=2, seq=5", or "at (batch, seq) = (2, 5), (1, 9)"."""
    names = list(sizes[0])[:_MAX_SHOWN_DIMS]
    labels = [name if len(name) <= _MAX_NAME else name[:_MAX_NAME] + "..." for name in names]
    more = ["..."] * (len(sizes[0]) > len(names))
    rows = list(dict.fromkeys(tuple(each.get(name, "?") for name in names) for each in sizes))
    if not names:
        return "at the model's fixed sizes"
    if len(rows) == 1:
        return "at " + ", ".join([*(f"{name}={size}" for name, size in zip(labels, rows[0])), *more])
    shown = ", ".join(_tuple([*row, *more]) for row in rows[:_MAX_SHOWN_RUNS])
    rest = f" and {len(rows) - _MAX_SHOWN_RUNS} more" if len(rows) > _MAX_SHOWN_RUNS else ""
    return f"at {_tuple([*labels, *more])} = {shown}{rest}"


def up_to_sizes(sizes: Sequence[Mapping[str, int]]) -> str:
    """Give the largest size that each dim had, as in "up to batch=5, seq=134"."""
    largest = {name: max(each.get(name, 0) for each in sizes) for name in sizes[0]}
    if all(each == largest for each in sizes):
        return at_sizes(largest)
    return "up to " + at_sizes(largest).removeprefix("at ")


def _tuple(items: Sequence[object]) -> str:
    return str(items[0]) if len(items) == 1 else f"({', '.join(map(str, items))})"
