"""Handle the signals that stop a process, so that they leave no temporary file and no half-done save."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def unwinding_on_signals() -> contextlib.AbstractContextManager[None]:
    """Unwind as on Ctrl-C when we are terminated or the terminal closes. Under nohup, SIGHUP stays ignored."""
    fatal = [number for number in _STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    return _handling(fatal, _exit_once)


def _exit_once(number: int) -> None:
    signal.signal(number, signal.SIG_IGN)  # A closing terminal sends two, and the second must not stop the cleanup.
    sys.exit(128 + number)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back the signals that stop a process until the block ends."""
    received: list[int] = []
    try:
        with _handling(_STOP_SIGNALS, received.append):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            for number in numbers:
                previous = signal.getsignal(number)
                if previous is not None:  # A handler that was set outside Python cannot be restored.
                    restore.callback(signal.signal, number, previous)
                    signal.signal(number, lambda received, _: handler(received))
        yield
