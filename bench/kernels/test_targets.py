"""The pytest-benchmark suite: value and gradient, float32, one thread, default precision."""

import pytest
import torch

import ctrlfast as cf
from bench.kernels.cases import CASES
from bench.kernels.contenders import NAMES, OURS, TUNED, contender, runs
from bench.timing import graphed, median_seconds, synchronised

# Calls in one CUDA graph, so that waiting for the device is a small part of a replay.
GRAPH_CALLS = 20


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_speed(benchmark, request, case, name):
    device = request.config.getoption("--device")
    if not runs(case, name, device):
        pytest.skip("this implementation has no such case")
    torch.set_num_threads(1)
    cf.set_num_threads(1)
    entry = contender(case, name, device)
    assert entry.error < 1e-3

    call, steps = entry.call, entry.steps
    if device == "cuda" and (name == OURS or name in TUNED):
        benchmark.extra_info["eager"] = median_seconds(call, device) / steps
        repeats = GRAPH_CALLS if steps == 1 else 1
        try:
            call, steps = graphed(call, repeats), steps * repeats
        except RuntimeError:
            if name == OURS:
                raise
            pytest.skip("PyTorch cannot capture this method")
    benchmark.group = case.name
    benchmark.extra_info.update(name=name, error=entry.error, steps=steps)
    benchmark(synchronised(call, device))
