"""The ℓ₁ fit within the sum-of-squares sets, as semidefinite programs. They run on the host."""

import itertools
import math
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._util.extras import require

MAX_SIDE_AT_DEGREE_2 = 100
MAX_MOMENT_SIDE = 160


def check_size(shape: tuple[int, int], degree: int, n_atoms: int | None) -> None:
    if degree == 2:
        if sum(shape) > MAX_SIDE_AT_DEGREE_2:
            raise ValueError(
                f"solver='cvxpy' needs rows + columns of at most {MAX_SIDE_AT_DEGREE_2}, not "
                f"{shape[0]} + {shape[1]}: use solver='factored'"
            )
        return
    assert n_atoms is not None
    # The side exceeds degree/2, so the cap changes no verdict, and keeps the count cheap.
    half = min(degree // 2, MAX_MOMENT_SIDE)
    if math.comb(n_atoms * sum(shape) + half, half) > MAX_MOMENT_SIDE:
        raise ValueError(
            f"degree={degree} with {n_atoms} atoms on {shape[0]}×{shape[1]} data needs a moment "
            f"matrix of side above {MAX_MOMENT_SIDE} (degree 4 allows 2 atoms on 4×4): use degree=2"
        )


def fit_max_norm(X: Array, mask: Array | None, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """U and V, from the semidefinite matrix of diagonal ≤ radius whose corner is UVᵀ."""
    cp = _cvxpy()
    n_rows = len(X)
    gram = cp.Variable((sum(X.shape),) * 2, PSD=True)
    _minimise(gram[:n_rows, n_rows:], X / radius, mask, [cp.diag(gram) <= 1])
    values, vectors = np.linalg.eigh(gram.value)
    factors = vectors * np.sqrt(radius * values.clip(0))
    return factors[:n_rows], factors[n_rows:]


def fit_sum_of_squares(
    X: Array, mask: Array | None, degree: int, n_atoms: int, sparsity: float
) -> np.ndarray:
    """The nearest C with a pseudo-expectation of the given even degree p in which Cᵀ = AY.

    The unknowns are A, with A² ≤ 1, and b, with Y = sparsity · b^(p-1) and Σ_l b_lj^p ≤ 1. A
    monomial is the sorted tuple of its unknowns' numbers.
    """
    cp = _cvxpy()
    n_rows, n_features = X.shape
    unknowns = np.arange((n_features + n_rows) * n_atoms).reshape(-1, n_atoms)
    A, b = unknowns[:n_features].tolist(), unknowns[n_features:].tolist()

    def monomials(top: int) -> list[tuple[int, ...]]:
        choose = itertools.combinations_with_replacement
        return [m for size in range(top + 1) for m in choose(range(unknowns.size), size)]

    place = {monomial: i for i, monomial in enumerate(monomials(degree))}
    moments = cp.Variable(len(place))

    def expect(table: list[list[tuple[int, ...]]]) -> Any:
        places = [place[tuple(sorted(monomial))] for row in table for monomial in row]
        return cp.reshape(moments[np.array(places)], (len(table), -1), order="C")

    def localise(factor: tuple[int, ...]) -> Any:
        basis = monomials((degree - len(factor)) // 2)
        return expect([[left + right + factor for right in basis] for left in basis])

    lower = monomials(degree // 2 - 1)
    constraints = [moments[0] == 1, localise(()) >> 0]
    constraints += [
        localise(())[: len(lower), : len(lower)] - localise((a, a)) >> 0 for row in A for a in row
    ]
    constraints.append(cp.sum(expect([[(u,) * degree for u in row] for row in b]), axis=1) <= 1)
    C: Any = sum(
        expect([[(a[atom],) + (u[atom],) * (degree - 1) for a in A] for u in b])
        for atom in range(n_atoms)
    )
    _minimise(C, X / sparsity, mask, constraints)
    return sparsity * C.value


def _cvxpy() -> Any:
    return require("cvxpy", "cvxpy", "GroupCoder's conic solver")


def _minimise(C: Any, X: Array, mask: Array | None, constraints: list[Any]) -> None:
    """Bring C near X where `mask` holds, or with no mask everywhere."""
    cp = _cvxpy()
    loss = cp.sum(cp.abs(cp.multiply(1.0 if mask is None else 1.0 * to_host(mask), C - to_host(X))))
    problem = cp.Problem(cp.Minimize(loss), constraints)
    problem.solve(solver=cp.SCS)
    if C.value is None:
        raise RuntimeError(f"SCS found no solution (its status is {problem.status}): rescale X")
