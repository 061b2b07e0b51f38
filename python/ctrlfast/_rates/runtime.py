"""What this build can run on."""

from typing import Any

from ctrlfast import _native
from ctrlfast._rates import threads, tuning


def info() -> dict[str, Any]:
    """Which kernels this process has.

    Returns
    -------
    dict
        "cuda_built" says whether the CUDA kernels were compiled, "cuda_available" whether they have
        a GPU to run on, and "cuda_tuned" whether settings that ``tune`` saved are in use. "cpu_isa"
        names the instruction set of the CPU kernels, and "threads" is their number of threads.
    """
    return {
        "cuda_built": _native.cuda_built(),
        "cuda_available": _native.cuda_device_count() > 0,
        "cuda_tuned": tuning.load(),
        "cpu_isa": _native.cpu_isa(),
        "threads": threads.num_threads(),
    }
