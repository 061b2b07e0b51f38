"""Told k, SubspaceClustering keeps up with k-means, and stray rows take no cluster."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer, make_blobs
from sklearn.model_selection import GridSearchCV, ShuffleSplit

import ctrlfast as cf
from clustering.motion import tracks
from ctrlfast._clustering import sample, search
from ctrlfast.datasets import make_subspaces
from ctrlfast.metrics import clustering_accuracy


def fit(X, k, **parameters):
    return cf.SubspaceClustering(k, random_state=0, **parameters).fit(X)


def accuracy(X, y, **parameters):
    """On the first len(y) rows."""
    return clustering_accuracy(y, fit(X, len(np.unique(y)), **parameters).labels_[: len(y)])


def answers(questions, n):
    rng, y = np.random.default_rng(0), np.arange(n) % 3
    given = np.where(rng.random((questions, n)) < 0.7, y, rng.integers(0, 3, (questions, n)))
    return np.hstack(np.eye(3)[given]), y


def lengths(width, n=150):
    return make_blobs(n, centers=np.outer([5, 10, 15], np.ones(width)), random_state=0)


ROUND = {
    "blobs": lambda: make_blobs(300, 3, centers=6, center_box=(0, 20), random_state=1),
    "lengths": lambda: lengths(12),
    "lengths in many columns": lambda: lengths(100),
    "one column": lambda: lengths(1),
    "one-hot": lambda: answers(6, 400),
    "one-hot with 27 distinct rows": lambda: answers(3, 900),
    "table": lambda: load_breast_cancer(return_X_y=True),
}


@pytest.mark.parametrize("name", ROUND)
def test_round_clusters_come_within_three_points_of_k_means(name):
    X, y = ROUND[name]()
    theirs = KMeans(y.max() + 1, n_init=10, random_state=0).fit_predict(X)
    assert accuracy(X, y) >= clustering_accuracy(y, theirs) - 0.03


@pytest.fixture(scope="module")
def round_model():
    X, y = lengths(12, 300)
    return X, y, fit(X[::2], 3)


def test_a_round_model_sees_lengths_and_survives_saving(round_model, tmp_path):
    X, y, m = round_model
    assert not m.normalize_
    assert m.ranks_.tolist() == [0, 0, 0]
    assert m.summary().startswith("3 round clusters")
    assert clustering_accuracy(y, m.predict(X)) == 1
    assert m.score_samples(X * 1e200).max() < m.score_samples(X * 10).max() < m.score(X) - 10
    cf.save(m, tmp_path / "m.ctrl")
    assert np.array_equal(cf.load(tmp_path / "m.ctrl").score_samples(X), m.score_samples(X))


@pytest.mark.parametrize("convert", [lambda X: X * 1e-200, lambda X: sparse.csr_array(X * 1024)])
def test_units_change_no_prediction_of_a_round_model(round_model, convert):
    X, _, m = round_model
    again = fit(convert(X[::2]), 3)
    assert np.array_equal(again.predict(convert(X)), m.predict(X))
    assert again.score_samples(convert(X)) == pytest.approx(m.score_samples(X), abs=1e-3)


def test_a_round_model_scores_device_rows(cupy, round_model):
    X, _, m = round_model
    assert m.score_samples(cupy.asarray(X)).get() == pytest.approx(m.score_samples(X))


def test_normalize_can_be_given():
    X, y = lengths(12)
    assert accuracy(X, y, normalize=True) < 0.7
    assert not fit(make_subspaces(30, 10, [2, 2], random_state=0)[0], 2, normalize=False).normalize_


def test_documents_are_not_sorted_by_their_length():
    rng, y = np.random.default_rng(0), np.arange(240) % 3
    shares = 0.5 * rng.dirichlet(np.full(200, 0.3), 3) + 0.5 * rng.dirichlet(np.full(200, 0.3))
    assert accuracy(rng.multinomial(rng.lognormal(4, 1, 240).astype(int) + 3, shares[y]), y) > 0.9


@pytest.mark.parametrize(("seed", "frames"), [(1, 25), (1, 20), (7, 20)])
def test_a_small_moving_body_is_parted_from_a_large_background(seed, frames):
    assert accuracy(*tracks(seed, [150, 20], frames)) > 0.95


@pytest.mark.parametrize("scene", [(19, [63, 56, 121], 21), (66, [121, 44, 94], 25)])
def test_pieces_may_come_from_another_graph_than_the_best_cut(scene):
    assert accuracy(*tracks(*scene)) > 0.95


@pytest.mark.parametrize("seed", [52, 55, 59])
def test_the_pivoted_cut_finds_a_small_noisy_subspace(seed):
    X, y = make_subspaces([12, 39, 54, 31, 87], 60, [3, 1, 1, 2, 2], noise=0.2, random_state=seed)
    assert accuracy(X, y) > 0.9


def test_subspaces_are_not_sorted_by_lengths_that_vary_widely():
    X, y = make_subspaces(80, 10, [3] * 3, noise=0.01, random_state=0)
    assert accuracy(X * np.random.default_rng(0).lognormal(0, 4, (240, 1)), y) > 0.98


def topics(rng, y):
    counts, words = np.zeros((len(y), 160)), 50 * y[:, None] + rng.integers(0, 60, (len(y), 12))
    np.add.at(counts, (np.arange(len(y))[:, None], words), 1)
    return counts


@pytest.mark.parametrize(("groups", "size"), [(15, 2), (2, 7)])
def test_documents_that_share_no_word_take_no_cluster(groups, size):
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    strays = [rng.integers(1, 9, (size, 3)) for _ in range(groups)]
    assert accuracy(sparse.block_diag([topics(rng, y), *strays]), y) > 0.95


def test_documents_that_share_only_a_common_word_take_no_cluster():
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    strays = [rng.integers(3, 9, (8, 3)) for _ in range(4)]
    common = rng.random((332, 1))
    assert accuracy(sparse.hstack([sparse.block_diag([topics(rng, y), *strays]), common]), y) > 0.95


def test_far_rows_take_no_round_cluster():
    X, y = lengths(4)
    assert accuracy(np.vstack([X, np.diag([1e3, 1e3, 1e4, 1e9])]), y) == 1


def test_a_small_cluster_stays_if_no_group_needs_its_place():
    X, y = make_subspaces([250, 250, 12], 30, [3, 4, 2], noise=0.01, random_state=0)
    assert accuracy(X, y) == 1


@pytest.mark.parametrize(
    ("copied", "times", "jitter"), [(3, 30, 1e-7), (3, 30, 3e-3), (160, 3, 1e-6)]
)
def test_near_copies_count_once(copied, times, jitter):
    rng, y = np.random.default_rng(0), np.arange(160) % 4
    X = rng.normal(size=(4, 40))[y] + rng.normal(size=(160, 40)) + 1
    copies = np.repeat(X[:copied], times, axis=0)
    m = fit(np.vstack([X, copies * rng.normal(1, jitter, copies.shape)]), 4)
    assert len(m.sample_indices_) == 160
    assert clustering_accuracy(y, m.labels_[:160]) > 0.97


def test_a_row_with_many_copies_takes_no_round_cluster():
    X, y = lengths(4)
    assert accuracy(np.vstack([X, np.tile([10, 10, 10, 22], (3000, 1))]), y) == 1


def test_hashed_text_needs_memory_only_for_its_nonzeros():
    rng, y = np.random.default_rng(0), np.arange(120) % 3
    words = (rng.zipf(1.3, (120, 40)) % 200 + 150 * y[:, None]).ravel()
    entries = np.ones(len(words)), (np.repeat(np.arange(120), 40), words * 2003)
    X = sparse.csr_array(entries, shape=(120, 2**20))
    tracemalloc.start()
    m = fit(X, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert clustering_accuracy(y, m.labels_) == 1
    assert peak < 40e6
    assert m.score_samples(X[:2].toarray()) == pytest.approx(m.score_samples(X[:2]))


def test_many_clusters_are_found_from_few_graphs():
    X, y = make_blobs(808, 40, centers=101, random_state=0)
    assert len(search.settings(sample.coordinates(X), 101, None, None, None)) <= 3
    assert accuracy(X, y, normalize=True) > 0.98


def test_held_out_scores_give_a_threshold_that_new_rows_keep():
    rng, y = np.random.default_rng(0), np.arange(600) % 3
    X = rng.normal(size=(3, 200))[y] + 3 * rng.normal(size=(600, 200)) / np.arange(1, 201) ** 0.3
    m = fit(X[:200], 3, normalize=True)
    new, threshold = m.score_samples(X[200:]), np.quantile(m.held_out_scores_, 0.01)
    assert m.held_out_scores_.shape == (200,)
    assert (new < threshold).mean() < 0.05
    assert (new < np.quantile(m.score_samples(X[:200]), 0.01)).mean() > 0.5
    assert (m.score_samples(rng.permuted(X[200:], axis=1)) < threshold).mean() > 0.9


def test_a_search_by_score_finds_the_number_of_subspaces():
    X, _ = make_subspaces(50, 20, [2, 3, 3], noise=0.05, random_state=0)
    model = cf.SubspaceClustering(normalize=True, ridge=0.01, random_state=0)
    split = ShuffleSplit(1, test_size=0.3, random_state=0)
    search = GridSearchCV(model, {"n_clusters": [2, 3, 8]}, cv=split).fit(X)
    assert search.best_params_ == {"n_clusters": 3}
    assert search.score(np.vstack([X, X * 0])) == pytest.approx(search.score_samples(X).mean())


def test_typical_rows_are_the_likeliest_of_each_cluster(round_model):
    X, _, m = round_model
    scores = m.score_samples(X[::2])
    for j, indices in enumerate(m.typical_indices_):
        own = np.flatnonzero(m.labels_ == j)
        assert indices.tolist() == own[np.argsort(-scores[own])][:10].tolist()
