"""Not told k, SubspaceClustering finds a useful number, and says when it is a guess."""

import itertools

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score

import ctrlfast as cf
from clustering.motion import tracks
from ctrlfast.datasets import make_subspaces
from ctrlfast.metrics import clustering_accuracy

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")


def fit(X, **parameters):
    return cf.SubspaceClustering(random_state=0, **parameters).fit(X)


def guess(X, **parameters):
    with pytest.warns(ConvergenceWarning, match="no count stands out.*Give n_clusters"):
        return fit(X, **parameters)


def test_clean_subspaces_give_a_plain_verdict_and_no_warning():
    m = fit(make_subspaces(40, 30, [2, 3, 4], noise=0.01, random_state=0)[0])
    assert m.summary().startswith("3 subspace clusters, clearly marked")
    assert m.criterion_ == "eigenvalue jump"
    assert max(m.count_scores_, key=m.count_scores_.get) == 3


def test_blobs_that_are_far_apart_give_no_warning():
    X, y = make_blobs([100, 100, 15], 30, random_state=0)
    assert clustering_accuracy(y, (m := fit(X)).labels_) == 1
    assert m.criterion_ == "eigenvalue jump"


@pytest.mark.parametrize("width", [2, 3, 30])
def test_noise_gives_one_cluster_or_a_warning(width, recwarn):
    m = fit(np.random.default_rng(0).standard_normal((150, width)))
    assert m.n_clusters_ == 1 or recwarn.pop(ConvergenceWarning)
    assert max(m.count_scores_) <= 50


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return y[:600], guess(X[:600], max_clusters=20, sample_size=500)


def test_where_clusters_blend_modularity_gives_the_count(digits):
    y, m = digits
    assert m.criterion_ == "modularity"
    assert m.n_clusters_ == max(m.count_scores_, key=m.count_scores_.get)
    assert adjusted_rand_score(y, m.labels_) > 0.7


def test_other_good_counts_are_listed_and_drawn(digits):
    m = digits[1]
    scores = list(m.alternatives_.values())
    assert scores == [m.count_scores_[k] for k in m.alternatives_] == sorted(scores)[::-1]
    assert m.n_clusters_ not in m.alternatives_
    assert f"Other good counts: {next(iter(m.alternatives_))}" in m.summary().splitlines()[0]
    pytest.importorskip("matplotlib")
    curve, chosen = cf.plots.clusters(m).axes[2].lines
    assert dict(zip(*curve.get_data(), strict=True)) == m.count_scores_
    assert chosen.get_xdata()[0] == m.n_clusters_


def test_a_guess_leaves_each_cluster_eight_rows():
    m = guess(np.random.default_rng(0).standard_normal((40, 60)))
    assert max(m.count_scores_) == 5


def test_noisy_subspaces_in_many_columns_are_not_split():
    X, y = make_subspaces(150, 400, [3, 4, 5, 6], alpha=0.04, noise=0.05, random_state=0)
    assert clustering_accuracy(y, fit(X).labels_) > 0.99


def test_the_long_thin_graphs_of_two_moving_bodies_are_not_cut_up():
    assert guess(tracks(8, [120, 60], 15, drift=0.3)[0], normalize=True).n_clusters_ == 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("scene", [(9, [110, 62], 20), (20, [60, 54], 26)])
def test_pieces_must_save_much_to_overrule_the_count_of_the_eigenvalues(scene):
    assert fit(tracks(*scene)[0]).n_clusters_ == 2


def test_rows_left_over_from_several_subspaces_make_no_cluster():
    rng, noises = np.random.default_rng(2), itertools.cycle([0, 0.01, 0.1])
    # The 28th of the benchmark's draws, in which a fine cut has one mixed piece.
    for k in 2 + np.arange(28) % 19:
        shape = rng.integers(40, 200, k), rng.choice([30, 50, 100, 200]), rng.integers(2, 11, k)
        X, _ = make_subspaces(*shape, noise=next(noises), random_state=rng)
    assert fit(X, normalize=True).n_clusters_ == k


def test_blobs_that_blend_away_from_the_origin_are_not_called_subspaces():
    guess(make_blobs(300, 10, centers=3, cluster_std=8, random_state=0)[0] + 50, max_clusters=6)


def test_the_number_of_subspaces_that_intersect():
    assert fit(make_subspaces(200, 9, [6] * 5, random_state=0)[0], normalize=True).n_clusters_ == 5
