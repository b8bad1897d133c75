"""Calls in other Python processes. Those run this module, and so need no `__main__` guard in the caller's script."""

import os
import pickle
import queue
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any


class Stopped(Exception):
    """A worker ended during a call. The argument is its exit status."""


@contextmanager
def workers(
    variables: Mapping[str, str] = {}, descriptors: Sequence[int] = (), at_once: int = 0
) -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, for any thread. It starts another worker when none is idle."""
    idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
    paths = os.pathsep.join(path or os.getcwd() for path in sys.path)
    environment = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1", **variables}

    def start() -> subprocess.Popen[bytes]:
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        worker = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, env=environment, pass_fds=descriptors, start_new_session=True
        )
        started.callback(worker.communicate)
        started.callback(worker.kill)
        return worker

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            worker = idle.get_nowait()
        except queue.Empty:
            worker = start()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((function, arguments), worker.stdin)
            worker.stdin.flush()
            result = pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise Stopped(worker.wait()) from None
        idle.put(worker)
        return result

    with ExitStack() as started:
        for _ in range(at_once):
            idle.put(start())
        yield call


def _serve() -> None:
    """Does what comes in, until the caller goes."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the caller is killed, end without a traceback.
    with os.fdopen(0, "rb") as requests, os.fdopen(os.dup(1), "wb") as results:
        os.dup2(2, 1)  # What a function prints must not get among the results.
        while requests.peek(1):
            function, arguments = pickle.load(requests)
            pickle.dump(function(*arguments), results)
            results.flush()


if __name__ == "__main__":
    _serve()
