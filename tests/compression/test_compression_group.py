"""GroupCoder, its solvers, and the norms behind it."""

import math

import numpy as np
import pytest
from scipy.optimize import linprog

from bench.compression import dictionary_rows, relative_error
from ctrlfast import compression
from ctrlfast.compression import GroupCoder, _conic, _max_norm

X, CLEAN = dictionary_rows(0, 120, 40, n_atoms=3, sparsity=2)


def make_coder(**settings):
    return GroupCoder(sampling_rate=0.5, width=10, random_state=0, **settings)


def test_a_group_decodes_from_its_code_alone():
    code = make_coder(n_atoms=3, sparsity=2).encode(X)
    assert code.radius == 2 * math.sqrt(3)
    assert code.values.size == pytest.approx(X.size / 2, rel=0.05)
    assert relative_error(CLEAN, GroupCoder(width=10).decode(code)) < 0.08
    with pytest.raises(ValueError, match="its seed selects"):
        GroupCoder().decode(code._replace(values=code.values[1:]))
    with pytest.raises(TypeError, match="GroupCode"):
        GroupCoder().decode(X)


def test_new_rows_decode_one_at_a_time():
    coder = make_coder(n_atoms=3, sparsity=2).fit(X[:100])
    codes = coder.transform(X[100:])
    decoded = coder.inverse_transform(codes)
    assert codes.shape == (20, 20)
    assert relative_error(CLEAN[100:], decoded) < 0.08
    assert abs(coder.inverse_transform(codes[:1]) - decoded[:1]).max() < 1e-6


@pytest.mark.parametrize("scale", [1, 1e-8])
def test_validated_radius_removes_outliers(scale):
    outliers = np.random.default_rng(1).choice([-10, 0, 10], X.shape, p=[0.025, 0.95, 0.025])
    assert relative_error(CLEAN, make_coder().denoise(scale * (X + outliers)) / scale) < 0.08


def test_gross_outliers_do_no_more_harm():
    rows = np.where(np.random.default_rng(1).random(X.shape) < 0.03, -9999, X)
    coder = make_coder().fit(rows)
    assert relative_error(CLEAN, coder.denoise(rows)) < 0.1
    assert relative_error(CLEAN, coder.inverse_transform(coder.transform(rows))) < 0.1


def test_groups_stay_on_the_device(cupy):
    coder, rows = make_coder(smoothing=0.3), X[:30, :12].astype(np.float32)
    code = coder.encode(cupy.asarray(rows))
    decoded = coder.decode(code)
    assert isinstance(code.values, cupy.ndarray)
    assert decoded.dtype == np.float32
    assert abs(decoded.get() - coder.decode(coder.encode(rows))).max() < 1e-2


def test_zeros_and_empty_samples_decode_to_zeros():
    assert not make_coder().fit_transform(np.zeros((4, 3))).any()
    coder = GroupCoder(1.0, sampling_rate=1e-9, random_state=0)
    assert np.array_equal(coder.decode(coder.encode(np.ones((2, 3)))), np.zeros((2, 3)))


def test_overcomplete_dictionary_warns():
    with pytest.warns(UserWarning, match="n_atoms=5 is not below the 5 features"):
        make_coder(n_atoms=5, sparsity=1, smoothing=1).denoise(X[:5, :5])


def test_row_solver_matches_a_linear_program():
    rng = np.random.default_rng(0)
    V, x = rng.standard_normal((12, 3)), rng.standard_normal(12)
    eye, cost = np.eye(12), np.r_[np.zeros(3), np.ones(12)]
    best = linprog(cost, np.block([[V, -eye], [-V, -eye]]), np.r_[x, -x], bounds=(None, None))
    [u] = _max_norm.fit_rows(x[None], V, 100.0, 0.001)
    assert abs(V @ u - x).sum() == pytest.approx(best.fun, rel=1e-3)
    assert np.linalg.norm(_max_norm.fit_rows(x[None], V, 1e-4, 0.001)) == pytest.approx(0.01)


def test_factored_solver_matches_the_semidefinite_program():
    pytest.importorskip("cvxpy")
    rows = dictionary_rows(1, 30, 20, n_atoms=4, sparsity=2)[0]
    factored = GroupCoder(2.0, width=20, smoothing=0.003)
    conic = GroupCoder(2.0, solver="cvxpy").denoise(rows)
    assert abs(factored.denoise(rows) - rows).sum() == pytest.approx(abs(conic - rows).sum(), 0.01)
    assert (factored.fit(rows).factor_ ** 2).sum(axis=1).max() <= 2 + 1e-9


def test_degree_2_is_the_max_norm_ball():
    pytest.importorskip("cvxpy")
    rows = 3 * np.random.default_rng(0).standard_normal((4, 3))
    moments = _conic.fit_sum_of_squares(rows, np.ones((4, 3), bool), 2, 2, 1.5)
    ball = GroupCoder(1.5 * math.sqrt(2), solver="cvxpy").denoise(rows)
    assert abs(moments - rows).sum() == pytest.approx(abs(ball - rows).sum(), rel=1e-3)


def test_degree_4_holds_the_dictionary_and_is_tighter_than_degree_2():
    pytest.importorskip("cvxpy")
    known = {"n_atoms": 2, "sparsity": 1, "sampling_rate": 1, "solver": "cvxpy"}
    rows = np.array([[1.0, -1, 1], [0, 1, 0]])
    coder = GroupCoder(degree=4, **known)
    assert abs(coder.decode(coder.encode(rows)) - rows).max() < 1e-2
    # Hölder's inequality bounds an entry by k·r^(1/p), and both degrees can prove it.
    for degree in (2, 4):
        largest = GroupCoder(degree=degree, **known).denoise(np.full((1, 3), 9.0))
        assert largest == pytest.approx(2 ** (1 / degree), abs=1e-2)


def test_factorable_norm_is_the_least_bound():
    rng = np.random.default_rng(0)
    A, Y = rng.standard_normal((5, 3)), rng.standard_normal((3, 7))
    Z = (A @ Y).T
    norm = compression.factorable_norm(Z)
    assert norm < compression.factorable_bound(A, Y)
    assert compression.factorable_bound(Z.T / norm, norm * np.eye(7)) == pytest.approx(norm)
    with pytest.raises(ValueError, match=r"Y \(r, N\)"):
        compression.factorable_bound(A, Y.T)


def test_sampling_width():
    width = compression.sampling_rademacher_width
    mean, error = width((400, 100), 4000, random_state=0)
    assert mean == pytest.approx(0.426, abs=0.005)
    assert 0 < error < 0.005
    # One row can match any signs.
    assert width((1, 50), 20, 3.0, random_state=0) == pytest.approx((3, 0), abs=1e-12)
    with pytest.raises(ValueError, match="cannot exceed"):
        width((2, 2), 5)
