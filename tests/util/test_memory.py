"""Work is refused by the tightest of the machine's, the container's and the process's limits."""

import os
import resource

import pytest

from ctrlfast._util import memory
from ctrlfast._util.memory import check_memory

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


def assert_room(megabytes, holder):
    check_memory((megabytes - 10) * MB, "the work", "do less")
    with pytest.raises(ValueError, match=f"the work would take .* GB of memory.*{holder}.*do less"):
        check_memory((megabytes + 10) * MB, "the work", "do less")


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
