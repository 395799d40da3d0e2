"""Run small models in one child process, which keeps nothing between requests and serves every run of this process."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from pathlib import Path
from typing import Any

from symdims._ort.child.process import Child, Ended, NotStarted, Refused

MAX_SECONDS = 60.0


class _Kernels:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._child = Child(Path(__file__).parent)  # so that it does not hold on to the caller's folder

    def run(self, model: bytes, feeds: dict[str, Any]) -> list[Any] | None:
        """The outputs, or None if the model does not run. Its node then stays, for the user's runtime to judge."""
        with self._lock:
            try:
                return list(self._child.ask(("evaluate", model, feeds), MAX_SECONDS))
            except (NotStarted, Refused, Ended):
                return None

    def stop(self) -> None:
        self._child.stop()


KERNELS = _Kernels()
atexit.register(KERNELS.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=KERNELS.forget)
