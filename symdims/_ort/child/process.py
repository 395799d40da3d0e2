"""This is the parent's end of the pipes to `worker.py`."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from symdims._ort.child import worker

_TICK_SECONDS = 0.2
_MAX_TICK_SECONDS = 1.0  # If a tick takes longer, this process was suspended.
_EXIT_SECONDS = 10.0  # A child that has closed its pipe gets this long to exit.


class NotStarted(Exception):
    """The child could not be started."""


class Refused(Exception):
    """ONNX Runtime raised an error, and the child lives on."""


class Ended(Exception):
    """The child crashed or ran out of time."""

    def __init__(self, code: int, timed_out: bool) -> None:
        self.code = code
        self.timed_out = timed_out


class Child:
    """A child starts in `folder` at the first request, and again at the first one after it has ended."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        self.busy_seconds = 0.0  # All requests so far took this long, apart from suspensions.

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        """Return the answer to a request. The child is killed if it takes more than `seconds`."""
        is_new = not self.is_alive
        if is_new:
            self._start()
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        watchdog = _Watchdog(process, seconds)
        try:
            watchdog.start()
        except RuntimeError as error:  # There is no memory for a thread.
            self.stop()
            raise NotStarted(error) from error
        try:
            if is_new:
                _greet(process)
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            complaint, answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            self.stop()
            raise Ended(process.returncode, watchdog.has_killed) from None
        except BaseException:  # After Ctrl-C, the next request would get this one's answer.
            self.stop()
            raise
        finally:
            self.busy_seconds += watchdog.finish()
        if complaint is not None:
            raise Refused(complaint)
        return answer

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.kill()
        with contextlib.suppress(OSError), process:  # Leaving this block closes the pipes, and waits.
            pass

    def _start(self) -> None:
        self.stop()
        if not sys.executable or getattr(sys, "frozen", False):  # That would start the application again.
            raise NotStarted("there is no Python executable")
        environment = dict(os.environ)
        if not environment.get("ORT_DISABLE_TELEMETRY"):
            environment["ORT_DISABLE_TELEMETRY"] = "1"
        try:
            self._process = subprocess.Popen(
                [sys.executable, worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._folder,
                env=environment,
            )
        except OSError as error:
            raise NotStarted(error) from error


def _greet(process: subprocess.Popen[bytes]) -> None:
    """Skip whatever a new child printed as Python started, and send it our module search path."""
    assert process.stdin is not None and process.stdout is not None
    for line in process.stdout:
        if line.endswith(worker.READY):
            break
    search_path = []
    for entry in sys.path:
        with contextlib.suppress(OSError):  # A relative entry means nothing once the working folder is gone.
            search_path.append(os.path.abspath(entry))
    pickle.dump(search_path, process.stdin)


class _Watchdog(threading.Thread):
    """Kills a process after a time limit. Time in which we are suspended, as by Ctrl-Z, does not count."""

    def __init__(self, process: subprocess.Popen[bytes], limit: float) -> None:
        super().__init__(daemon=True)
        self._process = process
        self._limit = limit
        self._is_done = threading.Event()
        self._seconds = 0.0
        self._last_tick = time.monotonic()
        self.has_killed = False

    def run(self) -> None:
        while self._seconds < self._limit:
            if self._is_done.wait(min(_TICK_SECONDS, self._limit - self._seconds)):
                return
            self._tick()
        self.has_killed = True
        self._process.kill()

    def finish(self) -> float:
        """Stop watching, and return the seconds that counted."""
        self._is_done.set()
        self.join()
        self._tick()
        return self._seconds

    def _tick(self) -> None:
        now = time.monotonic()
        self._seconds += min(now - self._last_tick, _MAX_TICK_SECONDS)
        self._last_tick = now
