"""`mask=` and `normalize=True`, everywhere a rate runs, against rows dropped and scaled by hand."""

import pickle

import numpy as np
import pytest

import ctrlfast as cf
import padded
import svd_oracle as oracle
from ctrlfast._rates import moments as implementation
from padded import EPS_SQ, ORACLES, PAIRED, K
from svd_oracle import assert_close, assert_contract, unit_rows

OPTIONS = {"eps_sq": EPS_SQ, "return_grad": True}
every_rate = pytest.mark.parametrize("name", ORACLES)
both_sides = pytest.mark.parametrize(("n", "d"), [(30, 5), (9, 20)])


def run(place, name, rows, y, masks, **options):
    inputs, keywords = padded.arguments(name, rows, y, masks)
    value, gradients = place(getattr(cf, name), *inputs, **keywords, **options, return_grad=True)
    return value, gradients if name in PAIRED else (gradients,)


@every_rate
@both_sides
@pytest.mark.parametrize(
    ("dtype", "normalize"), [(np.float32, False), (np.float16, True), (np.float64, True)]
)
def test_a_mask_drops_rows_entry_by_entry(place, name, n, d, dtype, normalize):
    rows, y, masks = padded.batch(name, n, d, dtype)
    value, gradients = run(place, name, rows, y, masks, normalize=normalize)
    assert_contract((value, gradients), padded.expected(name, rows, y, masks, normalize))
    assert not value[1].any()
    assert not any(gradient[~mask].any() for gradient, mask in zip(gradients, masks, strict=True))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.int64])
def test_masks_of_any_integer_type_broadcast(place, dtype):
    random = np.random.default_rng(0)
    Z, y, mask = unit_rows(random, 2, 3, 11, 4), np.arange(11) % K, random.random((3, 11)) < 0.7
    for given in (mask, mask[0], mask[:2, None], np.asfortranarray(mask)[None]):
        flat = np.broadcast_to(given, Z.shape[:-1]).reshape(6, 11)
        value, (gradient,) = padded.expected("class_rates", [Z.reshape(6, 11, 4)], y, [flat], False)
        found = place(cf.class_rates, Z, y, mask=given.astype(dtype, order="K"), **OPTIONS)
        assert_contract(found, (value.reshape(2, 3, K), gradient.reshape(Z.shape)))


@both_sides
@pytest.mark.parametrize("rate", [cf.class_rates, cf.rate_reduction])
def test_a_membership_with_both_options(place, rate, n, d):
    (Z,), _, (mask,) = padded.batch("coding_rate", n, d, np.float64)
    M = np.where(mask[..., None], np.random.default_rng(0).random((4, n, 2)), [np.nan, -1])
    value, (by_rows, by_weights) = place(
        rate, Z, membership=M, mask=mask, normalize=True, **OPTIONS
    )
    assert not any(x.any() for x in (value[1], by_rows[~mask], by_weights[~mask]))
    for b in (0, 2, 3):
        rows = Z[b][mask[b]]
        U = rows / padded.norms_of(rows)
        alone, (g, h) = rate(U, membership=M[b][mask[b]], backend="reference", **OPTIONS)
        found = value[b], by_rows[b][mask[b]], by_weights[b][mask[b]]
        assert_close(found, (alone, padded.project(rows, g), h), 1e-9)


def assert_normalized_contract(found, Z, eps_sq=EPS_SQ):
    """Row i's error times its norm, against the gradient at the unit rows before projection."""
    Z = Z.astype(np.float64)
    norms = padded.norms_of(Z)
    value, at_unit_rows = oracle.rate(Z / norms, eps_sq)
    assert_close(found[0], value, 1e-4)
    error = (found[1] - padded.project(Z, at_unit_rows)) * norms
    assert np.linalg.norm(error) <= 1e-3 * np.linalg.norm(at_unit_rows)


@both_sides
@pytest.mark.parametrize(
    "norms",
    [[0], [0, 1], [1e-10], [1e25], [1e-10, 1e25, 1, 0], [3e-13, 2e-12], [1e-30, 1e30]],
    ids=str,
)
def test_rows_of_any_length(place, n, d, norms):
    Z = unit_rows(np.random.default_rng(0), n, d) * np.resize(np.float32(norms), (n, 1))
    assert_normalized_contract(place(cf.coding_rate, Z, normalize=True, **OPTIONS), Z)


def test_the_longest_rows_of_each_type(place):
    signs = np.random.default_rng(0).choice([-1, 1], (7, 12))
    for dtype in (np.float16, np.float32, np.float64):
        Z = signs.astype(dtype) * np.finfo(dtype).max
        value, gradient = place(cf.coding_rate, Z, normalize=True, **OPTIONS)
        assert_close(value, oracle.rate(signs / 12**0.5, EPS_SQ)[0], 1e-4)
        assert np.isfinite(gradient).all()


@pytest.mark.parametrize("shape", [(16, 16), (12, 40), (40, 12)])
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_nearly_orthogonal_rows_cancel_in_the_projection(place, shape, noise):
    random = np.random.default_rng(0)
    Z = np.linalg.qr(random.standard_normal((max(shape),) * 2))[0][: shape[0], : shape[1]]
    Z = np.float32(
        (Z + noise * random.standard_normal(shape)) * random.uniform(0.1, 9, (len(Z), 1))
    )
    assert_normalized_contract(place(cf.coding_rate, Z, normalize=True, **OPTIONS), Z)


@pytest.mark.parametrize("shape", [(60, 24), (20, 64)])
@pytest.mark.parametrize("eps_sq", [0.5, 1e-5])
def test_collapsed_rows_are_normalised_accurately(place, shape, eps_sq):
    random = np.random.default_rng(0)
    Z = oracle.low_rank(random, *shape, 2, random.uniform(0.1, 900, (shape[0], 1)))
    found = place(cf.coding_rate, Z, normalize=True, eps_sq=eps_sq, return_grad=True)
    assert_normalized_contract(found, Z, eps_sq)


@pytest.mark.parametrize("normalize", [False, True])
def test_a_nan_that_counts_spoils_its_entry_but_not_the_masked_rows(place, normalize):
    (Z,), y, (mask,) = padded.batch("rate_reduction", 9, 4)
    Z[2, 0, 0], Z[0, 0, 0] = np.nan, np.inf
    value, gradient = place(cf.rate_reduction, Z, y, mask=mask, normalize=normalize, **OPTIONS)
    assert np.isnan(value).tolist() == [True, False, True, False]
    assert np.isnan(gradient[2][mask[2]]).all()
    assert not gradient[~mask].any()


def test_an_integer_other_than_0_or_1(place):
    Z, mask = unit_rows(np.random.default_rng(0), 2, 3, 2), np.array([[1, 1, 0], [1, 2, 0]])
    if place.is_device:
        assert np.isnan(place(cf.coding_rate, Z, mask=mask, eps_sq=1)).tolist() == [False, True]
    else:
        with pytest.raises(ValueError, match="mask"):
            place(cf.coding_rate, Z, mask=mask, eps_sq=1)


Z, W = unit_rows(np.random.default_rng(0), 2, 6, 4)
Y, KEEP = np.array([0, 1, 1, 0, 2, 2]), np.arange(6) < 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: cf.coding_rate(Z, mask=KEEP * 1.0, eps_sq=1), TypeError, "mask must hold bool"),
        (lambda: cf.coding_rate(Z, mask=KEEP[1:], eps_sq=1), ValueError, "one boolean per row"),
        (lambda: cf.coding_rate(Z, mask=KEEP[:, None], eps_sq=1), ValueError, r"not \(6, 1\)"),
        (lambda: cf.coding_rate(Z[0], mask=KEEP, eps_sq=1), ValueError, "Z must have shape"),
        (lambda: cf.coding_rate(Z, normalize="l2", eps_sq=1), TypeError, "True or False"),
        (lambda: cf.rate_distance(Z, W, mask1=KEEP, eps_sq=1), ValueError, "without mask2"),
        (lambda: cf.rate_distance(Z, W, mask2=KEEP, eps_sq=1), ValueError, "without mask1"),
        (
            lambda: cf.rate_distance(Z, W[1:], mask1=KEEP, mask2=KEEP, eps_sq=1),
            ValueError,
            "mask2 must hold one",
        ),
        (lambda: cf.ctrl_objective(Z, W, Y, mask_hat=KEEP, eps_sq=1), ValueError, "without mask;"),
        (lambda: cf.class_rates(Z, Y - 1, mask=KEEP, eps_sq=1), ValueError, "label"),
        (lambda: cf.ClassMoments().update(Z, mask=KEEP[1:]), ValueError, "one boolean per row"),
        (lambda: cf.ClassMoments().merge(cf.ClassMoments(normalize=True)), ValueError, "normalize"),
    ],
)
def test_bad_options_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_what_a_second_input_takes_by_default():
    shared = cf.ctrl_objective(Z, W, Y, mask=KEEP, eps_sq=1)
    assert_close(shared, cf.ctrl_objective(Z[:4], W[:4], Y[:4], eps_sq=1), 1e-5)
    one = cf.rate_distance(Z, W, mask1=KEEP, mask2=True, eps_sq=1)
    assert_close(one, cf.rate_distance(Z[:4], W, eps_sq=1), 1e-5)
    # The last class is in the second input alone, which must count it.
    for _ in range(2):
        found = cf.ctrl_objective(Z, W, Y, mask=KEEP, mask_hat=True, eps_sq=EPS_SQ)
        assert_close(found, padded.objective(Z[:4], Y[:4], W, Y)[0], 1e-4)


@pytest.mark.parametrize(
    "y",
    [
        [0, 1, 1, 0, 2**62, -100],
        [0, 1, 1, 0, np.nan, 0.5],
        [0, 1, 1, 0, None, None],
        [*"bccb", "a", None],
    ],
    ids=["huge", "float", "none", "strings"],
)
def test_a_masked_label_is_neither_read_nor_counted(y):
    for labels, mask in [(y, KEEP.tolist()), *[(np.array(y), KEEP)] * 2]:
        found = cf.class_rates(Z, labels, mask=mask, eps_sq=1)
        assert_close(found, cf.class_rates(Z[:4], Y[:4], eps_sq=1), 1e-5)


def test_a_remembered_call_keeps_its_options():
    expected = cf.coding_rate(Z, eps_sq=1)
    for normalize in (True, True, 1, 1, np.True_, np.True_):
        assert_close(cf.coding_rate(3 * Z, normalize=normalize, eps_sq=1), expected, 1e-5)
    with pytest.raises(ValueError, match="per row"):
        cf.coding_rate(Z, normalize=True, mask=KEEP[1:], eps_sq=1)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
def test_class_moments(place, center, normalize, monkeypatch):
    """The first chunk is all padding, and so cannot say where the mean of 1e6 lies."""
    monkeypatch.setattr(implementation, "_BLOCK_ENTRIES", 40)
    (rows,), y, (mask,) = padded.batch("class_rates", 20, 4, np.float64)
    rows += 1e6 * (center and not normalize)
    moments = cf.ClassMoments(K, center=center, normalize=normalize, backend=place.backend)
    for b in (1, 0, 2, 3):
        moments.update(place.put(rows[b]), place.put(y[b]), mask=place.put(mask[b]))
        assert b != 1 or place.get(moments.rate_reduction(eps_sq=1)) == 0
    kept = rows[mask] / (padded.norms_of(rows[mask]) if normalize else 1)
    expected = oracle.reduction(kept - center * kept.mean(0), y[mask], K, EPS_SQ)[0]
    assert_close(place.get(moments.rate_reduction(eps_sq=EPS_SQ)), expected, 1e-8)
    assert place.get(moments.counts).tolist() == np.bincount(y[mask]).tolist()


def test_a_pickled_accumulator_goes_on_normalising():
    moments = pickle.loads(pickle.dumps(cf.ClassMoments(normalize=True).update(2 * Z)))
    expected = cf.coding_rate(np.concatenate([Z, W]), eps_sq=1)
    assert_close(moments.update(5 * W).coding_rate(eps_sq=1), expected, 1e-5)
