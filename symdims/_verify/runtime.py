"""Load, run and time whole models in a child process, within time limits."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from symdims._ort.child.process import Child, Ended, NotStarted, Refused
from symdims._ort.child.version import runtime_version
from symdims._progress import PROGRESS
from symdims._verify.inputs.feeds import Feed
from symdims._verify.result import Unverifiable

LOAD_SECONDS = 600.0
RUN_SECONDS = 60.0
TOTAL_SECONDS = 300.0
_MAX_SLOWDOWN = 20  # A run may always take this many times as long as the slowest so far.
_MAX_MESSAGE = 240
_OUT_OF_MEMORY = re.compile("bad_alloc|bad allocation|Failed to allocate memory|MemoryError")
_SIGKILL = 9
_BOILERPLATE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|Status Message: "
    r"|\S+\.(?:cc|h|cpp):\d+ (?:.*?\)(?: const)?(?: \[with .*?\])? |\w+ )?"
)


class Failed(Exception):
    """A model did not load or run."""


class TimedOut(Failed):
    pass


class OutOfMemory(Unverifiable):
    pass


class OutOfTime(Unverifiable):
    def __init__(self) -> None:
        super().__init__(f"the check was stopped after {TOTAL_SECONDS:.0f} s; with your own inputs it has no limit")


class Runtime:
    """Holds one model at a time. If `modest`, all of its work together has a time limit."""

    def __init__(self, folder: Path, *, modest: bool = False) -> None:
        self.folder = folder
        self._child = Child(folder)
        self._total_seconds = TOTAL_SECONDS if modest else math.inf
        self._model: tuple[Any, ...] | None = None
        self._slowest = 0.0
        self.last_seconds = 0.0  # Of the last run that succeeded.

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.stop()

    def open(self, path: Path, *, default_options: bool = False) -> None:
        """Without `default_options`, the graph runs as it is written, and no buffer is shared."""
        self._open(str(path), default_options)

    def open_for_timing(self, path: Path, *, profiled: bool = False) -> None:
        """Open a model with default options, but on one thread."""
        self._open(str(path), True, True, str(path.with_name("profile")) if profiled else "")

    def time(self, feed: Feed, warm_ups: int) -> float:
        """Return the seconds of one run."""
        self._revive()
        return float(self._ask(("time", feed, warm_ups), math.inf))

    def trace(self, feeds: Sequence[Feed], runs: int) -> Path:
        """Run each feed so often in a profiled model. Returns the file with ONNX Runtime's events."""
        return Path(self._ask(("trace", feeds, runs), math.inf))

    def run(self, feed: Feed, *, seconds: float | None = None) -> list[Any]:
        """Unless `seconds` is given, a run is only stopped once it seems to hang."""
        self._revive()
        start = self._child.busy_seconds
        outputs: list[Any] = self._ask(("run", feed), seconds or max(RUN_SECONDS, _MAX_SLOWDOWN * self._slowest))
        self.last_seconds = self._child.busy_seconds - start
        self._slowest = max(self._slowest, self.last_seconds)
        return outputs

    def run_all(
        self,
        path: Path,
        feeds: Sequence[Feed],
        *,
        default_options: bool = False,
        fresh: bool = True,
        persist: bool = False,
        through: Callable[[Feed, Callable[[Feed], list[Any]]], list[Any]] = lambda feed, run: run(feed),
    ) -> list[list[Any] | Failed]:
        """Run the feeds in order. Unless `fresh`, a model that is loaded already is used as it is.

        A failure also stands for the feeds after it. With `persist`, only a hang does.
        `through` makes the result for a feed from any number of runs.
        """
        try:
            if fresh or self._model != (str(path), default_options):
                self.open(path, default_options=default_options)
        except Failed as error:
            return [Failed(f"does not load: {error}")] * len(feeds)
        runs: list[list[Any] | Failed] = []
        while len(runs) < len(feeds):
            try:
                runs.append(through(feeds[len(runs)], self.run))
            except Failed as error:
                count = 1 if persist and not isinstance(error, TimedOut) else len(feeds) - len(runs)
                runs += [Failed(f"fails: {error}")] * count
        return runs

    def run_one(self, path: Path, feed: Feed) -> list[Any]:
        """Run a feed with optimizations off. A model that is loaded already is used as it is."""
        if self._model != (str(path), False):
            self.open(path)
        return self.run(feed)

    def _open(self, *model: Any) -> None:
        self._model = None
        self._ask(("open_copy", *model), LOAD_SECONDS)
        self._model = model

    def _revive(self) -> None:
        if not self._child.is_alive:  # The last run ended it.
            assert self._model is not None
            self._ask(("open_copy", *self._model), LOAD_SECONDS)

    def _ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        if request[0] != "open_copy":
            PROGRESS.get().runs += 1
        seconds_left = self._total_seconds - self._child.busy_seconds
        if seconds_left <= 0:
            raise OutOfTime
        try:
            return self._child.ask(request, min(seconds, seconds_left))
        except NotStarted as error:
            raise Unverifiable(f"cannot start a process for ONNX Runtime: {error}") from error
        except Refused as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise OutOfMemory("the model is too large: ONNX Runtime ran out of memory") from None
            raise Failed(_plain(str(error))) from None
        except Ended as end:
            if end.timed_out and seconds_left <= seconds:
                raise OutOfTime from None
            if end.timed_out:
                raise TimedOut(f"it was stopped after {seconds:.0f} s") from None
            if end.code == -_SIGKILL:
                raise OutOfMemory("ONNX Runtime was killed, probably for lack of memory") from None
            cause = f"signal {-end.code}" if end.code < 0 else f"exit code {end.code}"
            raise Failed(f"ONNX Runtime crashed ({cause})") from None


def _plain(message: str) -> str:
    """ONNX Runtime's message on one line, without its C++ signatures."""
    text = _BOILERPLATE.sub("", " ".join(message.split()))
    text = text.replace("Non-zero status code returned while running ", "").replace(" Name:''", "").strip(" .")
    return text if len(text) <= _MAX_MESSAGE else text[:_MAX_MESSAGE] + "..."


def runs_empty_attention() -> bool:
    """Older attention kernels kill the process on an empty batch or query, which is a documented limit."""
    return runtime_version() >= (1, 32)
