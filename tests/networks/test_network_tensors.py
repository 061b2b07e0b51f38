"""Rows cross between PyTorch and CuPy without either reading the other's freed memory."""

from types import SimpleNamespace

import numpy as np
import pytest

from device_standin import real_cupy

torch = pytest.importorskip("torch")

from ctrlfast._networks.tensors import as_array, as_tensor, write_across  # noqa: E402


def test_the_target_is_lent_written_and_then_taken_back():
    source, target, seen = np.arange(6.0).reshape(3, 2).T, torch.zeros(2, 3), []

    def library(name, module):
        def from_dlpack(array):
            seen.append((name, float(target.sum())))
            return module.from_dlpack(array)

        return SimpleNamespace(from_dlpack=from_dlpack)

    write_across(target, library("owner", torch), source, library("writer", np))
    assert seen == [("writer", 0), ("owner", 15)]
    assert target.tolist() == source.tolist()


@pytest.mark.gpu
@pytest.mark.skipif(real_cupy() is None or not torch.cuda.is_available(), reason="needs a GPU")
def test_blocks_survive_a_stream_that_lags():
    cupy, like = real_cupy(), torch.empty(0, device="cuda")
    square = torch.ones(4096, 4096, device="cuda")
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        results = []
        for value in range(8):
            rows = as_tensor(cupy.full((1000, 64), value, np.float32), like)
            square @ square
            doubled = 2 * rows
            del rows
            cupy.full((1000, 64), -1, np.float32)
            results.append(as_array(doubled, cupy.empty(0), np.dtype(np.float32)))
        assert (cupy.stack(results).get() == 2 * np.arange(8)[:, None, None]).all()
