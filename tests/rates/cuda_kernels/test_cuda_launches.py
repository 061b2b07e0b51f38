"""What a call of each benchmark shape asks of an H100. The shim records it, and runs nothing."""

import numpy as np
import pytest

from ctrlfast._arrays.numpy import NumPy
from ctrlfast._rates.terms import CODING_RATE, RATE_REDUCTION, Wanted
from cuda_devices import ShimMemory, on, request_of

pytestmark = on("h100")
PROCESSORS = 132

# Rates are batch, n, d. Reductions are n, d, k.
LAUNCHES = {
    ("rate", 1, 50, 40): 2,
    ("rate", 4096, 64, 32): 2,
    ("rate", 16384, 16, 64): 2,
    ("rate", 1024, 256, 64): 2,
    ("rate", 100, 100, 1024): 2,
    ("rate", 64, 1024, 512): 23,
    ("rate", 1, 2048, 1024): 39,
    ("reduction", 51, 40, 3): 4,
    ("reduction", 1000, 128, 10): 6,
    ("reduction", 1000, 128, 100): 6,
    ("reduction", 2000, 500, 100): 25,
    ("reduction", 1_000_000, 128, 1000): 13,
}
every_case = pytest.mark.parametrize("case", LAUNCHES, ids=str)


@pytest.fixture
def launches_of(device, monkeypatch):
    monkeypatch.setenv("CTRLFAST_SHIM_ORDER", "none")
    monkeypatch.setattr(ShimMemory, "empty", NumPy.empty)  # untouched pages take no memory

    def record(case, precision="auto", masked=False, normalize=False):
        kind, *shape = case
        if kind == "rate":
            request = request_of(CODING_RATE, np.empty(shape, np.float32))
        else:
            n, d, k = shape
            request = request_of(RATE_REDUCTION, np.empty((n, d), "f4"), np.empty(n, int), k=k)
        mask = np.empty(request.rows1.shape[:-1], bool) if masked else None
        request = request._replace(precision=precision, mask1=mask, normalize=normalize)
        with device.recording() as launches:
            device.rates(request, Wanted(gradient1=True))
        return launches

    return record


@every_case
def test_the_number_of_launches(launches_of, case):
    assert len(launches_of(case)) == LAUNCHES[case]


@every_case
@pytest.mark.parametrize(("masked", "normalize"), [(True, False), (False, True), (True, True)])
def test_masks_and_normalising_add_no_launch(launches_of, case, masked, normalize):
    assert len(launches_of(case, masked=masked, normalize=normalize)) == LAUNCHES[case]


def test_a_mask_on_a_long_source_without_labels_adds_the_sort(launches_of):
    case = ("rate", 1, 100_000, 128)
    assert len(launches_of(case, masked=True)) == len(launches_of(case)) + 4


# Bytes for the float32 pass and for the redo, and how many blocks of the first fit in a
# multiprocessor's 228 KiB, where each takes 1 KiB more than it asks for. Order 32 needs its 16.
FUSED_SHARED_MEMORY = {
    ("rate", 16384, 16, 64): (5856, 11232, 33),
    ("rate", 4096, 64, 32): (13536, 26336, 16),
    ("rate", 1, 50, 40): (23264, 45536, 9),
    ("rate", 1024, 256, 64): (87264, 173280, 2),
    ("rate", 100, 96, 384): (90848, 127712, 2),
    ("rate", 100, 100, 1024): (113120, 163296, 2),
    ("rate", 100, 128, 384): (137440, 202976, 1),
}


@pytest.mark.parametrize("case", FUSED_SHARED_MEMORY, ids=str)
@pytest.mark.parametrize("options", [False, True])
def test_the_shared_memory_of_each_fused_layout(launches_of, case, options):
    first, redo = launches_of(case, masked=options, normalize=options)
    resident = (228 << 10) // (first.shared_bytes + 1024)
    assert (first.shared_bytes, redo.shared_bytes, resident) == FUSED_SHARED_MEMORY[case]


@every_case
def test_the_redo_is_one_launch_of_one_wave(launches_of, case):
    plain = launches_of(case, "float32")
    (redo,) = [launch for launch in launches_of(case) if launch not in plain]
    assert redo.blocks * redo.threads <= 256 * PROCESSORS


@every_case
def test_only_the_first_call_of_a_shape_asks_the_device_anything(device, launches_of, case):
    before = device.queries()
    first = launches_of(case)
    after = device.queries()
    assert after > before
    assert launches_of(case) == first
    assert device.queries() == after


def test_a_million_rows_leave_no_stage_to_a_few_blocks(launches_of):
    launches = launches_of(("reduction", 1_000_000, 128, 1000), "float32")
    _, tally, _, _, _, _, assembly, _, _, _, short_classes, _ = launches
    assert tally.blocks > 100
    assert assembly.blocks >= 2 * PROCESSORS
    assert short_classes.blocks <= PROCESSORS
