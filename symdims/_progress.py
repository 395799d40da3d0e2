"""Long work counts its steps here, so that the command line can show them."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Progress:
    """These are the counts of one activity."""

    rewrites: int = 0
    runs: int = 0


# Nothing reads the default, so the calls that show no progress may all share it.
PROGRESS = ContextVar("progress", default=Progress())  # noqa: B039
