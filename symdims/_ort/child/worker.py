"""This child process runs ONNX Runtime. It is started as a script, and imports nothing of symdims."""

import os
import pickle
import queue
import sys
import threading
import time
from pathlib import Path
from typing import Any, BinaryIO

READY = b"symdims worker is ready\n"  # Replies follow this line.

_SIGKILL = 9
_POLL_SECONDS = 0.005
_LEAST_SECONDS = 0.01  # Of one timing.
# CPU time leaves out what other programs take, but Windows counts it in steps of 16 ms.
_clock = time.perf_counter if os.name == "nt" else time.process_time


def _open(model: str | bytes, default_options: bool, one_thread: bool = False, profile: str = "") -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = 1 if one_thread else 0
    options.enable_profiling = bool(profile)
    options.profile_file_prefix = profile
    if not default_options:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # This order runs a Shape node as soon as it can, so that a probe keeps no tensor alive.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _open_copy(path: str, *settings: Any) -> Any:
    """Open a model whose data files are given from the root of the file system, and may lie anywhere below it.

    Given a path, ONNX Runtime would only take data from the model's folder. Given bytes, it uses the working folder.
    """
    own_folder = os.getcwd()
    os.chdir(Path(path).anchor)
    try:
        return _open(Path(path).read_bytes(), *settings)
    finally:
        os.chdir(own_folder)


def _run(session: Any, feed: dict[str, Any]) -> Any:
    return session.run(None, feed)


def _evaluate(_: Any, model: bytes, feed: dict[str, Any]) -> Any:
    return _open(model, default_options=False, one_thread=True).run(None, feed)


def _cap(_: Any, most: int) -> int:
    """End this process once it holds `most` bytes more than it does now. Return what it holds now."""
    import onnxruntime  # noqa: F401 (the library is there before a program loads its model)
    import psutil

    process = psutil.Process()
    before: int = process.memory_info().rss

    def watch() -> None:
        # A limit on the address space would not do, because the arena reserves far more than it uses.
        while process.memory_info().rss - before <= most:
            time.sleep(_POLL_SECONDS)
        process.kill()

    threading.Thread(target=watch, daemon=True).start()
    return before


def _measure(session: Any, feed: dict[str, Any]) -> tuple[int, int]:
    """Run twice, since the second run allocates differently. Return the peak and the present resident bytes."""
    import psutil

    for _ in range(2):
        session.run(None, feed)
    memory = psutil.Process().memory_info()
    if sys.platform == "win32":
        return memory.peak_wset, memory.rss
    if sys.platform == "linux":  # There, `ru_maxrss` starts at the peak of the parent.
        status = Path("/proc/self/status").read_bytes()
        return 1024 * int(status.partition(b"VmHWM:")[2].split()[0]), memory.rss
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, memory.rss


def _time(session: Any, feed: dict[str, Any], warm_ups: int) -> float:
    for _ in range(warm_ups):
        session.run(None, feed)
    start, runs = _clock(), 0
    while not runs or _clock() - start < _LEAST_SECONDS:
        session.run(None, feed)
        runs += 1
    return (_clock() - start) / runs


def _trace(session: Any, feeds: list[dict[str, Any]], runs: int) -> str:
    for feed in feeds:
        for _ in range(runs):
            session.run(None, feed)
    return os.path.abspath(str(session.end_profiling()))


_OPENERS: dict[str, Any] = {"open": _open, "open_copy": _open_copy}
_COMMANDS: dict[str, Any] = {
    "run": _run,
    "evaluate": _evaluate,
    "cap": _cap,
    "measure": _measure,
    "time": _time,
    "trace": _trace,
}


def _receive(stream: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    """Pass on requests. The pipe closes when the parent dies, and that ends this process even in a run."""
    try:
        while True:
            requests.put(pickle.load(stream))
    except MemoryError:
        os.kill(os.getpid(), _SIGKILL)  # The parent knows this as the system's answer to a lack of memory.
    finally:
        os._exit(1)


def _serve() -> None:
    # The pipes get descriptors of their own, so that no library reads a request or prints among the replies.
    incoming = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies.write(READY)
    replies.flush()
    sys.path[:] = pickle.load(incoming)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=(incoming, requests), daemon=True).start()
    session: Any = None
    while True:
        command, *arguments = requests.get()
        try:
            if command in _OPENERS:
                session = None  # Free the last model first.
                session, outputs = _OPENERS[command](*arguments), None
            else:
                outputs = _COMMANDS[command](session, *arguments)
            reply = pickle.dumps((None, outputs), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            reply = pickle.dumps((str(error) or type(error).__name__, None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
