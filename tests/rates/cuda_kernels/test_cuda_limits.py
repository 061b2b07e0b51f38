"""Bad input on a device, workspace, launches and 64-bit offsets."""

import mmap
from types import SimpleNamespace

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._rates.terms import (
    CODING_RATE,
    CTRL_OBJECTIVE,
    RATE_REDUCTION,
    Request,
    Result,
    Source,
)
from cuda_devices import (
    GPU,
    assert_all_close,
    everywhere,
    on,
    request_of,
    seeded_rows,
    shuffled_labels,
)
from svd_oracle import assert_close, rate


def assert_only_entry_is_nan(outputs, entry):
    for output in outputs:
        if output is not None:
            assert np.isnan(output[entry]).all()
            assert np.isfinite(np.delete(output, entry, axis=0)).all()


@everywhere
@pytest.mark.parametrize(("n", "d"), [(30, 8), (140, 130), (4100, 3)])
@pytest.mark.parametrize("label", [-1, 3, 2**32, -(2**63)])
def test_a_bad_label_makes_its_entry_nan(device, n, d, label):
    Z, y = seeded_rows(2, n, d), np.random.default_rng(0).integers(3, size=(2, n))
    y[1, [0, n // 2]] = label
    assert_only_entry_is_nan(device.rates(request_of(RATE_REDUCTION, Z, y, k=3)), 1)
    if d < 10:
        assert_only_entry_is_nan(device.run("grams", Source(Z, y), 3), 1)
        assert_only_entry_is_nan(device.run("products", Source(Z, y), np.ones((2, 3, d, d))), 1)


@everywhere
@pytest.mark.parametrize("weight", [-1e-30, np.inf, np.nan])
def test_a_bad_weight_makes_its_entry_nan(device, weight):
    Z, membership = seeded_rows(3, 20, 6), np.ones((3, 20, 2), np.float32)
    membership[1, 7, 1] = weight
    request = request_of(RATE_REDUCTION, Z, k=2, membership=membership)
    assert_only_entry_is_nan(device.rates(request), 1)
    assert_only_entry_is_nan(device.run("grams", Source(Z, None, membership), 2), 1)
    assert_only_entry_is_nan(
        device.run("products", Source(Z, None, membership), np.ones((3, 2, 6, 6))), 1
    )


@everywhere
@pytest.mark.parametrize("shape", [(9, 32, 16), (2, 70, 90), (2, 200, 195)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_makes_its_entry_nan(device, shape, value):
    Z = seeded_rows(*shape)
    Z[1, -1, 2] = value
    assert_only_entry_is_nan(device.rates(request_of(CODING_RATE, Z)), 1)


@everywhere
@pytest.mark.parametrize("shape", [(10, 8), (130, 140)])
@pytest.mark.parametrize("eps_sq", [0, -1, np.inf, np.nan])
def test_a_bad_eps_sq_on_the_device_makes_everything_nan(device, shape, eps_sq):
    request = request_of(CODING_RATE, seeded_rows(1, *shape), eps_sq=np.array(eps_sq, np.float32))
    assert_only_entry_is_nan(device.rates(request), 0)


def workspace_bytes(device, n, d, k, terms=RATE_REDUCTION, soft=False):
    """Asks for the size alone, with addresses that nothing may touch."""
    rows, weights = (256, 2, (n, d), (d, 1)), (256, 2, (n, k), (k, 1)) if soft else None
    labels = None if soft else (256, 5, (n,), (1,))
    gate = SimpleNamespace(
        exchanged_type=None, view=lambda view: view, address=lambda view: view[0]
    )
    request = Request(terms=terms, rows1=rows, labels1=labels, membership=weights, n_classes=k)
    result = Result(total=rows, gradient1=rows, gradient_membership=weights)
    return device.module.rates(gate, (0, 0, lambda size: None), request, result)


@on("h100", "sm_75", GPU)
def test_workspace_is_linear_in_the_input_and_the_factors(device):
    assert workspace_bytes(device, 10**6, 128, 1000) < 10**6 * 128 * 4
    assert workspace_bytes(device, 200_000, 32, 11) < 200_000 * 32 * 4
    assert workspace_bytes(device, 200, 2048, 100) < 2048 * 2048 * 4
    assert workspace_bytes(device, 1024, 128, 1024, soft=True) < 1.5 * 1024 * 128 * 128 * 8
    assert workspace_bytes(device, 10**6, 2, 10**6) < 1000 * 10**6
    assert workspace_bytes(device, 16384, 16384, 1, CODING_RATE) < 2.1 * 16384**2 * 4


@on("h100")
@pytest.mark.parametrize("d", [20, 140])
def test_launches_depend_on_shapes_alone(device, d):
    counts = set()
    for sizes, scale in [((50, 50, 50), 1), ((0, 149, 1), 1000)]:
        Z, y = scale * seeded_rows(150, d, rank=3), shuffled_labels(*sizes)
        before = device.launches()
        device.rates(request_of(CTRL_OBJECTIVE, Z, y, Z, y, k=3))
        counts.add(device.launches() - before)
    assert len(counts) == 1


@on("h100", GPU)
@pytest.mark.parametrize("shape", [(3, 9, 8), (3, 140, 130)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_two_to_the_31(device, shape, axis):
    Z = seeded_rows(*shape)
    y = shuffled_labels(4, shape[1] - 4)
    expected = device.rates(request_of(RATE_REDUCTION, Z, y, k=2))
    moved = np.moveaxis(Z, axis, 0)
    pitch = 5 * 2**29 // (len(moved) - 1)
    size = pitch * (len(moved) - 1) + moved[0].size
    xp = device.library.xp
    if xp is np:  # Only the pages that are touched take memory.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0)
        memory = np.frombuffer(mmap.mmap(-1, 4 * size, flags), np.float32)
    else:
        memory = xp.empty(size, np.float32)
    strides = (4 * pitch, 4 * moved.shape[2], 4)
    spread = xp.lib.stride_tricks.as_strided(memory, moved.shape, strides)
    spread[...] = device.put(moved)
    request = request_of(RATE_REDUCTION, xp.moveaxis(spread, 0, axis), y, k=2)
    assert_all_close(device.rates(request), expected, 0)


@on(GPU)
@pytest.mark.parametrize("shape", [(2**20 + 1, 64, 32), (2**10 + 1, 2**14, 128)])
def test_gradients_past_two_to_the_31(device, shape):
    xp = device.library.xp
    Z = xp.broadcast_to(device.put(seeded_rows(*shape[1:])), shape)
    _, gradient = cf.coding_rate(Z, eps_sq=0.5, return_grad=True, backend="native")
    assert_close(gradient[-1].get(), rate(Z[0].get(), 0.5)[1], 1e-4)
