"""How many threads the CPU kernels use, and the limits that this count follows."""

import operator
import os
import sys

import threadpoolctl

from ctrlfast import _native

_MAX_THREADS = 1024

# The DataLoader worker, by process id, that has taken its count. A forked child has another id.
_settled_worker = 0


def set_num_threads(n: int) -> None:
    """Set the threads of the CPU kernels, for the whole process.

    The default is OMP_NUM_THREADS, else the cores that the affinity mask and a container's CPU
    quota allow. ``threadpoolctl.threadpool_limits`` sets the count too, and a PyTorch DataLoader
    worker starts with PyTorch's count there, which is 1.

    Parameters
    ----------
    n : int
        The number of threads, at least 1.
    """
    if not 1 <= operator.index(n) <= _MAX_THREADS:
        raise ValueError(f"n must be between 1 and {_MAX_THREADS}, not {n}")
    _follow_data_loader()
    _native.set_threads(n)


def num_threads() -> int:
    """The threads that the next call may use."""
    _follow_data_loader()
    return _native.threads()


def _follow_data_loader() -> None:
    # Nothing announces that a process has become a worker, so this runs before each threaded job.
    global _settled_worker
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    if worker_info and worker_info() and _settled_worker != os.getpid():
        _settled_worker = os.getpid()
        _native.set_threads(min(sys.modules["torch"].get_num_threads(), _MAX_THREADS))


def _default_threads() -> int:
    # OpenMP allows a list, one count per level of nesting.
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    import joblib

    return joblib.cpu_count()


class _Controller(threadpoolctl.LibController):
    """The kernels' pool, as threadpoolctl sees it."""

    user_api = internal_api = "ctrlfast"
    filename_prefixes = ("_native",)
    check_symbols = ("ctrlfast_thread_pool",)

    def get_num_threads(self) -> int:
        return num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        # Other pools take any number, and a limit meant for all of them must not raise here.
        wanted = num_threads if num_threads > 0 else _default_threads()
        set_num_threads(min(wanted, _MAX_THREADS))

    def get_version(self) -> str:
        return sys.modules["ctrlfast"].__version__


_native.set_threads(min(_default_threads(), _MAX_THREADS))
_native.set_thread_hook(_follow_data_loader)
threadpoolctl.register(_Controller)
