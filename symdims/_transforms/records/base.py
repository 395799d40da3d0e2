"""The record of every transform has this interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

Tensors: TypeAlias = dict[str, Any]  # Inputs or outputs by name: an array, or a list for a sequence.
Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]  # Declared dims by name.


class NoReference(Exception):
    """No run of the original says what the result must give for a feed. The message says why."""


@dataclass(frozen=True)
class Run:
    """A run is a model as a function from a feed to its outputs."""

    compute: Callable[[Tensors], Tensors]
    outputs: Sequence[str] = ()
    inner: Sequence[str] = ()  # The other tensors of the main graph.

    def __call__(self, feed: Tensors) -> Tensors:
        """Return the outputs, and the inner tensors that a later transform makes outputs of."""
        return self.compute(feed)


class Record(ABC):
    """A record says what a transform was asked and did. A subclass is a frozen dataclass.

    It is stored in the model's metadata as `{KEY: record.to_json()}`.
    """

    KEY: ClassVar[str]

    @classmethod
    @abstractmethod
    def from_json(cls, data: Any) -> Record:
        """Read any form that a release has stored. Damaged data raises what `int` or indexing does."""

    @abstractmethod
    def to_json(self) -> Any:
        """Return the form that docs/formats.md describes."""

    @abstractmethod
    def expected(self, feed: Tensors, run: Run) -> Tensors:
        """Return what the transformed model must give, from runs of the model before the transform.

        Entries of `feed` and of a run's results that the record knows nothing about are passed on.
        """

    def outputs(self, before: Run) -> list[str]:
        """Return the names of the transformed model's outputs, in order."""
        return list(before.outputs)

    def keeps_inner_tensors(self) -> bool:
        """Return whether a tensor that keeps its name keeps all its elements."""
        return True

    def new_dims(self) -> list[str]:
        """Return the names of the input dims that the model before the transform lacks."""
        return []

    def more_feeds(self, feeds: Sequence[Tensors], inputs: Shapes) -> list[Tensors]:
        """From ordinary feeds, make some that only the transformed model takes. It declares `inputs`."""
        return []

    def unconfirmed(self, compared: Sequence[Tensors], inputs: Shapes) -> str | None:
        """Say what is still in doubt after the outputs have matched for the feeds `compared`."""
        return None
