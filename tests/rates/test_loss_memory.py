"""Shapes that exhaust memory in other losses, by the growth of a fresh process's peak size.

The kernels allocate outside Python, where tracemalloc does not see. Run as a script, this file
measures one case.
"""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ctrlfast as cf

STATUS = Path("/proc/self/status")


def resident_bytes(field):
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", STATUS.read_text())[0])


def growth(classes, n, d, k):
    rng = np.random.default_rng(0)
    Z = rng.standard_normal((n, d), np.float32)
    Z /= d**0.5
    if classes == "soft":
        named = {"membership": rng.random((n, k), np.float32)}
    else:
        y = np.arange(n) % (10 * (k - 1) if classes == "lopsided" else k)
        named = {"y": np.minimum(y, k - 1)}
    cf.set_num_threads(1)
    before = resident_bytes("VmRSS")
    value, _ = cf.rate_reduction(Z, **named, eps_sq=0.5, return_grad=True, backend="native")
    assert np.isfinite(value)
    return resident_bytes("VmHWM") - before


@pytest.mark.skipif(not STATUS.exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize(
    ("case", "most_floats"),
    [
        # Padding to the largest class would take ten times n·d.
        pytest.param(("lopsided", 200_000, 32, 11), 2 * 200_000 * 32, id="mcr2 7"),
        # One d×d matrix would be past this.
        pytest.param(("even", 200, 2048, 100), 2048**2 * 0.9, id="ReduNet 2"),
        # A k×n×d array would be 32 times this, and a k×d×d one 4 times.
        pytest.param(("soft", 1024, 128, 1024), 4 * 1024**2, id="CPP"),
    ],
)
def test_extra_memory_is_bounded(case, most_floats):
    command = [sys.executable, __file__, *map(str, case)]
    assert 0 < int(subprocess.check_output(command)) < 4 * most_floats


if __name__ == "__main__":
    print(growth(sys.argv[1], *map(int, sys.argv[2:])))
