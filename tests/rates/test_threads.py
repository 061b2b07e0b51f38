"""The CPU kernels' threads: their results, the limits that they follow, and Ctrl-C."""

import concurrent.futures
import os
import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest
import threadpoolctl

import ctrlfast as cf
from svd_oracle import assert_close, unit_rows

OPTIONS = {"eps_sq": 0.5, "return_grad": True}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or /sys")


@pytest.fixture
def set_threads():
    before = cf.info()["threads"]
    yield cf.set_num_threads
    cf.set_num_threads(before)


def run(program, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    environment |= {"OPENBLAS_NUM_THREADS": "1", **variables}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    subprocess.run(command, env=environment, timeout=300, check=True)


def threaded_calls():
    rng = np.random.default_rng(4)
    tall, batch, tiny = (
        unit_rows(rng, 6000, 90),
        unit_rows(rng, 70, 60, 40),
        unit_rows(rng, 999, 6, 4),
    )
    skewed = rng.choice(6, 6000, p=[0.9, 0.03, 0.03, 0.03, 0.01, 0])
    square, soft = unit_rows(rng, 620, 600), rng.random((600, 7))
    return [
        lambda: cf.coding_rate(batch, **OPTIONS),
        lambda: cf.coding_rate(tiny, **OPTIONS),
        lambda: cf.coding_rate(tall, **OPTIONS),
        lambda: cf.coding_rate(tall.T, **OPTIONS),
        lambda: cf.coding_rate(square, **OPTIONS),
        lambda: cf.rate_reduction(tall, skewed, **OPTIONS),
        lambda: cf.rate_reduction(tall, np.arange(6000) % 90, **OPTIONS),
        lambda: cf.rate_distance(tall, tall[::-1], skewed, **OPTIONS)[1],
        lambda: cf.rate_reduction(tall[:600], membership=soft, **OPTIONS)[1],
    ]


def test_threads_agree_with_one_and_repeat_their_bits(set_threads):
    for call in threaded_calls():
        set_threads(1)
        alone = call()
        set_threads(3)
        first, second = call(), call()
        assert_close(first, alone, 1e-4)
        assert all(map(np.array_equal, first, second))


def test_callers_may_overlap(set_threads):
    set_threads(2)
    calls = threaded_calls()[:3] * 3
    with concurrent.futures.ThreadPoolExecutor(3) as callers:
        results = list(callers.map(lambda call: call(), calls))
    for call, result in zip(calls, results, strict=True):
        assert all(map(np.array_equal, result, call()))


def test_an_error_in_a_worker_reaches_the_caller(set_threads):
    set_threads(3)
    Z, y = unit_rows(np.random.default_rng(0), 200, 60, 40), np.zeros((200, 60), int)
    y[150, 3] = 9
    with pytest.raises(ValueError, match="label 9"):
        cf.rate_reduction(Z, y, eps_sq=0.5, n_classes=2)
    assert np.isfinite(cf.coding_rate(Z, eps_sq=0.5)).all()


FORKS = """
import os, numpy as np, ctrlfast as cf
assert cf.info()["threads"] == 3
Z = np.random.default_rng(0).standard_normal((300, 60, 40))
before = cf.coding_rate(Z, eps_sq=0.5)
if os.fork() == 0:
    os._exit(0 if np.array_equal(cf.coding_rate(Z, eps_sq=0.5), before) else 1)
assert os.wait()[1] == 0
"""


def test_threads_follow_the_environment_and_survive_fork():
    run(FORKS, OMP_NUM_THREADS="3")


def share_of_other_threads():
    Z = np.broadcast_to(unit_rows(np.random.default_rng(0), 200, 100), (400, 200, 100))
    process, own = time.process_time(), time.thread_time()
    cf.coding_rate(Z, eps_sq=0.5)
    return 1 - (time.thread_time() - own) / (time.process_time() - process)


def test_threadpoolctl_lists_limits_and_restores_the_pool(set_threads):
    set_threads(3)
    (pool,) = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "ctrlfast"]
    assert (pool["num_threads"], pool["version"]) == (3, cf.__version__)
    with threadpoolctl.threadpool_limits(1):
        assert cf.info()["threads"] == 1
    for limit, api, expected in [(2, "ctrlfast", 2), (5000, "ctrlfast", 1024), (1, "blas", 3)]:
        with threadpoolctl.threadpool_limits(limit, api):
            assert cf.info()["threads"] == expected
    assert cf.info()["threads"] == 3


@on_linux
def test_the_default_follows_a_containers_quota():
    run("""
        import builtins, io, os
        quota, opened, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
        builtins.open = lambda path, *a, **k: (
            io.StringIO("250000 100000") if path == quota else opened(path, *a, **k)
        )
        os.path.exists = lambda path: path == quota or exists(path)
        os.cpu_count, os.sched_getaffinity = lambda: 64, lambda pid: set(range(64))
        import ctrlfast
        assert ctrlfast.info()["threads"] == 3
    """)


class ThreadsInAWorker:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        share = share_of_other_threads()
        before = cf.info()["threads"]
        cf.set_num_threads(2)
        share_of_other_threads()
        return share, before, cf.info()["threads"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loader_worker_starts_with_one_thread(set_threads, monkeypatch, start):
    data = pytest.importorskip("torch.utils.data")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    set_threads(3)
    loader = data.DataLoader(ThreadsInAWorker(), None, num_workers=1, multiprocessing_context=start)
    ((share, before, after),) = loader
    assert share < 0.1
    assert (before, after, cf.info()["threads"]) == (1, 2, 3)


@on_linux
@pytest.mark.parametrize(("spare_mb", "stack_mb"), [(40, 8), (400, 8), (400, 1024)])
def test_threads_that_cannot_start_do_not_fail_the_call(spare_mb, stack_mb):
    # glibc reads the size of a thread's stack when the process starts.
    program = f"""
        import os, resource, numpy as np, ctrlfast as cf
        Z = np.random.default_rng(0).standard_normal((8000, 256), "f4")
        cf.set_num_threads(64)
        _, most = resource.getrlimit(resource.RLIMIT_AS)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + ({spare_mb} << 20), most))
        limited = cf.coding_rate(Z, eps_sq=1.0)
        assert len(os.listdir("/proc/self/task")) < 64
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        assert abs(limited / cf.coding_rate(Z, eps_sq=1.0) - 1) < 1e-6
    """
    run(f"""
        import os, resource, sys
        resource.setrlimit(resource.RLIMIT_STACK, ({stack_mb} << 20,) * 2)
        os.execv(sys.executable, [sys.executable, "-c", {textwrap.dedent(program)!r}])
    """)


def endless(*shape):
    """Far more work than a test has time for, in little memory."""
    return np.broadcast_to(np.float32(0.01), shape)


LONG_CALLS = {
    "tall": lambda: cf.coding_rate(endless(2**30, 256), eps_sq=1),
    "wide": lambda: cf.coding_rate(endless(256, 2**30), eps_sq=1),
    "batch": lambda: cf.coding_rate(endless(2**22, 400, 200), eps_sq=1),
    "lanes": lambda: cf.coding_rate(endless(2**28, 64, 16), eps_sq=1),
    "classes": lambda: cf.class_rates(endless(2**20, 2**14), np.arange(2**20) % 999, eps_sq=1),
    "soft": lambda: cf.class_rates(endless(2**14, 128), membership=endless(2**14, 2**16), eps_sq=1),
    "moments": lambda: cf.ClassMoments(1).update(endless(2**22, 2048), np.zeros(2**22, int)),
    "logdet": lambda: cf.logdet(np.broadcast_to(np.eye(500, dtype="f"), (2**20, 500, 500))),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_long_call(set_threads, name, threads):
    set_threads(threads)
    Z = unit_rows(np.random.default_rng(0), 3000, 100)
    expected = cf.coding_rate(Z, eps_sq=0.5)

    def interrupt(*_):
        # A handler may call the kernels itself.
        assert cf.coding_rate(Z, eps_sq=0.5) == expected
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGPROF, interrupt)
    try:
        signal.setitimer(signal.ITIMER_PROF, 0.05)
        with pytest.raises(KeyboardInterrupt):
            LONG_CALLS[name]()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert cf.coding_rate(Z, eps_sq=0.5) == expected
