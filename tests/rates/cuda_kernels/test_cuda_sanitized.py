"""The CUDA sources under AddressSanitizer, with each workspace array in its own allocation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from places import shim_module

# Every kernel, with ragged edges. Sanitized code is slow, so this leaves out the long sweeps.
CASES = {
    "test_cuda_rates.py": [
        "crowded and float32 and orders_of_small",
        "crowded and five_families and not panels and not forward",
        "crowded and (sorts or many_small or membership or soft_class or redone and staged)",
        "h100 and float32 and (around_the_panels and shape1 or lengths and 129)",
        "h100 and strides and fused",
        "h100 and not reverse and float32 and many_parts and 4097-1-",
    ],
    "test_cuda_stages.py": [
        "h100 and float32 and (grams or factors_read or stiefel)",
        "h100 and float32 and follows and (sizes0 or sizes1 or sizes4)",
        "h100 and (bad_input or redoes)",
    ],
    "test_cuda_redo.py": [
        "crowded and every_kind and float16",
        "h100 and (gram_absorbed and 170 or moments)",
    ],
    "test_cuda_masks.py": [
        "crowded and both and (either_side and not 135 or soft and float32 or grams)",
        "crowded and (five_families and float32 or other_types or collapsed and staged or sorted)",
        "h100 and (keep_no_row or entry_that_fails)",
    ],
    "test_cuda_hessian.py": [
        "crowded and (five_families and float32 or either_side and 70 and True)",
        "h100 and (one_direction or no_term or entry_that_fails)",
    ],
    "test_cuda_limits.py": ["h100 and (bad_label or bad_weight)"],
    "test_cuda_tensor_cores.py": ["crowded and (float32 and ragged and shape1 or classes)"],
    "../test_rate_precision.py": ["shim"],
}


@pytest.mark.parametrize("file", CASES)
def test_kernels_stay_in_bounds(file):
    folder = Path(shim_module().__file__).resolve().with_name("asan")
    if not (folder / "runtime.txt").exists():
        pytest.skip("the sanitized shim needs Linux, GCC and libasan")
    environment = {
        **os.environ,
        "CTRLFAST_SHIM": str(folder),
        "LD_PRELOAD": (folder / "runtime.txt").read_text().strip(),
        "ASAN_OPTIONS": "detect_leaks=0:redzone=256:malloc_context_size=0",
    }
    cases = [str(Path(__file__).parent / file), "-k", " or ".join(CASES[file])]
    command = [sys.executable, "-m", "pytest", "-qxs", "-p", "no:cacheprovider", *cases]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[:4000]
