"""The child process that runs ONNX Runtime. It is started as a script, and imports nothing of symdims."""

import os
import pickle
import sys
from typing import Any


def _open(path: str, default_options: bool) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not default_options:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # This order runs a Shape node as soon as it can, so that a probe keeps no tensor alive.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=False)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a kernel prints must not end up among the replies.
    sys.path[:] = pickle.load(sys.stdin.buffer)
    session: Any = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        command, *arguments = pickle.load(sys.stdin.buffer)
        try:
            if command == "open":
                session = None  # Free the last model first.
                session, outputs = _open(*arguments), None
            else:
                outputs = session.run(None, *arguments)
            reply = pickle.dumps((None, outputs))
        except Exception as error:
            reply = pickle.dumps((str(error) or type(error).__name__, None))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    _serve()
