"""Nearest points in the encoders' feasible sets, for NumPy and CuPy arrays."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from ctrlfast._arrays import Array, namespace, on_device, to_host
from ctrlfast._data.rows import local, split_classes, take_rows
from ctrlfast._data.validation import check_matrix

__all__ = ["project_class_norms", "project_stiefel"]

_TOLERANCE = 1e-12
_NEWTON_STEPS = 100
_HALVINGS = 60


def project_stiefel(F: Array) -> Array:
    """The nearest matrix with orthonormal rows, or orthonormal columns if F is tall.

    Parameters
    ----------
    F : array-like of shape (d, D)
        Any matrix.

    Returns
    -------
    array of shape (d, D)
        The polar factor of F: float32 if F is, and otherwise float64.
    """
    F = check_matrix(F, name="F")
    left, _, right = namespace(F).linalg.svd(F.astype(np.float64), full_matrices=False)
    return (left @ right).astype(F.dtype, copy=False)


def project_class_norms(F: Array, X: Array, y: Any) -> Array:
    """The matrix nearest to F, in Frobenius norm, with ‖X_j Fᵀ‖² ≤ n_j for every class j.

    With S_j = X_jᵀX_j / n_j that is F(I + Σ λ_j S_j)⁻¹, and Newton's method finds the multipliers
    λ ≥ 0. It works in float64, on matrices of order min(n, D).

    Parameters
    ----------
    F : array-like of shape (d, D)
        An encoder.
    X : array-like of shape (n, D)
        The rows, on the device of F.
    y : array-like of shape (n,)
        Labels of any type.

    Returns
    -------
    array of shape (d, D)
        A new matrix: float32 if F is, and otherwise float64.
    """
    F, X = check_matrix(F, name="F"), local(check_matrix(X, large=True))
    if F.shape[1] != X.shape[1]:
        raise ValueError(f"F has {F.shape[1]} columns and X has {X.shape[1]}: they must agree")
    if on_device(F) != on_device(X):
        raise TypeError("F and X must both be NumPy arrays, or both be CuPy arrays")
    target = F.T.astype(np.float64)
    xp = namespace(target)
    roots = [_moment_root(X, rows) for rows in split_classes(y, X.shape[0])[1]]
    sizes, roots = [len(root) for root in roots], xp.concatenate(roots)

    if len(roots) < roots.shape[1]:
        # F changes only within the span of the rows: Woodbury's identity, in an orthonormal basis.
        basis, triangle = xp.linalg.qr(roots.T)
        inside = basis.T @ target
        nearest = target + basis @ (_Dual(triangle.T, sizes, inside).solve() - inside)
    else:
        nearest = _Dual(roots, sizes, target).solve()
    return nearest.T.astype(F.dtype, order="C")


def _moment_root(X: Array, rows: np.ndarray) -> Array:
    """At most D rows whose Gram matrix is the class's S_j."""
    root = check_matrix(take_rows(X, rows)).astype(np.float64) / math.sqrt(len(rows))
    return namespace(root).linalg.qr(root, mode="r") if len(root) > root.shape[1] else root


class _Point(NamedTuple):
    multipliers: np.ndarray
    system: Array  # I + Σ λ_j S_j
    encoder: Array  # its solution, transposed
    codes: Array
    mean_squares: np.ndarray  # of each class's codes, which may be at most 1
    value: float

    @property
    def violation(self) -> float:
        excess = self.mean_squares - 1
        return float(np.where(self.multipliers > 0, abs(excess), excess).max())


class _Dual:
    """The concave function λ ↦ min over E of ‖E - target‖² + Σ λ_j (‖root_j E‖² - 1)."""

    def __init__(self, roots: Array, sizes: list[int], target: Array) -> None:
        self.xp = namespace(roots)
        self.roots, self.target = roots, target
        self.owner = np.repeat(np.arange(len(sizes)), sizes)
        self.starts = np.cumsum([0, *sizes[:-1]])

    def solve(self) -> Array:
        point = self.at(np.zeros(len(self.starts)))
        if not np.isfinite(point.mean_squares).all():
            raise ValueError("the squared norm of X Fᵀ overflows: rescale F or X")
        for _ in range(_NEWTON_STEPS):
            better = self.improve(point) if point.violation > _TOLERANCE else None
            if better is None:
                break
            point = better
        return point.encoder / math.sqrt(max(1.0, point.mean_squares.max()))

    def at(self, multipliers: np.ndarray) -> _Point:
        xp = self.xp
        weighted = self.roots * xp.asarray(np.sqrt(multipliers)[self.owner, None])
        system = xp.eye(len(self.target)) + weighted.T @ weighted
        encoder = xp.linalg.solve(system, self.target) if multipliers.any() else self.target
        codes = self.roots @ encoder
        mean_squares = np.add.reduceat(to_host((codes**2).sum(axis=1)), self.starts)
        value = float(((encoder - self.target) ** 2).sum()) + multipliers @ (mean_squares - 1)
        return _Point(multipliers, system, encoder, codes, mean_squares, value)

    def curvature(self, point: _Point) -> np.ndarray:
        """Minus the Hessian, 2 tr(Eᵀ S_i A⁻¹ S_j E), through the smaller temporary."""
        xp, roots, codes = self.xp, self.roots, point.codes
        if len(roots) ** 2 <= len(self.starts) * self.target.size:
            pairs = to_host((roots @ xp.linalg.solve(point.system, roots.T)) * (codes @ codes.T))
            return 2 * np.add.reduceat(np.add.reduceat(pairs, self.starts), self.starts, axis=1)
        bounds = self.starts[1:].tolist()
        classes = zip(xp.split(roots, bounds), xp.split(codes, bounds), strict=True)
        products = xp.stack([root.T @ code for root, code in classes])
        solved = xp.linalg.inv(point.system) @ products
        return 2 * to_host(
            products.reshape(len(products), -1) @ solved.reshape(len(products), -1).T
        )

    def improve(self, point: _Point) -> _Point | None:
        """One damped Newton step that keeps λ ≥ 0, or None if rounding leaves no gain."""
        # A mean square falls as 1/λ², so plain steps would only grow λ by half. This stretch is the
        # step that solves 1/√mean_squares = 1 instead, which is nearly linear.
        worst = max(1.0, point.mean_squares.max())
        slope = (point.mean_squares - 1) * (2 * worst / (1 + math.sqrt(worst)))
        free = (slope > 0) | (point.multipliers > 0)
        step = np.zeros(len(free))
        step[free] = _bounded_newton_step(
            self.curvature(point)[np.ix_(free, free)], slope[free], point.multipliers[free]
        )
        rounding = 1e-13 * (abs(point.value) + point.multipliers.sum())
        for _ in range(_HALVINGS):
            trial = self.at(np.maximum(point.multipliers + step, 0))
            gain = trial.value - point.value
            if gain > rounding or (gain >= -rounding and trial.violation < point.violation):
                return trial
            if abs(gain) <= rounding:
                break
            step /= 2
        return None


def _bounded_newton_step(curvature: np.ndarray, slope: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The δ ≥ -start that maximises slopeᵀδ - ½ δᵀ curvature δ."""
    scale = np.sqrt(np.diag(curvature))
    # Classes with the same moment make the curvature singular.
    values, vectors = linalg.eigh(curvature / np.outer(scale, scale))
    lengths = np.sqrt(np.maximum(values, 1e-10))
    root = lengths[:, None] * vectors.T
    goal = root @ (start * scale) + vectors.T @ (slope / scale) / lengths
    return optimize.nnls(root, goal, maxiter=30 * len(goal))[0] / scale - start
