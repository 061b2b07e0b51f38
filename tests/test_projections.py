import numpy as np
import pytest
from scipy import linalg, optimize, sparse

from ctrlfast.datasets import make_subspaces
from ctrlfast.projections import project_class_norms, project_stiefel


def spent(F, X, y):
    return np.array([np.mean(np.sum((X[y == j] @ F.T) ** 2, axis=1)) for j in np.unique(y)])


def assert_is_projection(E, F, X, y, tolerance=1e-8):
    """The problem is convex, so feasibility and the KKT conditions prove it."""
    budgets = spent(E, X, y)
    assert budgets.max() <= 1 + tolerance
    tight = np.unique(y)[budgets > 1 - 1e-6]
    if not len(tight):
        np.testing.assert_allclose(E, F, atol=1e-12, equal_nan=False)
        return
    normals = np.stack([(E @ X[y == j].T @ X[y == j]).ravel() for j in tight], axis=1)
    _, residual = optimize.nnls(normals / np.linalg.norm(normals, axis=0), (F - E).ravel())
    assert residual <= 100 * tolerance * np.linalg.norm(F)


@pytest.mark.parametrize("seed", range(40))
def test_class_norms_meet_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    k, D, d = rng.integers(1, 8), rng.integers(5, 30), rng.integers(1, 30)
    sizes = rng.integers(1, rng.choice([4, 60]), k)
    options = {"alpha": rng.choice([0, 0.1, 1]), "noise": rng.choice([0, 0.1])}
    X, y = make_subspaces(sizes, D, rng.integers(1, 5, k), **options, random_state=rng)
    X *= 10 ** rng.uniform(-1, 1, k)[y, None]
    F = rng.standard_normal((d, D)) * 10 ** rng.uniform(-1, 3)
    assert_is_projection(project_class_norms(F, X, y), F, X, y)


def test_class_norms_match_a_conic_solver():
    cp = pytest.importorskip("cvxpy")
    X, y = make_subspaces([4, 9, 6], 8, [2, 3, 3], random_state=0)
    F = np.random.default_rng(0).standard_normal((5, 8))
    E = cp.Variable(F.shape)
    limits = [cp.sum_squares(X[y == j] @ E.T) <= np.sum(y == j) for j in range(3)]
    cp.Problem(cp.Minimize(cp.sum_squares(E - F)), limits).solve()
    np.testing.assert_allclose(project_class_norms(F, X, y), E.value, atol=1e-4, equal_nan=False)


def test_identical_and_all_zero_classes():
    rng = np.random.default_rng(0)
    rows, F = rng.standard_normal((5, 7)), rng.standard_normal((3, 7))
    X, y = np.vstack([rows, rows, 0 * rows]), np.repeat([0, 1, 2], 5)
    alone = project_class_norms(F, rows, y[:5])
    np.testing.assert_allclose(project_class_norms(F, X, y), alone, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("rows", [3, 40])
def test_class_norms_take_input_as_users_hold_it(rows, cupy):
    X, y = make_subspaces(rows, 12, [2, 3], noise=0.1, random_state=0)
    F = np.random.default_rng(1).standard_normal((4, 12))
    expected = project_class_norms(F, X, y)
    order = np.random.default_rng(2).permutation(len(X))
    results = [
        project_class_norms(F.tolist(), X[order], np.array(["b", "a"])[y[order]]),
        project_class_norms(np.asfortranarray(F), sparse.coo_array(X), y.tolist()),
        project_class_norms(cupy.asarray(F), cupy.asarray(X), cupy.asarray(y)).get(),
    ]
    for result in results:
        np.testing.assert_allclose(result, expected, atol=1e-9, equal_nan=False)
    assert project_class_norms(F.astype(np.float32), X, y).dtype == np.float32


@pytest.mark.parametrize(
    ("F", "X", "y", "message"),
    [
        (np.ones((2, 3)), np.ones((2, 4)), [0, 1], "must agree"),
        (np.ones(3), np.ones((2, 3)), [0, 1], "2D"),
        (np.ones((2, 3)), np.ones((2, 3)), [0], "2 rows but y has 1"),
        (np.ones((2, 3)), np.ones((2, 3)), [0, np.nan], "y contains NaN"),
        (np.ones((2, 3)), np.ones((2, 3)), ["a", 1], "one type"),
        (np.ones((2, 3)), np.full((2, 3), np.inf), [0, 1], "X contains NaN"),
    ],
)
def test_bad_input_is_named(F, X, y, message):
    with pytest.raises(ValueError, match=message):
        project_class_norms(F, X, y)


@pytest.mark.parametrize("shape", [(3, 7), (5, 5), (7, 3)])
def test_stiefel_is_the_polar_factor(shape, cupy):
    F = np.random.default_rng(0).standard_normal(shape)
    for result in (project_stiefel(F), project_stiefel(cupy.asarray(F)).get()):
        np.testing.assert_allclose(result, linalg.polar(F)[0], atol=1e-12, equal_nan=False)
