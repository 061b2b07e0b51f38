"""Crossovers that are set at run time."""

import numpy as np
import pytest

from ctrlfast._rates.terms import CODING_RATE, RATE_REDUCTION
from cuda_devices import GPU, check_rates, on, request_of, seeded_rows, shuffled_labels


def reduction(d, *sizes):
    Z, y = seeded_rows(sum(sizes), d), shuffled_labels(*sizes)
    return request_of(RATE_REDUCTION, Z, y, k=len(sizes))


def rate(*shape, dtype=np.float32):
    return request_of(CODING_RATE, seeded_rows(*shape, dtype=dtype))


# For each setting, a request whose launches it changes, and other settings that this takes.
DECIDED_BY = {
    "warp_terms": (rate(3, 20, 9), {}),
    "fused_work": (rate(30, 20), {}),
    "fused_batch_percent": (rate(30, 20), {"fused_work": 0}),
    "held_cells": (rate(300, 20), {}),
    "large_tile_percent": (rate(130, 100), {"fused_work": 0}),
    "large_tile_padding_percent": (rate(130, 50), {"fused_work": 0, "large_tile_percent": 0}),
    "split_items": (rate(66, 520, 4), {"fused_work": 0, "fused_batch_percent": 100}),
    "factor_parts": (rate(300, 20), {"fused_work": 0}),
    "one_round_elements": (reduction(20, 30, 5, 25), {"fused_work": 0}),
    "sharing_work": (reduction(20, 30, 5, 25), {"fused_work": 0}),
    "one_block_sort_rows": (reduction(5, 30, 40), {}),
    "tensor_cores_float32": (rate(40, 20), {"fused_work": 0}),
    "tensor_cores_float64": (rate(40, 20, dtype=np.float64), {"fused_work": 0}),
}


@on("h100")
@pytest.mark.parametrize("name", DECIDED_BY)
def test_the_ends_of_a_range_launch_differently_and_are_both_right(device, name):
    settings = device.module.cuda_settings(0)
    assert set(settings) == {*DECIDED_BY, "resident_decoder"}
    request, others = DECIDED_BY[name]
    launched = []
    for value in settings[name][2:]:
        device.set(**others, **{name: value})
        with device.recording() as launches:
            check_rates(device, request)
        launched.append(launches)
    assert launched[0] != launched[1]


@on("h100", GPU)
def test_a_wrong_setting_is_refused_and_changes_nothing(device):
    before = device.module.cuda_settings(0)
    with pytest.raises(ValueError, match="no CUDA setting named splits"):
        device.set(splits=1)
    with pytest.raises(ValueError, match="split_items must be from 1 to 8 on this device, not 0"):
        device.set(split_items=0)
    assert device.module.cuda_settings(0) == before


@on("sm_75")
def test_a_device_without_tensor_cores_refuses_them(device, monkeypatch):
    monkeypatch.setenv("CTRLFAST_TENSOR_CORES", "1")
    assert device.module.cuda_device(0) == ("Host shim", 7, 5, 2, 64 << 10)
    assert device.module.cuda_settings(0)["tensor_cores_float32"] == (0, 0, 0, 0)
    with pytest.raises(ValueError, match="from 0 to 0"):
        device.set(tensor_cores_float64=1)


@on("h100")
def test_the_environment_can_switch_tensor_cores_on(device, monkeypatch):
    monkeypatch.setenv("CTRLFAST_TENSOR_CORES", "1")
    assert device.module.cuda_settings(0)["tensor_cores_float64"] == (1, 0, 0, 1)
