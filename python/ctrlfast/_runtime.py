"""What this build can run on, and how many threads it uses."""

import operator
import os
from typing import Any

from ctrlfast import _native, _tuning

_MAX_THREADS = 1024


def info() -> dict[str, Any]:
    """Which kernels this process has.

    The keys are "cuda_built", "cuda_available", "cuda_tuned" (whether settings that `tune` saved
    are in use), "cpu_isa" and "threads".
    """
    return {
        "cuda_built": _native.cuda_built(),
        "cuda_available": _native.cuda_device_count() > 0,
        "cuda_tuned": _tuning.load(),
        "cpu_isa": _native.cpu_isa(),
        "threads": _native.threads(),
    }


def set_num_threads(n: int) -> None:
    """Set the threads of the CPU kernels. The default is OMP_NUM_THREADS, else the usable cores."""
    if not 1 <= operator.index(n) <= _MAX_THREADS:
        raise ValueError(f"n must be between 1 and {_MAX_THREADS}, not {n}")
    _native.set_threads(n)


def _default_threads() -> int:
    # OpenMP allows a list, one count per level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


set_num_threads(min(_default_threads(), _MAX_THREADS))
