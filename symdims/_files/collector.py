"""Pause Python's cycle collector while a model is built or changed."""

import gc
import threading
from contextlib import ContextDecorator


class _CollectorPause(ContextDecorator):
    """A graph is many small objects that stay alive, and searching them for garbage takes up to a third of the time.

    The collector belongs to the process, so the first of overlapping calls notes its state and the last restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._calls:
                self._was_enabled = gc.isenabled()
            self._calls += 1
            gc.disable()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            if self._was_enabled and not self._calls:
                gc.enable()


pausing_collector = _CollectorPause()
