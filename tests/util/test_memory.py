"""Work is refused by the tightest of the machine's, the container's and the process's limits."""

import os
import resource
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._util import memory
from ctrlfast._util.memory import check_memory
from device_standin import STANDIN, Device

MB = 10**6


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes files of a made-up /proc/self and /sys/fs/cgroup. The process holds 100 MB."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    pages = 100 * MB // os.sysconf("SC_PAGE_SIZE")
    write("self/statm", f"{3 * pages} {2 * pages} {pages} 1 0 {pages} 0")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path / "self")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path / "cgroup")
    return write


def assert_room(megabytes, holder, like=None):
    check_memory((megabytes - 10) * MB, "the work", "do less", like)
    with pytest.raises(ValueError, match=f"the work would take .* GB of memory.*{holder}.*do less"):
        check_memory((megabytes + 10) * MB, "the work", "do less", like)


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 500 * MB}),
        ("0::/hidden/by/the/container", {"memory.max": 500 * MB}),
        ("5:cpu:/c\n4:memory:/a", {"memory/a/memory.limit_in_bytes": 500 * MB}),
    ],
)
def test_a_containers_limit(system, groups, limits):
    system("self/cgroup", groups)
    for name, limit in limits.items():
        system(f"cgroup/{name}", f"{limit}\n")
    assert_room(400, "container")


@pytest.mark.parametrize(("kind", "room"), [(resource.RLIMIT_AS, 200), (resource.RLIMIT_DATA, 400)])
def test_a_processes_limit(system, monkeypatch, kind, room):
    def limit(asked):
        return (500 * MB if asked == kind else resource.RLIM_INFINITY, resource.RLIM_INFINITY)

    monkeypatch.setattr(resource, "getrlimit", limit)
    assert_room(room, "ulimit")


def test_the_machines_memory(system):
    assert_room(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // MB - 100, "machine")


@pytest.fixture
def gpu(monkeypatch):
    """The stand-in for CuPy, on a GPU with 300 MB free."""
    monkeypatch.setitem(sys.modules, "cupy", STANDIN)
    monkeypatch.setattr(Device, "mem_info", (300 * MB, 1000 * MB))
    return STANDIN


def test_a_cupy_array_has_the_room_of_its_gpu_and_its_pool(system, gpu, monkeypatch):
    system("self/cgroup", "0::/")
    system("cgroup/memory.max", str(150 * MB))
    like, pool = gpu.zeros(1), gpu.get_default_memory_pool()
    monkeypatch.setattr(pool, "free_bytes", lambda: 200 * MB)
    assert_room(500, "the GPU", like)
    assert_room(50, "container", np.zeros(1))
    monkeypatch.setattr(pool, "get_limit", lambda: 400 * MB)
    assert_room(400, "CuPy's limit", like)


def test_a_cuda_tensor_has_the_room_of_its_gpu_and_its_pool(monkeypatch):
    cuda = pytest.importorskip("torch").cuda
    monkeypatch.setattr(cuda, "mem_get_info", lambda device: (300 * MB, 1000 * MB))
    monkeypatch.setattr(cuda, "memory_reserved", lambda device: 250 * MB)
    monkeypatch.setattr(cuda, "memory_allocated", lambda device: 50 * MB)
    assert_room(500, "the GPU", SimpleNamespace(is_cuda=True, device="cuda:0"))


@pytest.mark.parametrize(
    "model",
    [cf.CTRLMSP(10**6), cf.CTRLSSP(10**6), cf.CTRLMSP(10**6, solver="gdmax"), cf.PCAGame(3000)],
    ids=repr,
)
def test_a_fit_on_a_gpu_is_held_to_its_memory(gpu, model):
    width = 3000 if isinstance(model, cf.PCAGame) else 100
    X, y = cf.datasets.make_subspaces(5, width, [2, 2], random_state=0)
    with pytest.raises(ValueError, match=r"the GPU leaves 0\.30 GB"):
        model.fit(gpu.asarray(X), y)
