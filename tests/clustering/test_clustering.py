"""SubspaceClustering finds planted subspaces, and behaves as a scikit-learn clusterer."""

import re

import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import parametrize_with_checks

import ctrlfast as cf
from ctrlfast._cli import demo
from ctrlfast._clustering import coding, graph, sample, spectral
from ctrlfast._stats.eigen import unit_rows
from ctrlfast.datasets import make_subspaces
from ctrlfast.metrics import clustering_accuracy


def fit(X, k="auto", **parameters):
    return cf.SubspaceClustering(k, random_state=0, **parameters).fit(X)


@pytest.fixture(scope="module")
def planted():
    X, y = make_subspaces([150, 80, 40], 30, [3, 6, 4], noise=0.02, random_state=0)
    return X, y, fit(X[::2], 3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([cf.SubspaceClustering()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize("k", [5, "auto"])
def test_unequal_ranks_and_sizes(noise, k):
    X, y = make_subspaces(
        [40, 300, 100, 150, 60], 50, [2, 12, 5, 8, 3], noise=noise, random_state=1
    )
    m = fit(X, k)
    assert clustering_accuracy(y, m.labels_) >= 0.99
    assert m.ranks_.tolist() == [12, 8, 5, 3, 2]


@pytest.mark.parametrize("alpha", [0.1, 1])
def test_subspaces_that_intersect(alpha):
    X, y = make_subspaces(200, 9, [6] * 5, alpha=alpha, random_state=0)
    assert clustering_accuracy(y, fit(X, 5).labels_) >= 0.97


def test_digits():
    X, y = load_digits(return_X_y=True)
    assert clustering_accuracy(y, fit(X, 10).labels_) > 0.85


def test_opposite_sides_are_one_line_or_two_clusters_as_k_demands():
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    blobs = 0.3 * rng.standard_normal((200, 5)) + (2 * y[:, None] - 1)
    assert clustering_accuracy(y, (m := fit(blobs, 2)).labels_) == 1
    assert m.signed_
    lines, y = make_subspaces(60, 10, [1, 1, 1], random_state=0)
    assert clustering_accuracy(y, fit(lines, 3).labels_) == 1


def test_new_rows_join_their_subspace_and_strangers_score_low(planted):
    X, y, m = planted
    assert np.array_equal(m.predict(X[::2]), m.labels_)
    assert np.array_equal(m.predict(X), y)
    strangers = np.random.default_rng(0).standard_normal((50, 30))
    assert m.score_samples(strangers).max() < np.quantile(m.score_samples(X[1::2]), 0.05)


def test_scores_are_those_of_the_density_that_the_attributes_describe(planted):
    X, _, m = planted
    owners, density = np.repeat(np.arange(3), m.ranks_), 0
    for j, level in enumerate(m.noise_variances_):
        U = m.components_[owners == j]
        shape = U.T * (m.variances_[owners == j] - level) @ U + level * np.eye(30)
        density += m.weights_[j] * stats.multivariate_t(m.means_[j], shape, df=4).pdf(
            X / np.linalg.norm(X, axis=1, keepdims=True)
        )
    assert m.score_samples(X) == pytest.approx(np.log(density), abs=1e-6)


def test_choices_can_be_given_and_are_reported(planted):
    X, _, found = planted
    names = "ridge", "n_neighbors", "signed", "eps_sq"
    chosen = {name: getattr(found, f"{name}_") for name in names}
    again = fit(X[::2], 3, **chosen)
    assert (again.affinity_matrix_ != found.affinity_matrix_).nnz == 0
    assert "found" not in again.summary()
    m = fit(X, 3, ridge=0.25, n_neighbors=9, signed=True, eps_sq=0.5, rank=7, sample_size=100)
    assert (m.ridge_, m.n_neighbors_, m.signed_, m.eps_sq_) == (0.25, 9, True, 0.5)
    assert m.ranks_.tolist() == [7] * 3
    assert len(m.sample_indices_) == 110
    assert fit(X, max_clusters=2).n_clusters_ == 2


def test_the_affinity_is_symmetric_and_joins_rows_of_one_subspace(planted):
    _, y, m = planted
    A, classes = m.affinity_matrix_.toarray(), y[::2][m.sample_indices_]
    assert np.array_equal(A, A.T)
    assert A.min() == 0 == A.diagonal().max()
    assert A[classes[:, None] == classes].sum() > 0.98 * A.sum()


def test_of_graphs_that_give_one_cut_the_widest_eigengap_is_reported():
    X, _ = make_subspaces(70, 20, [3, 3], random_state=0)
    gaps = [fit(X, 2, ridge=0.001, n_neighbors=q).eigengap_ for q in ("auto", 6, 14, 32)]
    assert gaps[0] == max(gaps[1:]) > gaps[1]


def test_a_seed_repeats_the_result():
    X = np.random.default_rng(0).standard_normal((300, 8))
    first, second = (fit(X, 4, sample_size=220) for _ in range(2))
    assert np.array_equal(first.labels_, second.labels_)
    assert np.array_equal(first.score_samples(X), second.score_samples(X))


def test_a_saved_model_is_whole(planted, tmp_path):
    X, _, m = planted
    cf.save(m, tmp_path / "m.ctrl")
    loaded = cf.load(tmp_path / "m.ctrl")
    assert np.array_equal(loaded.score_samples(X), m.score_samples(X))
    assert (loaded.affinity_matrix_ != m.affinity_matrix_).nnz == 0
    assert loaded.summary() == m.summary()


def test_progress_shows_when_asked_for(planted, capsys):
    fit(planted[0], 3, ridge=0.01)
    assert capsys.readouterr().err == ""
    fit(planted[0], 3, ridge=0.01, verbose=True)
    assert "100%" in capsys.readouterr().err


def test_neighbours_are_the_largest_entries_of_the_rate_gradient_times_the_rows(planted):
    rows, ridge = unit_rows(planted[0]), 0.003
    weights = cf.coding_rate(rows, eps_sq=30 * ridge, return_grad=True)[1] @ rows.T
    weights /= np.sqrt(np.outer(weights.diagonal(), weights.diagonal()))
    np.fill_diagonal(weights, 0)
    found = graph.neighbours(sample.coordinates(rows), ridge, 4, signed=False)
    assert abs(found.cosines) == pytest.approx(-np.sort(-abs(weights))[:, :5], abs=1e-5)
    assert found.cosines == pytest.approx(np.take_along_axis(weights, found.indices, 1), abs=1e-5)


def test_coding_length_is_its_formula(planted):
    X, y, _ = planted
    rows, expected = unit_rows(X), 0
    for j, share in enumerate(np.bincount(y) / len(y)):
        scaled = np.eye(30) + 30 / 0.2 * rows[y == j].T @ rows[y == j] / (y == j).sum()
        expected += share * (np.linalg.slogdet(scaled)[1] / 2 - np.log(share))
    assert coding.CodingLength(sample.coordinates(rows), "native").length(y, 0.2) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("method", ["length", "cost"])
def test_numbering_the_clusters_otherwise_changes_no_bit_of_a_coding_length(method):
    rng = np.random.default_rng(0)
    coder = coding.CodingLength(sample.coordinates(rng.normal(size=(600, 20))), "native")
    nats = getattr(coder, method)
    for k in range(3, 30):
        labels = rng.integers(k, size=600)
        assert nats(rng.permutation(k)[labels], 0.01) == nats(labels, 0.01)


def test_the_eigensolver_finds_every_piece_of_a_graph():
    rng = np.random.default_rng(0)
    pieces = sparse.block_diag([sparse.random_array((60, 60), density=0.1, rng=rng)] * 7).tocsr()
    A = pieces + pieces.T
    expected = np.linalg.eigvalsh(sparse.csgraph.laplacian(A.toarray(), normed=True))
    values = spectral.least_eigenpairs(A - sparse.diags_array(A.diagonal()), 10, 0).values
    assert values == pytest.approx(expected[:10], rel=0.02, abs=1e-5)


def test_the_demo_goes_from_unlabelled_rows_to_orthogonal_codes():
    text, pictures = demo._without_labels(gpu=False)
    assert "match 100.0%" in text
    before, after = map(float, re.search(r"from (0\.\d+) to (0\.\d+)", text).groups())
    assert after < 0.02 < before
    assert list(pictures) == ["unlabelled-clusters", "unlabelled-report"]


@pytest.mark.parametrize("k", [13, "auto"])
def test_planes_among_subspaces_that_fill_the_space(k):
    ranks = [2, 10, 9, 2, 8, 3, 10, 2, 7, 9, 4, 10, 6]
    X, y = make_subspaces([150, 60] * 6 + [100], 30, ranks, noise=0.01, random_state=0)
    assert clustering_accuracy(y, fit(X, k).labels_) >= 0.99


@pytest.mark.parametrize("noise", [0, 0.01])
def test_one_subspace_is_one_cluster(noise):
    m = fit(make_subspaces(300, 20, 3, noise=noise, random_state=0)[0])
    assert (m.n_clusters_, m.ranks_.tolist()) == (1, [3])


def test_auto_joins_the_pieces_of_close_subspaces():
    X, y = make_subspaces(150, 15, [4] * 5, noise=0.01, random_state=1)
    assert clustering_accuracy(y, fit(X).labels_) >= 0.99


def test_blobs_that_blend_are_labelled_nearly_as_by_their_true_centres():
    rng = np.random.default_rng(0)
    centres, y = rng.standard_normal((6, 60)), np.arange(600) % 6
    X = centres[y] + 2.6 * rng.standard_normal((600, 60))
    m = fit(X, 6, signed=True, ridge=1, n_neighbors=32)
    assert m.eigengap_ < 1
    assert clustering_accuracy(y, m.labels_) > ((X @ centres.T).argmax(axis=1) == y).mean() - 0.1
