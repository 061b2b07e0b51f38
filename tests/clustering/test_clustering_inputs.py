"""SubspaceClustering on every kind of input, on large input, and on bad input."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

import ctrlfast as cf
from ctrlfast.datasets import make_subspaces
from ctrlfast.metrics import clustering_accuracy

X, y = make_subspaces([120, 80, 50], 20, [3, 4, 2], noise=0.001, random_state=0)


def fit(rows, k=3, **parameters):
    return cf.SubspaceClustering(k, random_state=0, **parameters).fit(rows)


def as_memory_map(rows, folder):
    np.save(folder / "X.npy", rows)
    return np.load(folder / "X.npy", mmap_mode="r")


def as_hdf5(rows, folder):
    file = pytest.importorskip("h5py").File(folder / "X.h5", "w")
    return file.create_dataset("X", data=rows, chunks=(64, 20))


KINDS = {
    "memory map": as_memory_map,
    "hdf5": as_hdf5,
    "sparse": lambda rows, _: sparse.coo_matrix(rows),
    "dask": lambda rows, _: pytest.importorskip("dask.array").from_array(rows, chunks=(70, 10)),
    "frame": lambda rows, _: pytest.importorskip("pandas").DataFrame(rows),
    "float32": lambda rows, _: rows.astype(np.float32),
    "huge": lambda rows, _: rows * 1e300,
    "tiny": lambda rows, _: rows * 1e-300,
    "rescaled": lambda rows, _: rows * np.logspace(-9, 9, len(rows))[:, None],
}


@pytest.fixture(scope="module")
def sampled():
    return fit(X, sample_size=150)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_gives_the_same_model(kind, sampled, tmp_path):
    rows = KINDS[kind](X, tmp_path)
    m = fit(rows, sample_size=150)
    assert np.array_equal(m.labels_, y)
    assert np.array_equal(m.sample_indices_, sampled.sample_indices_)
    assert np.array_equal(np.asarray(m.predict(rows)), y)
    assert np.asarray(m.score_samples(rows)) == pytest.approx(sampled.score_samples(X), abs=0.01)


@pytest.mark.parametrize("seed", [0, 4, 9, 10, 15])
def test_rounding_the_rows_does_not_change_the_density(seed):
    rows, _ = make_subspaces([120, 80, 50], 20, [3, 4, 2], noise=0.001, random_state=seed)
    exact, rounded = (fit(rows.astype(dtype), sample_size=150) for dtype in ("f8", "f4"))
    assert rounded.score_samples(rows) == pytest.approx(exact.score_samples(rows), abs=0.01)


def test_device_rows_are_scored_on_their_device(cupy, sampled):
    rows = cupy.asarray(X)
    m = fit(rows, sample_size=150)
    assert np.array_equal(m.labels_, y)
    assert np.array_equal(m.predict(rows).get(), y)
    assert m.score_samples(rows).get() == pytest.approx(sampled.score_samples(X))


def peak_bytes(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_cluster_of_one_row_in_200_is_found_from_a_sample():
    rows, labels = make_subspaces([30_000, 20_000, 9_700, 300], 40, [5] * 4, random_state=0)
    m, peak = peak_bytes(lambda: fit(rows, 4, sample_size=600))
    assert np.array_equal(m.labels_, labels)
    assert peak < rows.nbytes * 3


def test_wide_rows_need_no_square_of_their_width():
    rows, labels = make_subspaces(25, 30_000, [3, 4, 5], noise=0.1, random_state=0)
    m, peak = peak_bytes(lambda: fit(rows))
    assert clustering_accuracy(labels, m.labels_) == 1
    assert peak < rows.nbytes * 5


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_zero_rows_get_no_cluster(convert):
    rows = convert(np.vstack([np.zeros((300, 20)), X]))
    m = fit(rows)
    assert np.array_equal(m.labels_, [-1] * 300 + y.tolist())
    assert np.array_equal(np.isneginf(m.score_samples(rows)), m.labels_ < 0)
    assert "300 rows are zero" in m.summary()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_repeated_rows_count_once(convert):
    m = fit(convert(np.repeat(X, 40, axis=0)))
    assert np.array_equal(m.labels_, np.repeat(y, 40))
    assert sorted(m.sample_indices_ // 40) == list(range(len(X)))


@pytest.mark.parametrize("k", [3, "auto"])
def test_outliers_spoil_no_cluster_and_score_lowest(k):
    rows = np.vstack([X, 100 * np.random.default_rng(0).standard_normal((25, 20))])
    m = fit(rows, k)
    assert clustering_accuracy(y, m.labels_[: len(X)]) == 1
    assert sorted(m.ranks_) == [2, 3, 4]
    assert (np.argsort(m.score_samples(rows))[:25] >= len(X)).sum() >= 23


def test_a_graph_in_more_pieces_than_clusters_is_cut_between_pieces():
    rng = np.random.default_rng(0)
    rows = sparse.block_diag([rng.standard_normal((40, 3)) for _ in range(6)])
    labels = fit(rows, 4).labels_.reshape(6, 40)
    assert (labels == labels[:, :1]).all()
    assert len(np.unique(labels)) == 4
    assert fit(rows, "auto").n_clusters_ == 6


def test_as_many_clusters_as_rows_or_just_one():
    assert sorted(fit(X[::50], 5).labels_) == list(range(5))
    assert not fit(X, 1).labels_.any()


def test_too_few_directions_give_fewer_clusters_and_a_warning():
    with pytest.warns(ConvergenceWarning, match="only 2 of n_clusters=3"):
        m = fit(np.kron(np.arange(1, 11)[:, None], np.eye(2)))
    assert clustering_accuracy([0, 1] * 10, m.labels_) == 1


@pytest.mark.parametrize(
    ("rows", "parameters", "message"),
    [
        (np.repeat(X[:2], 50, axis=0), {}, "needs 3 distinct rows that are not zero, and X has 2"),
        (X[:2], {}, "more than the rows"),
        (X * 0, {}, "every row of X is zero"),
        (X[:0], {}, "0 sample"),
        (np.vstack([np.tile(X, (9, 1)), X[0] * np.nan]), {"sample_size": 30}, "NaN"),
        (X, {"n_clusters": 2.5}, "n_clusters must be an integer"),
        (X, {"ridge": 0}, "ridge must be"),
        (X, {"signed": "yes"}, "signed must be"),
        (X, {"sample_size": 2}, "sample_size=2 is too small"),
        (sparse.eye_array(10**6), {"sample_size": 10**6}, "lower sample_size"),
    ],
)
def test_bad_input_is_named_and_the_model_is_kept(rows, parameters, message):
    m = fit(X[::4], ridge=0.01, n_neighbors=5)
    labels = m.labels_
    with pytest.raises(ValueError, match=message):
        m.set_params(**parameters).fit(rows)
    assert m.labels_ is labels
    assert m.n_features_in_ == 20


def test_auto_does_not_take_a_small_cluster_for_outliers():
    rows, labels = make_subspaces([10_000, 10_000, 100], 30, [3, 4, 5], noise=0.1, random_state=2)
    m = fit(rows, "auto", sample_size=1000)
    assert m.n_clusters_ == 3
    assert (m.labels_[labels == 2] == 2).mean() > 0.95
