"""The sizes of the convex sets behind group coding."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array
from ctrlfast._data.validation import check_integer, check_matrix, check_positive, make_generator
from ctrlfast.compression._coder import normalise
from ctrlfast.compression._group import check_entries

WIDTH = 32
ROUNDS = 200


def factorable_norm(Z: Array) -> float:
    """Γ_{1,∞,1,1}(Z): the least `factorable_bound(A, Y)` over all Zᵀ = AY.

    With the inner dimension free this is the largest |Z_ij|, so its ball is a cube.
    """
    return float(abs(check_matrix(Z, name="Z")).max())


def factorable_bound(A: Array, Y: Array) -> float:
    """The largest |A_il| times the largest ℓ₁ norm of a column of Y.

    A is a (D, r) dictionary, and Y holds the (r, N) coefficients of N samples.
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

    A small width means that m entries determine a member of the ball. Returns the mean over the
    draws and its standard error. Each supremum is approached from below, by alternating ascent.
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
            U = normalise(S @ V)
            V = normalise(S.T @ U)
        widths[draw] = radius * np.vdot(U, S @ V) / m
    return float(widths.mean()), float(widths.std(ddof=1)) / math.sqrt(n_draws)
