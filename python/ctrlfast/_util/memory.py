"""Refusing work that cannot fit in memory."""

import contextlib
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PROCESS = Path("/proc/self")
_CGROUPS = Path("/sys/fs/cgroup")
# Reading the limits takes longer than work of this size.
_ALWAYS_FITS = 2**24


def check_memory(n_bytes: float, what: str, remedy: str, like: Any = None) -> None:
    """Refuse work that needs more memory than this process can still get, before it allocates.

    `like` is an array where the work will be. If that is on a GPU, the GPU's memory counts.
    """
    if n_bytes <= _ALWAYS_FITS:
        return
    room, holder = min(_device_rooms(like) or _host_rooms())
    if n_bytes > room:
        raise ValueError(
            f"{what} would take {n_bytes / 1e9:,.2f} GB of memory, and {holder} leaves "
            f"{max(room, 0) / 1e9:,.2f} GB: {remedy}"
        )


def _device_rooms(like: Any) -> list[tuple[int, str]]:
    """What is left on the GPU of a CuPy array or a tensor, with the free blocks of its pool."""
    if getattr(like, "is_cuda", False):
        cuda, device = sys.modules["torch"].cuda, like.device
        pooled = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return [(cuda.mem_get_info(device)[0] + pooled, "the GPU")]
    if (cupy := sys.modules.get("cupy")) is None or not isinstance(like, cupy.ndarray):
        return []
    with like.device as device:
        pool = cupy.get_default_memory_pool()
        limit = [(pool.get_limit() - pool.used_bytes(), "CuPy's limit")] if pool.get_limit() else []
        return [(device.mem_info[0] + pool.free_bytes(), "the GPU"), *limit]


def _host_rooms() -> Iterator[tuple[int, str]]:
    """What each limit leaves beside this process's present use, and the limit's name."""
    page = os.sysconf("SC_PAGE_SIZE")
    mapped = held = data = 0
    with contextlib.suppress(OSError):  # only Linux has this file
        pages = (_PROCESS / "statm").read_text().split()
        mapped, resident, from_files, _, _, data = (page * int(count) for count in pages[:6])
        held = resident - from_files
    yield page * os.sysconf("SC_PHYS_PAGES") - held, "this machine"
    for limit in _container_limits():
        yield limit - held, "the container's limit"
    for kind, used, flag in (
        (resource.RLIMIT_AS, mapped, "-v"),
        (resource.RLIMIT_DATA, data, "-d"),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - used, f"the process's limit (ulimit {flag})"


def _container_limits() -> Iterator[int]:
    """The memory limits of this process's control group and of those above it."""
    with contextlib.suppress(OSError):
        for line in (_PROCESS / "cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            # Version 1 names its controllers, and mounts each apart. Version 2 does neither.
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
                    yield int((_CGROUPS / controllers / folder / name).read_text())
