"""The pytest-benchmark suite: value and gradient, float32, one thread, default precision."""

import functools

import pytest
import torch

import ctrlfast as cf
from bench.kernels.cases import CASES
from bench.kernels.contenders import NAMES, OURS, TUNED, contender, runs
from bench.timing import graphed, median_seconds, synchronised

# Calls in one CUDA graph, so that waiting for the device is a small part of a replay.
GRAPH_CALLS = 20

# A CPU's speed drifts, so the close contenders alternate, and each keeps its best turn.
CPU_TURNS = 7

prepared = functools.lru_cache(len(NAMES))(contender)


def pytest_generate_tests(metafunc):
    device = metafunc.config.getoption("--device")
    entries = [
        pytest.param(case, name, device, id=f"{case.name}-{name}-{turn}")
        for case in CASES
        # The cases with no CPU target take seconds a call, too long for more than one turn.
        for turn in range(CPU_TURNS if device == "cpu" and case.cpu_target else 1)
        for name in (NAMES if turn == 0 else (OURS, *TUNED, "jax"))
        if runs(case, name, device)
    ]
    metafunc.parametrize(("case", "name", "device"), entries)


def test_speed(benchmark, case, name, device):
    torch.set_num_threads(1)
    cf.set_num_threads(1)
    entry = prepared(case, name, device)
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
