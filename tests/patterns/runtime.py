"""Every risky call is a named step in a worker process. One that kills the worker is an error when the job is rerun."""

import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.support import session

PATIENCE = 15  # CPU seconds; the timer then kills a step that hangs
# Some models crash ONNX Runtime on many feeds. With these imported, a new worker starts at once.
PRELOADED = ["onnx.reference.ops", "symdims._api", "symdims.passes", "tests.patterns.oracle"]
_worker = {}


def attempt(step, function, *arguments):
    """The function's result, or its exception."""
    if step in _worker["fatal"]:
        return RuntimeError("it kills the process, or hangs")
    _worker["step"].value = step.encode()
    signal.setitimer(signal.ITIMER_PROF, PATIENCE)
    try:
        return function(*arguments)
    except Exception as error:
        return error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        _worker["step"].value = b""


def failed(result):
    return isinstance(result, Exception)


def runner(label, model, optimized=False):
    """A function of a feed's name and the feed, which gives the outputs or an exception."""
    label += " with optimizations" if optimized else ""
    loaded = attempt(f"loading {label}", session, model, optimized)
    return lambda name, feed: loaded if failed(loaded) else attempt(f"{label} on {name}", loaded.run, None, feed)


def _start(step):
    _worker["step"] = step


def _work(job, argument, fatal):
    _worker["fatal"] = fatal
    return job(argument)


class Worker:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(PRELOADED)
        self.step = self.context.Array("c", 2000, lock=False)
        self.start()

    def start(self):
        self.pool = ProcessPoolExecutor(1, self.context, _start, (self.step,))

    def run(self, job, argument):
        fatal = set()
        while True:
            try:
                return self.pool.submit(_work, job, argument, fatal).result()
            except BrokenProcessPool:
                step = self.step.value.decode()
                self.start()
                if not step:
                    raise
                fatal.add(step)

    def close(self):
        self.pool.shutdown()
