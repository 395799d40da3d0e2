"""The parent's end of the pipes to `worker.py`."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from symdims._child import worker


class NotStarted(Exception):
    pass


class Refused(Exception):
    """ONNX Runtime raised an error, and the child lives on."""


class Ended(Exception):
    """The child crashed or ran out of time."""

    def __init__(self, code: int) -> None:
        self.code = code


class Child:
    """Starts in `folder` at the first request, and again at the first one after it has ended."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_alive(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        if not self.is_alive:
            self._start()
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        watchdog = threading.Timer(min(seconds, threading.TIMEOUT_MAX), process.kill)
        watchdog.start()
        try:
            pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            error, answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = process.wait()
            self.stop()
            raise Ended(code) from None
        except BaseException:  # such as Ctrl-C, after which the next request would get this one's answer
            self.stop()
            raise
        finally:
            watchdog.cancel()
        if error is not None:
            raise Refused(error)
        return answer

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError), process:  # closes the pipes, and waits
                pass

    def _start(self) -> None:
        self.stop()
        if not sys.executable or getattr(sys, "frozen", False):  # that would start the application again
            raise NotStarted("there is no Python executable")
        try:
            self._process = subprocess.Popen(
                [sys.executable, worker.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._folder,
            )
        except OSError as error:
            raise NotStarted(error) from error
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # the request will find that it has ended
            pickle.dump([os.path.abspath(entry) for entry in sys.path], self._process.stdin)
