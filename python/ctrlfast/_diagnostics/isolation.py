"""Calls in a child process, so that a crash, a hang or a poisoned CUDA context costs one result."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

from joblib.externals import loky

T = TypeVar("T")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# A child that gets no call for this long ends, so none outlives a parent that was killed.
_IDLE_SECONDS = 60


class Unavailable(RuntimeError):
    """What was asked for cannot run on this machine, which is no fault."""


class Failure(RuntimeError):
    """A call raised, crashed or ran out of time."""


def describe(error: BaseException) -> str:
    """An exception on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


class Worker:
    """A child process that starts when it is needed, and again after any failure.

    loky starts a fresh interpreter, which CUDA needs, and does not run the caller's script again.
    With `threads`, the child is kept to so many cores.
    """

    def __init__(self, timeout: float, threads: int | None = None) -> None:
        if not 0 < timeout <= 1e6:
            raise ValueError(f"timeout must be above 0 and at most 1e6 seconds, not {timeout}")
        self.timeout, self.threads = timeout, threads
        self._executor: loky.ProcessPoolExecutor | None = None

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function in the child. Any error comes back as `Unavailable` or `Failure`."""
        environment = dict.fromkeys(_THREAD_VARIABLES if self.threads else (), str(self.threads))
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        environment |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        executor = self._executor = self._executor or loky.ProcessPoolExecutor(
            1, timeout=_IDLE_SECONDS, env=environment
        )
        try:
            return executor.submit(_call, self.threads, function, *arguments).result(self.timeout)
        except Unavailable:
            raise
        except Exception as error:
            self.stop()
            if isinstance(error, TimeoutError):
                raise Failure(f"no answer in {self.timeout:g} s") from None
            if isinstance(error, loky.BrokenProcessPool):
                exit_codes = re.findall(r"\{(.*?)\}", str(error))
                raise Failure(f"crashed ({', '.join(exit_codes)})") from None
            raise Failure(str(error)) from None

    def stop(self, kill: bool = True) -> None:
        """End the child, from any thread. The next call gets a new one."""
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(kill_workers=kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self.stop(kill=error_type is not None)


def _call(threads: int | None, function: Callable[..., T], *arguments: Any) -> T:
    # Benchmarks hold large arrays on purpose, which loky would take for a leak, and restart.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    if threads and hasattr(os, "sched_setaffinity"):
        # XLA sizes its thread pool by the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    try:
        return function(*arguments)
    except Unavailable:
        raise
    except Exception as error:
        # A framework's own exception would make the parent import that framework.
        raise Failure(describe(error)) from None
