"""The staged route's Gram and gradient on tensor cores, which settings switch on."""

import numpy as np
import pytest

from ctrlfast._rates.terms import CODING_RATE, RATE_REDUCTION
from cuda_devices import (
    both_types,
    check_rates,
    everywhere,
    on,
    request_of,
    seeded_rows,
    shuffled_labels,
)
from svd_oracle import assert_close, assert_contract, rate


@pytest.fixture(autouse=True)
def tensor_cores(device):
    if not device.module.cuda_settings(0)["tensor_cores_float32"][3]:
        pytest.skip("tensor cores need sm_80 or later")
    device.set(tensor_cores_float32=1, tensor_cores_float64=1)


@on("h100", "crowded")
def test_each_type_has_its_own_switch(device):
    request = request_of(CODING_RATE, seeded_rows(250, 240))
    switched = device.rates(request)[2]
    device.set(tensor_cores_float32=0)
    plain = device.rates(request)[2]
    assert not np.array_equal(switched, plain)
    assert_close(switched, plain, 1e-5)


@everywhere
@both_types
@pytest.mark.parametrize("shape", [(129, 131), (251, 225), (161, 194), (4099, 7), (33, 4100)])
def test_ragged_edges_on_both_sides(device, dtype, shape):
    check_rates(device, request_of(CODING_RATE, seeded_rows(*shape, dtype=dtype)))


@everywhere
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000])
def test_splitting_a_float_loses_no_nan_or_infinity(device, bits):
    device.set(fused_work=0, fused_batch_percent=1000)
    Z = seeded_rows(40, 20)
    Z.view(np.uint32)[3, 5] = bits
    assert np.isnan(device.rates(request_of(CODING_RATE, Z, precision="float32"))[0])


@everywhere
def test_hard_and_soft_classes(device):
    Z, y = seeded_rows(423, 70), shuffled_labels(69, 0, 70, 1, 200, 71, 12)
    check_rates(device, request_of(RATE_REDUCTION, Z, y, k=7))
    membership = np.random.default_rng(0).random((90, 3), np.float32)
    check_rates(device, request_of(RATE_REDUCTION, Z[:90], k=3, membership=membership))


@everywhere
@pytest.mark.parametrize("largest", [1e-24, 1, 190, 210, 0.99e11])
@pytest.mark.parametrize("rank", [1, 3])
def test_the_contract_holds_on_both_sides_of_the_redo(device, rank, largest):
    # Entries of one sign make every rounding of a sum lean the same way.
    Z = abs(seeded_rows(200, rank, dtype=np.float64)) @ abs(seeded_rows(rank, 140))
    Z = (Z * np.sqrt(largest * 200 * 0.5 / 140) / np.linalg.norm(Z, 2)).astype(np.float32)
    value, _, gradient, *_ = device.rates(request_of(CODING_RATE, Z))
    assert_contract((value, gradient), rate(Z, 0.5))
