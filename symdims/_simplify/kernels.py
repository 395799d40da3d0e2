"""Run small models in ONNX Runtime, in a child process that may crash or hang without harm.

The child is this file as a script, so it imports nothing of symdims. It starts on first use, keeps nothing between
requests, and serves every run of the process.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from typing import Any

MAX_SECONDS = 60.0


class _Child:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, model: bytes, feeds: dict[str, Any]) -> list[Any] | None:
        """The outputs, or None if the model does not run."""
        with self._lock:
            is_in_step = False
            try:
                outputs: list[Any] | None = self._ask((model, feeds))
                is_in_step = True
                return outputs
            except (OSError, EOFError, pickle.UnpicklingError):
                return None
            finally:
                if not is_in_step:  # also after Ctrl-C, or the next request would get this one's answer
                    self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError), process:  # closes the pipes, and waits
                pass

    def _ask(self, request: object) -> Any:
        requests = [request]
        if self._process is None or self._process.poll() is not None:
            self.stop()
            if not sys.executable or getattr(sys, "frozen", False):  # that would start the application again
                return None
            self._process = subprocess.Popen(
                [sys.executable, __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=os.path.dirname(__file__),  # so that it does not hold on to the caller's folder
            )
            requests.insert(0, [os.path.abspath(entry) for entry in sys.path])
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        watchdog = threading.Timer(MAX_SECONDS, process.kill)
        watchdog.start()
        try:
            for each in requests:
                pickle.dump(each, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            return pickle.load(process.stdout)
        finally:
            watchdog.cancel()


def _outputs(model: bytes, feeds: dict[str, Any]) -> Any:
    try:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False).run(None, feeds)
    except Exception:  # the node stays, for the user's runtime to judge
        return None


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a kernel prints must not end up among the replies
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path[:] = pickle.load(sys.stdin.buffer)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(_outputs(*pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


CHILD = _Child()
atexit.register(CHILD.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=CHILD.forget)

if __name__ == "__main__":
    _serve()
