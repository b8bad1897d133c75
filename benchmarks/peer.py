"""weldnn and its peers prepare side by side in processes of their own, and are timed one at a time."""

import contextlib
import fcntl
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.cases import Case


def relative_error(outputs, references):
    """The worst output's ‖y − reference‖ / ‖reference‖."""
    pairs = zip(outputs, references, strict=True)
    return float(
        np.max([np.linalg.norm((y - r).astype(np.float32)) / np.linalg.norm(r.astype(np.float32)) for y, r in pairs])
    )


class Peer:
    """A running peer process."""

    def __init__(self, module, cases, folder):
        command = [sys.executable, "-m", f"benchmarks.{module}", str(folder), *map(str, cases)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._name = " ".join([module, *map(str, cases)])

    def wait_until_prepared(self, deadline=None):
        """One that is not prepared by then is ended."""
        left = None if deadline is None else max(0, deadline - time.monotonic())
        if not select.select([self._process.stdout], [], [], left)[0]:
            print(f"{self._name}: not prepared in time", flush=True)
            self._process.kill()
        self._process.stdout.readline()

    def measure(self):
        """For each case, the peer's figures. A peer that failed has said why, and has none."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        return json.loads(self._process.stdout.readline() or "{}")

    def dismiss(self):
        self._process.stdin.close()

    def wait_until_gone(self):
        self._process.stdout.close()
        self._process.wait()


def serve(prepare):
    """The peer process. `prepare(case, folder)` gives the function that measures."""
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        prepared = {text: prepare(Case.parse(text), Path(sys.argv[1])) for text in sys.argv[2:]}
        print("prepared", file=answers, flush=True)
        if sys.stdin.readline():
            print(json.dumps({text: measure() for text, measure in prepared.items()}), file=answers, flush=True)
            sys.stdin.read()  # Leaving would disturb the next peer's timing.


@contextlib.contextmanager
def gpu_alone(folder):
    """Keeps the others off the GPU while this one times its own candidates. Gives the locked file."""
    with open(folder / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield lock
