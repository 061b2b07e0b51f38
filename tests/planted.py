"""Planted subspaces, and measures of a fitted encoder that share no code with the solver."""

import numpy as np

import ctrlfast as cf

DIMS = (3, 4, 5)


def subspaces(n=60, D=50, dims=DIMS, seed=0, **options):
    return cf.datasets.make_subspaces(n, D, dims, random_state=seed, **options)


def train_and_test(n, D=50, **options):
    X, y = subspaces(n + 100, D, **options)
    train = np.arange(len(y)) % (n + 100) < n
    return X[train], y[train], X[~train], y[~train]


def halves(X, y):
    return X[::2], y[::2], X[1::2], y[1::2]


def embeddings(counts, D=200, seed=0):
    """Classes that differ a little in their means, under one steep covariance and a large mean."""
    rng = np.random.default_rng(seed)
    means, spreads = 0.1 * rng.standard_normal((len(counts), D)), 3 / np.arange(1, D + 1) ** 0.5

    def draw(y):
        return 2 + means[y] + spreads * rng.standard_normal((len(y), D)), y

    classes = np.arange(len(counts))
    return *draw(classes.repeat(counts)), *draw(classes.repeat(100))


def cross_cosines(Z, y):
    unit = Z / np.linalg.norm(Z, axis=1, keepdims=True)
    return np.abs(unit @ unit.T)[y[:, None] != y]


def spent(Z, y):
    return np.array([(Z[y == j] ** 2).sum(axis=1).mean() for j in np.unique(y)])


def feasible_quality(Z, y, eps_sq=1.0):
    Z = Z / np.sqrt(spent(Z, y).max())

    def rate(rows):
        squares = np.linalg.svd(rows, compute_uv=False) ** 2
        return np.log1p(Z.shape[1] / (len(rows) * eps_sq) * squares).sum() / 2

    return rate(Z) - sum(np.mean(y == j) * rate(Z[y == j]) for j in np.unique(y))


def assert_close(actual, expected, tolerance=1e-9):
    """Equal to `tolerance` times the largest entry. NaN fails."""
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_same_model(model, other, tolerance=1e-8):
    assert model.classes_.tolist() == other.classes_.tolist()
    assert model.ranks_.tolist() == other.ranks_.tolist()
    assert_close(model.encoder_, other.encoder_, tolerance)
    assert_close(model.decoder_, other.decoder_, tolerance)
