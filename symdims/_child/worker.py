"""The child process that runs ONNX Runtime. It is started as a script, and imports nothing of symdims."""

import os
import pickle
import sys
import time
from typing import Any

_LEAST_SECONDS = 0.01  # Of one timing.
# CPU time leaves out what other programs take, but Windows counts it in steps of 16 ms.
_clock = time.perf_counter if os.name == "nt" else time.process_time


def _open(model: str | bytes, default_options: bool, one_thread: bool = False, profiled: bool = False) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.intra_op_num_threads = 1 if one_thread else 0
    options.enable_profiling = profiled
    if not default_options:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # This order runs a Shape node as soon as it can, so that a probe keeps no tensor alive.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=False)


def _run(session: Any, feed: dict[str, Any]) -> Any:
    return session.run(None, feed)


def _evaluate(_: Any, model: bytes, feed: dict[str, Any]) -> Any:
    return _open(model, default_options=False, one_thread=True).run(None, feed)


def _save(_: Any, source: str, target: str) -> None:
    """Write the graph that loading makes of a model."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.optimized_model_filepath = 4, 1, target
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "loaded.data")
    options.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "2048")
    options.add_session_config_entry("session.disable_prepacking", "1")
    ort.InferenceSession(source, options, ["CPUExecutionProvider"], enable_fallback=False)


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


_COMMANDS: dict[str, Any] = {"run": _run, "evaluate": _evaluate, "save": _save, "time": _time, "trace": _trace}


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a kernel prints must not end up among the replies.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.path[:] = pickle.load(sys.stdin.buffer)
    session: Any = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        command, *arguments = pickle.load(sys.stdin.buffer)
        try:
            if command == "open":
                session = None  # Free the last model first.
                session, outputs = _open(*arguments), None
            else:
                outputs = _COMMANDS[command](session, *arguments)
            reply = pickle.dumps((None, outputs), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            reply = pickle.dumps((str(error) or type(error).__name__, None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
