"""What this build can run on."""

from typing import Any

from ctrlfast import _native
from ctrlfast._rates import threads, tuning


def info() -> dict[str, Any]:
    """Which kernels this process has.

    The keys are "cuda_built", "cuda_available", "cuda_tuned" (whether settings that `tune` saved
    are in use), "cpu_isa" and "threads".
    """
    return {
        "cuda_built": _native.cuda_built(),
        "cuda_available": _native.cuda_device_count() > 0,
        "cuda_tuned": tuning.load(),
        "cpu_isa": _native.cpu_isa(),
        "threads": threads.num_threads(),
    }
