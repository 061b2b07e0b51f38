"""The sizes of the convex sets behind group coding."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._data.parameters import check_integer, check_positive, make_generator
from ctrlfast._data.validation import check_matrix
from ctrlfast._stats.eigen import unit_rows
from ctrlfast.compression._group import check_entries

WIDTH = 32
ROUNDS = 200


def factorable_norm(Z: Array) -> float:
    """The least ``factorable_bound(A, Y)`` over all Zᵀ = AY.

    This is the norm Γ(1, ∞, 1, 1) of Hazan and Ma. With the inner dimension free it equals the
    largest absolute entry of Z, so its ball is a cube.

    Parameters
    ----------
    Z : array-like of shape (N, D)
        The rows.

    Returns
    -------
    float
        The norm.
    """
    return float(abs(check_matrix(Z, name="Z")).max())


def factorable_bound(A: Array, Y: Array) -> float:
    """The largest absolute entry of A, times the largest ℓ₁ norm of a column of Y.

    Parameters
    ----------
    A : array-like of shape (D, r)
        A dictionary of r atoms.
    Y : array-like of shape (r, N)
        The coefficients of N samples.

    Returns
    -------
    float
        An upper bound on ``factorable_norm((A @ Y).T)``.
    """
    A, Y = check_matrix(A, name="A"), check_matrix(Y, name="Y")
    if A.shape[1] != len(Y):
        raise ValueError(f"A must be (D, r) and Y (r, N), not {A.shape} and {Y.shape}")
    return float(abs(A).max()) * float(abs(Y).sum(axis=0, dtype=np.float64).max())


def sampling_rademacher_width(
    shape: tuple[int, int],
    m: int,
    radius: float = 1.0,
    n_draws: int = 5,
    *,
    random_state: Any = None,
) -> tuple[float, float]:
    """E sup ⟨S, C⟩/m over the max-norm ball, where S holds random signs on m random entries.

    A small width means that m entries determine a member of the ball. Each supremum is approached
    from below, by alternating ascent.

    Parameters
    ----------
    shape : tuple of two ints
        The shape of the matrices, with at most 10 million entries.
    m : int
        The entries that are sampled.
    radius : float, default=1.0
        The radius of the ball.
    n_draws : int, default=5
        The draws of S, at least 2.
    random_state : int, Generator or RandomState, optional
        Seeds the draws.

    Returns
    -------
    width : float
        The mean over the draws.
    error : float
        Its standard error.
    """
    if np.shape(shape) != (2,):
        raise ValueError(f"shape must be (rows, columns), not {shape!r}")
    for side in shape:
        check_integer("each side of shape", side)
    check_entries(shape)
    check_integer("m", m)
    check_positive("radius", radius)
    check_integer("n_draws", n_draws, 2)
    size = shape[0] * shape[1]
    if m > size:
        raise ValueError(f"m={m} cannot exceed the {size} entries of shape {shape}")

    rng = make_generator(random_state)
    widths = np.empty(n_draws)
    for draw in range(n_draws):
        places = np.unravel_index(rng.choice(size, m, replace=False), shape)
        # Rows and columns with no sampled entry play no part.
        rows, columns = (np.unique(index, return_inverse=True)[1] for index in places)
        S = sparse.csr_array((rng.choice([-1.0, 1.0], m), (rows, columns)))
        V = rng.standard_normal((S.shape[1], WIDTH))
        for _ in range(ROUNDS):
            U = unit_rows(S @ V)
            V = unit_rows(S.T @ U)
        widths[draw] = radius * np.vdot(U, S @ V) / m
    return float(widths.mean()), float(widths.std(ddof=1)) / math.sqrt(n_draws)
