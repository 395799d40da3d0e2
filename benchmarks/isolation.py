"""Run a job in a child process, since tools crash, hang, print and drop files."""

from __future__ import annotations

import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

T = TypeVar("T")


class Failure(Exception):
    """The job raised an error, died or ran out of time."""


class Timeout(Failure):
    pass


def isolated(job: Callable[[], T], limit: float | None = None) -> T:
    """Return the result of `job`, which may take `limit` seconds. The child is forked, so it imports nothing."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, receiver:
        process = multiprocessing.get_context("fork").Process(target=_work, args=(job, folder, sender))
        process.start()
        sender.close()
        try:
            if not receiver.poll(limit):
                raise Timeout(f"no answer in {limit:g} s")
            result: T | Failure = receiver.recv()
        except EOFError:
            raise Failure("the process died") from None
        finally:
            process.kill()
            process.join()
    if isinstance(result, Failure):
        raise result
    return result


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _work(job: Callable[[], object], folder: str, sender: Connection) -> None:
    gc.freeze()  # or each tool would pay for collecting the modules of all the others
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)
    try:
        sender.send(job())
    except Exception as error:
        sender.send(Failure(one_line(error)))
