"""The CUDA rate kernels against the reference, on both sides of each boundary in tuning.h."""

import numpy as np
import pytest

from bench.hard_terms import FLOAT64_ERROR
from ctrlfast._rates.terms import (
    CLASS_RATES,
    CODING_RATE,
    CTRL_OBJECTIVE,
    RATE_DISTANCE,
    RATE_REDUCTION,
    Family,
    Terms,
    Wanted,
)
from cuda_devices import (
    GPU,
    assert_all_close,
    both_types,
    check_rates,
    everywhere,
    on,
    request_of,
    seeded_rows,
    shuffled_labels,
)
from svd_oracle import assert_contract, rate

# Rows, width and class sizes that reach each route.
ROUTES = {
    "fused": (40, (17, 0, 1, 45, 9)),
    "staged": (70, (69, 0, 70, 1, 200, 71, 12)),
    "panels": (170, (175, 3, 163)),
}
every_route = pytest.mark.parametrize("route", ROUTES)


def labelled(route, dtype=np.float32, batch=()):
    d, sizes = ROUTES[route]
    return seeded_rows(*batch, sum(sizes), d, dtype=dtype), shuffled_labels(*sizes), len(sizes)


@everywhere
@both_types
@pytest.mark.parametrize(
    "order", [1, 2, 15, 16, 17, 32, 33, 48, 49, 64, 65, 96, 97, 112, 113, 128, 129]
)
def test_orders_of_small_terms_on_both_sides(device, dtype, order):
    # Enough entries for a warp per term, where the order allows one.
    batch = 1 if order > 33 else 8 if device.module.__name__ == "_shim" else 1024
    for shape in [(order, order + 3), (order + 3, order)]:
        check_rates(device, request_of(CODING_RATE, seeded_rows(batch, *shape, dtype=dtype)))


@everywhere
@both_types
@pytest.mark.parametrize("shape", [(160, 161), (162, 161), (192, 192), (193, 197)])
def test_orders_around_the_panels(device, dtype, shape):
    check_rates(device, request_of(CODING_RATE, seeded_rows(*shape, dtype=dtype)))


@everywhere
@both_types
@pytest.mark.parametrize("length", [32, 33, 63, 64, 65, 128, 129, 257, 1536, 1537, 4096, 4097])
def test_lengths_around_chunks_and_splits(device, dtype, length):
    batch = 8 if length < 1000 else 1
    for shape in [(5, length), (length, 12)]:
        check_rates(device, request_of(CODING_RATE, seeded_rows(batch, *shape, dtype=dtype)))


@everywhere
@pytest.mark.parametrize("shape", [(256, 64), (320, 64), (384, 64), (385, 64), (100, 300)])
def test_terms_held_on_chip_or_streamed(device, shape):
    check_rates(device, request_of(CODING_RATE, seeded_rows(*shape)))


@on("h100", "crowded", "h100-reverse", "crowded-forward", "sm_75", "sm_86", GPU)
@every_route
def test_all_five_families(device, route):
    Z, y, k = labelled(route)
    other = seeded_rows(len(y) - 7, Z.shape[1])
    check_rates(device, request_of(CTRL_OBJECTIVE, Z, y, other, y[:6:-1].astype(np.int32), k=k))


@on(GPU)
@pytest.mark.parametrize(
    ("batch", "n", "d", "k"), [(1, 20_000, 128, 30), (40, 300, 250, 2), (140, 100, 300, 9)]
)
def test_routes_that_a_large_device_takes_only_for_large_input(device, batch, n, d, k):
    Z, y = seeded_rows(batch, n, d), np.random.default_rng(0).geometric(0.3, n) % k
    Z[-1, y == 1] = 10 * seeded_rows((y == 1).sum(), d, rank=2)
    check_rates(device, request_of(RATE_REDUCTION, Z, y, k=k), tolerance=2e-4)


@on("sm_75", "sm_86")
@both_types
@pytest.mark.parametrize("shape", [(64, 256), (96, 90), (128, 130), (300, 150)])
def test_kernels_fit_less_shared_memory(device, dtype, shape):
    check_rates(device, request_of(CODING_RATE, seeded_rows(*shape, dtype=dtype)))


@everywhere
@both_types
@pytest.mark.parametrize("route", ["fused", "staged"])
def test_batches_with_their_own_labels_and_weights(device, dtype, route):
    Z, y, k = labelled(route, dtype, batch=(2, 1))
    y = np.stack([y, y // 2])[:, None]
    terms = Terms(pooled1=Family(0.7, alpha_scale=3.0), within1=Family(0.1, -1.0, alpha_scale=0.5))
    weights = np.random.default_rng(0).standard_normal((2, 1, k + 1))
    eps_sq = np.array(0.3, dtype)
    check_rates(device, request_of(terms, Z, y, k=k, term_weights=weights, eps_sq=eps_sq))


@everywhere
@pytest.mark.parametrize("route", ["fused", "staged"])
@pytest.mark.parametrize(
    "wanted", [Wanted(), Wanted(gradient1=True), Wanted(values=True, gradient2=True)]
)
def test_outputs_that_are_not_wanted_are_skipped(device, route, wanted):
    Z, y, k = labelled(route)
    other = seeded_rows(*Z.shape, seed=1)
    check_rates(device, request_of(RATE_DISTANCE, Z, y, other, y, k=k), wanted)
    check_rates(device, request_of(RATE_DISTANCE, Z, None, other[:50]), wanted)


@everywhere
@pytest.mark.parametrize("n", [30, 2000])
def test_a_source_with_no_terms_gets_a_zero_gradient(device, n):
    Z = seeded_rows(n, 40)
    check_rates(device, request_of(Terms(pooled2=Family(1.0)), Z, None, Z[::-1]))


@everywhere
@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (33, 2), (300, 512), (300, 513), (4096, 33), (4097, 33), (5000, 1)]
)
def test_sorts_of_every_kind(device, n, k):
    y = np.random.default_rng(n).integers(k, size=n)
    check_rates(device, request_of(CLASS_RATES, seeded_rows(n, 3), y, k=k))


@on("crowded", GPU)
def test_a_sort_with_more_segments_than_one_lane_tallies(device):
    y = np.random.default_rng(0).integers(3, size=18_000)
    check_rates(device, request_of(CLASS_RATES, seeded_rows(len(y), 1), y, k=3))


@on("h100", "h100-reverse", GPU)
@both_types
@pytest.mark.parametrize("sharing_work", [1, 10**9])
@pytest.mark.parametrize("n", [1024, 1025, 4096, 4097])
def test_grams_in_few_or_many_parts(device, dtype, sharing_work, n):
    device.set(fused_work=0, sharing_work=sharing_work)
    Z, y = seeded_rows(n, 35, dtype=dtype), shuffled_labels(n - 43, 3, 40)
    check_rates(device, request_of(RATE_REDUCTION, Z, y, k=3))


@everywhere
@pytest.mark.parametrize("one_round_elements", [0, 10**9])
def test_a_redo_adds_to_gradients_in_one_round_or_several(device, one_round_elements):
    device.set(fused_work=0, fused_batch_percent=1000, one_round_elements=one_round_elements)
    Z, other, y = seeded_rows(70, 20), seeded_rows(70, 20, seed=1), shuffled_labels(40, 5, 25)
    Z[y == 0] = 300 * seeded_rows(40, 20, rank=2)
    check_rates(device, request_of(CTRL_OBJECTIVE, Z, y, other, y, k=3), tolerance=2e-4)


@everywhere
def test_many_small_classes_beside_a_large_one(device):
    sizes = [2, 32, 33, 70, *[3] * 12]
    Z = seeded_rows(sum(sizes), 66)
    check_rates(device, request_of(RATE_REDUCTION, Z, shuffled_labels(*sizes), k=len(sizes)))


@everywhere
@every_route
@pytest.mark.parametrize("collapsed", ["one class", "all rows"])
def test_terms_that_fail_in_float_are_redone(device, route, collapsed):
    Z, y, k = labelled(route)
    rows = y == np.bincount(y).argmax() if collapsed == "one class" else y >= 0
    Z[rows] = seeded_rows(rows.sum(), Z.shape[1], rank=2) * (5 if collapsed == "one class" else 300)
    request = request_of(RATE_REDUCTION, Z, y, k=k, eps_sq=0.25)
    check_rates(device, request, tolerance=2e-4)
    # Only float64 is this accurate on the collapsed term.
    term = 1 + np.bincount(y).argmax() if collapsed == "one class" else 0
    alone = request._replace(term_weights=np.eye(k + 1)[term])
    check_rates(device, alone, Wanted(gradient1=True), tolerance=FLOAT64_ERROR)


@everywhere
@pytest.mark.parametrize("shape", [(30, 20), (100, 128), (150, 140), (200, 260)])
def test_the_contract_holds_up_to_its_limit(device, shape):
    Z = seeded_rows(*shape, rank=3, dtype=np.float64)
    alpha = shape[1] / (shape[0] * 0.5)
    Z = (Z * np.sqrt(0.99e11 / alpha) / np.linalg.norm(Z, 2)).astype(np.float32)
    value, _, gradient, *_ = device.rates(request_of(CODING_RATE, Z))
    assert_contract((value, gradient), rate(Z, 0.5))


@everywhere
@pytest.mark.parametrize("shape", [(20, 30), (200, 200)])
@pytest.mark.parametrize("scale", [0, 1e-5, 1e-17, 1e25])
def test_extreme_scales_keep_their_relative_accuracy(device, shape, scale):
    Z = np.linalg.qr(seeded_rows(*shape[::-1]))[0].T * np.float32(scale)
    check_rates(device, request_of(CODING_RATE, Z))


@everywhere
@both_types
def test_identical_rows_are_summed_in_blocks(device, dtype):
    Z = np.tile(seeded_rows(1, 16, dtype=dtype), (20_000, 1))
    exact = np.log1p(16 / 0.5 * np.square(Z[0], dtype=float).sum()) / 2
    total = device.rates(request_of(CODING_RATE, Z), Wanted())[0]
    assert abs(total - exact) <= (2e-5 if dtype == np.float32 else 1e-13) * exact


@everywhere
@pytest.mark.parametrize("route", ["fused", "staged"])
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(np.float16, "auto"), (np.float16, "float64"), (np.float32, "auto"), (np.float64, "float32")],
)
def test_strides_and_types_do_not_change_the_result(device, route, dtype, precision):
    Z, y, k = labelled(route, dtype)
    request = request_of(RATE_REDUCTION, Z, y, k=k, precision=precision)
    expected = check_rates(device, request, tolerance=1e-4)
    backwards = device.put(np.repeat(Z[::-1, ::-1].T, 2, axis=0))[::2].T[::-1, ::-1]
    labels = device.put(np.repeat(y, 3))[::3]
    assert_all_close(device.rates(request._replace(rows1=backwards, labels1=labels)), expected, 0)


@on("h100")
@pytest.mark.parametrize("shape", [(20, 30), (300, 140)])
def test_bfloat16_rows_are_as_float32_exactly(device, shape):
    bits = (seeded_rows(*shape).view(np.uint32) >> 16).astype(np.uint16)
    as_float32 = (bits.astype(np.uint32) << 16).view(np.float32)
    expected = device.rates(request_of(CODING_RATE, as_float32))
    assert_all_close(device.rates(request_of(CODING_RATE, bits)), expected, 0)


@everywhere
@both_types
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (64, 16, 4), (65, 65, 5), (140, 20, 9)])
def test_membership_and_its_gradient(device, dtype, n, d, k):
    membership = np.random.default_rng(n).random((2, n, k)).astype(dtype)
    membership[0, :, 1:3] *= np.array([0, 1e-12], dtype)[: k - 1]
    Z = seeded_rows(2, n, d, dtype=dtype)
    request = request_of(RATE_REDUCTION, Z, k=k, membership=membership)
    check_rates(device, request)
    check_rates(device, request._replace(terms=CLASS_RATES), Wanted(gradient_membership=True))


@everywhere
def test_one_soft_class_is_redone_alone(device):
    Z, membership = seeded_rows(90, 70), np.random.default_rng(0).random((90, 3), np.float32)
    membership[2:, 1] = 0
    request = request_of(RATE_REDUCTION, Z, k=3, membership=membership, eps_sq=0.02)
    by_weight = check_rates(device, request)[4]
    check_rates(device, request, Wanted(gradient1=True))
    collapsed = request._replace(term_weights=np.eye(4)[2])
    check_rates(device, collapsed, Wanted(gradient1=True), tolerance=FLOAT64_ERROR)
    in_float32 = device.rates(request._replace(precision="float32"))[4]
    assert np.array_equal(by_weight[:, [0, 2]], in_float32[:, [0, 2]])


@on("crowded")
@pytest.mark.parametrize("route", ["fused", "staged"])
def test_bits_do_not_depend_on_the_order_of_threads(device, route, monkeypatch):
    Z, y, k = labelled(route)
    request = request_of(CTRL_OBJECTIVE, Z, y, Z[::-1], y, k=k)
    backwards = device.rates(request)
    monkeypatch.setenv("CTRLFAST_SHIM_ORDER", "forward")
    assert_all_close(device.rates(request), backwards, 0)
