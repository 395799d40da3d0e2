"""This module measures the memory that ONNX Runtime takes to load and run a model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from symdims._errors import SymdimsError
from symdims._files.writing import Writer
from symdims._inference.result import Inference
from symdims._ort.child.process import Child, Ended, NotStarted, Refused
from symdims._sizes.search import Candidate
from symdims._sizes.wishes import Fallback
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.values import UNPADDED, Values
from symdims._verify.result import Unverifiable

_MAX_SECONDS = 1800


class Measurement(NamedTuple):
    """These are the resident bytes that a session and its inputs added to a process."""

    peak: int  # This includes loading, which may take more than the runs do.
    resident: int  # This much was still held after the runs.


class NotMeasured(Exception):
    """The model went over the memory cap, or did not run on the inputs that were made up."""


class MemoryProbe:
    """Runs a copy of one model at given sizes. Each measurement has a new process, since a peak cannot be reset."""

    def __init__(self, inferred: Inference, folder: Path) -> None:
        self._space = InputSpace(inferred, inferred.model)
        self._path = folder / "model.onnx"
        Writer(inferred.model).write(self._path, "model.data")

    def measure(self, sizes: Mapping[str, int], cap: int) -> Measurement:
        """Load the model with default options and run it, in a process that ends once it holds `cap` bytes."""
        child = Child(self._path.parent)
        try:
            before = child.ask(("cap", cap), _MAX_SECONDS)
            self._load(child)
            # No position is padded, which is the most work for a model that skips padding.
            feed = Values(self._space).feed(Candidate(dict(sizes), Fallback()), UNPADDED)
            peak, resident = child.ask(("measure", feed), _MAX_SECONDS)
        except (NotStarted, Refused, Ended, Unverifiable) as error:
            raise NotMeasured from error
        finally:
            child.stop()
        return Measurement(peak - before, resident - before)

    def _load(self, child: Child) -> None:
        try:
            child.ask(("open", str(self._path), True), _MAX_SECONDS)
        except Refused as error:
            cause = " ".join(str(error).replace(str(self._path), "a copy").split())[:300]
            raise SymdimsError(f"cannot tell what fits: ONNX Runtime does not load the model: {cause}") from None
