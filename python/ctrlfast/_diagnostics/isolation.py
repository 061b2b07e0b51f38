"""Calls in a child process, so that a crash, a hang or a poisoned CUDA context costs one result."""

import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Unavailable(RuntimeError):
    """What was asked for cannot run on this machine, which is no fault."""


class Failure(RuntimeError):
    """A call raised, crashed or ran out of time."""


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def check_timeout(seconds: float) -> None:
    if not 0 < seconds <= 1e6:
        raise ValueError(f"timeout must be above 0 and at most a million seconds, not {seconds}")


class Worker:
    """A child process that starts when it is needed, and again after any failure.

    It is a fresh interpreter, since CUDA does not survive a fork and multiprocessing's spawn would
    run the caller's script again. With `threads`, it is kept to so many cores.
    """

    def __init__(self, timeout: float, threads: int | None = None) -> None:
        check_timeout(timeout)
        self.timeout, self.threads = timeout, threads
        self._process: subprocess.Popen[bytes] | None = None
        self._closed, self._lock = False, threading.Lock()

    def _start(self) -> subprocess.Popen[bytes]:
        environment = {
            **os.environ,
            **dict.fromkeys(_THREAD_VARIABLES if self.threads else (), str(self.threads)),
            "PYTHONPATH": os.pathsep.join(sys.path),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self._pipe, theirs = multiprocessing.connection.Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        with theirs:
            program = f"import {__name__} as worker; worker.serve({theirs.fileno()})"
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
            )
        if self.threads and hasattr(os, "sched_setaffinity"):
            # XLA sizes its thread pool by the cores that it may use.
            os.sched_setaffinity(process.pid, sorted(os.sched_getaffinity(0))[-self.threads :])
        return process

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a module's function in the child. It raises `Unavailable` or `Failure`."""
        with self._lock:
            if self._closed:
                raise Failure("stopped")
            process = self._process = self._process or self._start()
        try:
            self._pipe.send((function, args, kwargs))
            if self._pipe.poll(self.timeout):
                reply = self._pipe.recv()
            else:
                reply = Failure(f"no answer in {self.timeout:g} s")
        except (EOFError, OSError):
            status = process.wait()
            self._log.seek(0)
            words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            reply = Failure(": ".join([f"crashed ({cause})", *words])[:300])
        if isinstance(reply, Failure):
            self.stop()
        if isinstance(reply, Failure | Unavailable):
            raise reply
        return reply

    def stop(self) -> None:
        """End the child. The next call gets a new one."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            self._pipe.close()
            self._log.close()

    def interrupt(self) -> None:
        """From any thread: fail the call in progress, and all later ones."""
        with self._lock:
            self._closed = True
            if process := self._process:
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def serve(descriptor: int) -> None:
    """The child's loop. It ends with an EOFError if the parent goes away."""
    pipe = multiprocessing.connection.Connection(descriptor)
    while True:
        function, args, kwargs = pipe.recv()
        try:
            reply = function(*args, **kwargs)
        except Unavailable as reason:
            reply = reason
        except Exception as error:
            reply = Failure(describe(error))
        pipe.send(reply)
