"""Input as users hold it, and input that is wrong."""

from types import SimpleNamespace
from weakref import ref

import numpy as np
import pytest
import scipy.sparse

import ctrlfast as cf
import svd_oracle as oracle
from ctrlfast._arrays.cupy import CUPY
from ctrlfast._rates import execute, native
from places import enter
from svd_oracle import assert_close, assert_contract, unit_rows

Z = unit_rows(np.random.default_rng(2), 24, 10)
Y = np.arange(24) % 3
VIEWS = {
    "transposed": lambda x: np.ascontiguousarray(x.mT).mT,
    "sliced": lambda x: np.repeat(np.repeat(x, 2, -1), 3, -2)[..., ::3, ::2],
    "reversed": lambda x: x[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1],
    "batch axes swapped": lambda x: x.swapaxes(0, 1).copy().swapaxes(0, 1),
    "broadcast and read-only": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


def same_as_clean(Z_held, y_held):
    value, gradient = cf.rate_reduction(Z_held, y_held, eps_sq=0.5, return_grad=True)
    assert_close((value, gradient), oracle.reduction(Z, Y, 3, 0.5), 1e-5)
    return gradient


@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(place, view):
    batch = VIEWS[view](unit_rows(np.random.default_rng(3), 3, 4, 24, 10))
    options = {"eps_sq": 0.5, "return_grad": True}
    assert_contract(place(cf.coding_rate, batch, **options), oracle.rate(batch, 0.5))
    y = np.repeat(Y[::-1], 2)[::-2]
    assert_contract(
        place(cf.rate_reduction, batch, y, **options), oracle.reduction(batch, Y, 3, 0.5)
    )


@pytest.mark.parametrize(
    "y",
    [
        Y.tolist(),
        Y.astype(np.uint8),
        Y.astype(">i4"),
        Y.astype(float),
        Y.astype(object),
        np.array(["cat", "dog", "eel"])[Y],
        np.array(["cat", "dog", "eel"], object)[Y],
    ],
    ids=lambda y: str(getattr(y, "dtype", "list")),
)
def test_labels_as_users_hold_them(y):
    same_as_clean(Z, y)


def test_rows_as_users_hold_them(tmp_path):
    np.save(tmp_path / "Z.npy", Z)
    unaligned = np.frombuffer(b"\0" + Z.tobytes(), np.float32, offset=1).reshape(Z.shape)
    for held in (np.load(tmp_path / "Z.npy", mmap_mode="r"), Z.astype(">f4"), unaligned):
        assert same_as_clean(held, Y).dtype == np.float32
    assert same_as_clean(Z.tolist(), Y).dtype == np.float64


def test_data_frames():
    pandas = pytest.importorskip("pandas")
    names = pandas.Series(np.array(["b", "a", "c"])[Y])
    same_as_clean(pandas.DataFrame(Z), names)
    same_as_clean(pandas.DataFrame(Z).astype("Float64"), names.astype("category"))


def test_two_sets_of_string_labels_are_numbered_together():
    names = np.array(["a", "b", "c"])
    named = cf.rate_distance(Z, Z[:5], names[Y], ["c"] * 5, eps_sq=0.5)
    assert named == cf.rate_distance(Z, Z[:5], Y, [2] * 5, eps_sq=0.5)


def test_integers_and_mixed_floats_give_float64(place):
    whole = np.arange(12).reshape(4, 3)
    assert_contract(place(cf.coding_rate, whole, eps_sq=2, return_grad=True), oracle.rate(whole, 2))
    mixed = place(cf.rate_distance, Z, Z[:9].astype(np.float64), eps_sq=0.5, return_grad=True)
    assert mixed[0].dtype == np.float64
    assert_contract(mixed, oracle.distance(Z, Z[:9], 0 * Y, 0 * Y[:9], 1, 0.5))


def test_an_empty_batch(place):
    value, gradient = place(cf.class_rates, np.empty((0, 24, 10)), Y, eps_sq=1, return_grad=True)
    assert (value.shape, gradient.shape) == ((0, 3), (0, 24, 10))


def test_eps_sq_as_an_array(place):
    for eps_sq in (np.float32(0.5), np.array([0.5]), np.array(0.5, np.float32)):
        assert_close(place(cf.coding_rate, Z, eps_sq=eps_sq), oracle.rate(Z, 0.5)[0], 1e-5)


def test_bad_labels_and_weights(place):
    batch, y, weights = np.stack([Z, Z]), np.stack([Y, Y]), np.ones((2, 24, 2))
    y[1, 7], weights[1, 7, 1] = 3, -1
    for name, options in [("y", {"y": y, "n_classes": 3}), ("membership", {"membership": weights})]:
        if place.is_device:
            value = place(cf.rate_reduction, batch, eps_sq=0.5, **options)
            assert list(np.isnan(value)) == [False, True]
        else:
            with pytest.raises(ValueError, match=f"^{name} holds"):
                place(cf.rate_reduction, batch, eps_sq=0.5, **options)


HUGE = np.broadcast_to(np.float32(1), (20_000, 20_000))
MISTAKES = [
    (lambda: cf.coding_rate(Z[0], eps_sq=1), ValueError, r"Z must have shape \(\.\.\., n, d\)"),
    (lambda: cf.coding_rate(Z[:0], eps_sq=1), ValueError, "at least one row"),
    (lambda: cf.coding_rate(Z * 1j, eps_sq=1), TypeError, "real numbers"),
    (lambda: cf.coding_rate([[1, 2], [3]], eps_sq=1), TypeError, "rectangular"),
    (lambda: cf.coding_rate(scipy.sparse.eye(3), eps_sq=1), TypeError, "toarray"),
    (lambda: cf.coding_rate(np.ma.masked_less(Z, 0), eps_sq=1), ValueError, "masked"),
    (lambda: cf.coding_rate(Z), TypeError, "eps_sq"),
    (lambda: cf.coding_rate(Z, eps_sq=0), ValueError, "eps_sq must be positive"),
    (lambda: cf.coding_rate(Z, eps_sq=np.nan), ValueError, "eps_sq must be positive"),
    (lambda: cf.coding_rate(Z, eps_sq="1"), TypeError, "eps_sq must be one"),
    (lambda: cf.rate_from_moment(np.eye(2), eps_sq=None), TypeError, "eps_sq must be one"),
    (lambda: cf.coding_rate(Z, eps_sq=1, precision="half"), ValueError, "precision"),
    (lambda: cf.coding_rate(Z, eps_sq=1, backend="gpu"), ValueError, "backend"),
    (lambda: cf.coding_rate(HUGE, eps_sq=1, return_grad=True), ValueError, "limit of 16,384"),
    (lambda: cf.logdet(HUGE), ValueError, "limit of 16,384"),
    (lambda: cf.logdet(Z), ValueError, "A must be square"),
    (lambda: cf.class_rates(Z, eps_sq=1), ValueError, "either labels"),
    (lambda: cf.class_rates(Z, Y[:5], eps_sq=1), ValueError, "one label per row"),
    (lambda: cf.class_rates(Z, Y + 0.5, eps_sq=1), ValueError, "whole numbers"),
    (lambda: cf.class_rates(Z, Y - 1, eps_sq=1), ValueError, "label -1 at row 0"),
    (lambda: cf.class_rates(Z, Y * 10**12, eps_sq=1), ValueError, "np.unique"),
    (lambda: cf.class_rates(Z, Y, eps_sq=1, n_classes=2.5), TypeError, "n_classes"),
    (lambda: cf.class_rates(Z, membership=Z.T, eps_sq=1), ValueError, "membership must have"),
    (lambda: cf.rate_distance(Z, Z.T, eps_sq=1), ValueError, "Z1 and Z2 must agree"),
    (lambda: cf.rate_distance(Z, Z[:5], Y, eps_sq=1), ValueError, "y2 must hold"),
    (lambda: cf.rate_distance(Z, Z, None, Y, eps_sq=1), ValueError, "without y1"),
    (lambda: cf.set_num_threads(0), ValueError, "between 1 and"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_host_and_device_arrays_do_not_mix(cupy):
    with pytest.raises(TypeError, match=r"cupy\.asarray\(Z2\)"):
        cf.rate_distance(cupy.asarray(Z), Z, eps_sq=1)
    with pytest.raises(TypeError, match="Z2 must be"):
        cf.rate_distance(Z, cupy.asarray(Z), eps_sq=1)


def test_a_build_without_cuda_falls_back_with_one_warning(cupy, monkeypatch):
    monkeypatch.setattr(native, "missing_cuda", lambda: "this build has no CUDA")
    execute._warn_once.cache_clear()
    with pytest.raises(RuntimeError, match="no CUDA"):
        cf.coding_rate(cupy.asarray(Z), eps_sq=0.5, backend="native")
    with pytest.warns(RuntimeWarning, match="no CUDA") as caught:
        values = [cf.coding_rate(cupy.asarray(Z), eps_sq=0.5).get() for _ in range(2)]
    assert len(caught) == 1
    assert_close(values, [oracle.rate(Z, 0.5)[0]] * 2, 1e-6)


def test_the_warning_says_how_to_build_with_cuda(monkeypatch):
    monkeypatch.setattr(native._native, "cuda_built", lambda: False)
    assert "CTRLFAST_CUDA=FETCH pip install ." in native.missing_cuda.__wrapped__()


def test_bfloat16_on_a_device(device_place):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    rows, weights = Z.astype(bfloat16), np.eye(3)[Y].astype(bfloat16)
    eps_sq = np.array(0.5, bfloat16)
    found = device_place(
        cf.rate_reduction, rows, membership=weights, eps_sq=eps_sq, return_grad=True
    )
    assert found[0].dtype == found[1][0].dtype == np.float32
    assert_contract((found[0], found[1][0]), oracle.reduction(rows.astype(float), Y, 3, 0.5))


def test_what_a_captured_call_allocates_never_returns_to_the_pool(monkeypatch, request):
    xp, made = enter("shim", monkeypatch, request).xp, []
    stream = SimpleNamespace(ptr=7, is_capturing=lambda: False)
    monkeypatch.setattr(xp.cuda, "get_current_stream", lambda: stream)
    monkeypatch.setattr(CUPY, "_captured", [])
    monkeypatch.setattr(CUPY, "view", lambda x, real=CUPY.view: made.append(ref(x)) or real(x))
    monkeypatch.setattr(CUPY, "address", lambda x: made.append(ref(x)) or x.data.ptr)
    rows, y = xp.asarray(Z), xp.asarray(Y.astype(np.uint8))

    def survivors():
        made.clear()
        cf.class_rates(rows, y, n_classes=3, eps_sq=0.5)
        return sum(x() is not None for x in made)

    assert survivors() == 1
    stream.is_capturing = lambda: True
    # The rows, the converted labels, the total, the values and the workspace.
    assert survivors() == len(made) == 5
    with pytest.raises(ValueError, match="pass n_classes"):
        cf.class_rates(rows, y, eps_sq=0.5)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_repeated_call_counts_its_classes_afresh(dtype):
    batch, y = np.stack([Z, Z]), np.zeros((24, 4), dtype).T[::-2]
    for k in (1, 5, 3):
        y[1, -1] = k - 1
        assert cf.class_rates(batch, y, eps_sq=0.5).shape == (2, k)
        assert cf.rate_distance(batch, batch, 0 * y, y, eps_sq=0.5)[1] >= 0
    y[0, 0] = np.iinfo(dtype).max
    with pytest.raises(ValueError, match="classes"):
        cf.class_rates(batch, y, eps_sq=0.5)
