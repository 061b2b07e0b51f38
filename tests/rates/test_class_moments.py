"""`ClassMoments` against the rates of all rows at once."""

import pickle

import numpy as np
import pytest

import ctrlfast as cf
from ctrlfast._arrays import to_host
from ctrlfast._rates import moments as implementation
from device_standin import cupy  # noqa: F401

K = 5
_rng = np.random.default_rng(0)
Y = np.sort(_rng.integers(K - 1, size=90))
Z = (_rng.normal(size=(90, 6)) + Y[:, None]).astype(np.float32)
CHUNKS = [slice(0, 0), slice(0, 1), slice(1, 40), slice(40, 90)]


def assert_rates_of(moments, rows):
    rows, options = rows.astype(np.float64), {"eps_sq": 0.3, "backend": "reference"}
    for actual, expected in [
        (moments.coding_rate(eps_sq=0.3), cf.coding_rate(rows, **options)),
        (moments.class_rates(eps_sq=0.3), cf.class_rates(rows, Y, n_classes=K, **options)),
        (moments.rate_reduction(eps_sq=0.3), cf.rate_reduction(rows, Y, **options)),
        (moments.counts, np.bincount(Y, minlength=K)),
        (moments.moments[1], rows[Y == 1].T @ rows[Y == 1] / np.sum(Y == 1)),
    ]:
        np.testing.assert_allclose(to_host(actual), expected, rtol=1e-9, equal_nan=False)


def centred(rows, center=True):
    return rows - rows.mean(0, dtype=np.float64) * center


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_chunks_give_the_rates_of_the_whole(library, center):
    xp = pytest.importorskip(library)
    moments = cf.ClassMoments(K, center=center, backend="native")
    for rows in CHUNKS:
        chunk = xp.asarray(Z[rows], **({"requires_grad": True} if library == "torch" else {}))
        moments.update(chunk, xp.asarray(Y[rows]))
    assert_rates_of(moments, centred(Z, center))
    assert type(moments.moments).__name__ == ("Tensor" if library == "torch" else "ndarray")


@pytest.mark.parametrize("center", [False, True])
def test_device_chunks_stay_on_the_device(cupy, center):  # noqa: F811
    moments = cf.ClassMoments(K, center=center, backend="reference")
    for rows in CHUNKS:
        moments.update(cupy.asarray(Z[rows]), Y[rows])
    assert isinstance(moments.rate_reduction(eps_sq=0.3), cupy.ndarray)
    assert_rates_of(moments, centred(Z, center))


@pytest.mark.parametrize("center", [False, True])
def test_accumulators_merge_after_pickling(center):
    parts = [cf.ClassMoments(K, center=center).update(Z[rows], Y[rows]) for rows in CHUNKS]
    merged, before = cf.ClassMoments(K, center=center), parts[1].moments
    for part in parts[:2] + pickle.loads(pickle.dumps(parts[2:])):
        merged.merge(part)
    assert_rates_of(merged, centred(Z, center))
    assert np.array_equal(parts[1].moments, before)


def test_centring_survives_a_large_mean_and_goes_block_by_block(monkeypatch):
    monkeypatch.setattr(implementation, "_BLOCK_ENTRIES", 100)
    rows = np.round(Z.astype(np.float64) * 64) / 64
    assert_rates_of(cf.ClassMoments(K, center=True).update(rows + 2.0**30, Y), centred(rows))


def test_without_labels_there_is_one_class():
    moments = cf.ClassMoments().update(Z[:50]).update(Z[50:].tolist())
    expected = cf.coding_rate(Z.astype(np.float64), eps_sq=0.3)
    assert moments.coding_rate(eps_sq=0.3) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.update(Z), ValueError, "one label per row"),
        (lambda m: m.update(Z[None], Y), ValueError, r"shape \(n, d\)"),
        (lambda m: m.update(Z[:, :4], Y), ValueError, "width 4, but the earlier chunks had 6"),
        (lambda m: m.update(Z, Y + 2), ValueError, "label"),
        (lambda m: m.update(Z, Y.astype(str)), TypeError, "integer labels"),
        (lambda m: m.update(np.zeros((1, 16_000)), [0]), ValueError, "past the limit"),
        (lambda m: m.merge(cf.ClassMoments(K + 1)), ValueError, "same n_classes"),
        (lambda m: m.merge(Z), TypeError, "must be a ClassMoments"),
        (lambda m: cf.ClassMoments().coding_rate(eps_sq=1), ValueError, "no rows"),
    ],
)
def test_what_is_refused_changes_nothing(call, error, message, center):
    moments = cf.ClassMoments(K, center=center).update(Z, Y)
    with pytest.raises(error, match=message):
        call(moments)
    assert_rates_of(moments, centred(Z, center))
