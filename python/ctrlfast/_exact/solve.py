"""CTRL-MSP from class spectra: the encoder, the decoder, and how far they are from equilibrium."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ctrlfast._arrays import Array, asarray_like, namespace, to_host
from ctrlfast._exact import certificate, codes, iterative
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.objective import Objective
from ctrlfast._exact.span import span_of
from ctrlfast._exact.spectra import ClassSpectrum
from ctrlfast._stats.products import combine, inner

# A closed form that spends more than this on the full data is magnifying noise.
_OVERSPENT = 1.25
# With a ridge or a noise floor, further digits of Q are below the error of the model.
_TOLERANCE, _TOLERANCE_WITH_NOISE, _TOLERANCE_WITH_RIDGE = 1e-9, 1e-6, 2e-4


@dataclass(frozen=True)
class Solution:
    encoder: Array  # (d, D)
    used: int  # its leading rows; the others are zero
    ridge: float  # in units of the mean squared entry of X
    history: list[float]
    nearly_overlap: bool = False
    converged: bool = True


class MomentGame:
    """The game that the moments of non-empty classes pose, cut to these spectra."""

    def __init__(
        self, moments: Moments, spectra: list[ClassSpectrum], objective: Objective, dtype: np.dtype
    ) -> None:
        self.moments, self.spectra, self.objective, self.dtype = moments, spectra, objective, dtype
        self.d, self.eps_sq = objective.d, objective.eps_sq
        self.shares = moments.counts / moments.counts.sum()
        self.ranks = np.array([spectrum.rank for spectrum in spectra])
        self.span = span_of(spectra, moments.counts, moments.precision)
        self.xp = namespace(self.span.vectors)
        self.n_features = self.span.vectors.shape[1]
        self.kept, self.bound = certificate.best_ranks(self.shares, self.ranks, self.d, self.eps_sq)
        self.reachable = self.span.independent and self.kept.sum() <= self.d

    def closed_form(self) -> Solution | None:
        """The equilibrium, if there is one and it does not magnify the noise.

        Each row answers to one eigenvector of one class and to no other, and class j spends its
        budget evenly on its first `kept[j]`.
        """
        if not self.reachable:
            return None
        classes = list(zip(self.span.classes, self.spectra, self.kept.tolist(), strict=True))
        energies = np.concatenate([m * spectrum.values[:m] for _, spectrum, m in classes])
        F = self.xp.concatenate([self.span.dual[rows][:m] for rows, _, m in classes])
        F /= self.xp.asarray(np.sqrt(energies[:, None]))
        encoder, spent = self._lift(F)
        history = [self._quality(F @ self.span.coordinates.T)]
        return Solution(encoder, len(F), 0.0, history) if spent <= _OVERSPENT else None

    def solve(self, ridge: float, patient: bool = False) -> Solution:
        """The closed form if there is one, or else a search: a short one for very many classes."""
        if ridge == 0 and (solution := self.closed_form()):
            return solution
        problem = self.problem(ridge)
        noisy = any(spectrum.tail > 0 for spectrum in self.spectra)
        tolerance = (
            _TOLERANCE_WITH_RIDGE if ridge else _TOLERANCE_WITH_NOISE if noisy else _TOLERANCE
        )
        if problem.crowded and not patient:
            F, history, converged = iterative.short_search(problem)
        else:
            F, history, converged = iterative.search(problem, tolerance)
        encoder, _ = self._lift(F @ problem.whiten)
        return Solution(encoder, len(F), ridge, history, self.reachable and not ridge, converged)

    def problem(self, ridge: float) -> iterative.WhitenedProblem:
        return iterative.WhitenedProblem(
            [s.values for s in self.spectra],
            [self.span.coordinates[rows] for rows in self.span.classes],
            np.array([s.floor for s in self.spectra]),
            self.shares,
            ridge * self.moments.mean_square,
            self.objective,
        )

    def _lift(self, F: Array) -> tuple[Array, float]:
        """The feasible encoder of the data, and the most that F would spend."""
        encoder = self.xp.zeros((self.d, self.n_features), self.dtype)
        vectors = self.span.vectors
        rows = combine(F @ self.span.dual.T, vectors, encoder[: len(F)], vectors.dtype)
        if self.moments.sketched:
            # A sketch knows only the size of what it missed: take that to be isotropic.
            inside = to_host(_budgets(self._on_subspaces(F @ self.span.coordinates.T)))
            spent = inside + float((F**2).sum()) * np.array([s.floor for s in self.spectra])
        else:
            exact = rows.astype(np.float64, copy=False)
            spent = np.array([self._spent(exact, j) for j in range(len(self.spectra))])
        if spent.max() > 1:
            rows /= float(np.sqrt(spent.max()))
        return encoder, float(spent.max())

    def _spent(self, F: Array, j: int) -> float:
        product = inner(self.moments.kept(j), F, np.float64)
        other = F.T if self.moments.rows[j] is None else product
        return float((product * other).sum()) / self.moments.counts[j]

    def gap(self, F: Array) -> float | None:
        """(bound - Q)/bound on the kept subspaces, with F scaled to meet its tightest budget."""
        if not self.reachable:
            return None
        value = self._quality(self._encoded(F))
        return max((self.bound - value) / self.bound, 0.0)

    def _quality(self, encoded: Array) -> float:
        factors = self._on_subspaces(encoded)
        factors /= float(_budgets(factors).max()) ** 0.5 or 1
        return self.objective.value(factors, self.xp.asarray(self.shares))

    def decode(self, F: Array) -> tuple[list[Array], Array]:
        """Each class's `codes.moment_factor`, and the decoder."""
        xp, G = self.xp, self.xp.zeros((self.d, self.n_features), self.dtype)
        if self.moments.sketched:
            encoded, vectors = self._encoded(F), self.span.vectors
            masses = [share * s.values for share, s in zip(self.shares, self.spectra, strict=True)]
            weights = encoded * xp.asarray(np.concatenate(masses))
            weights = codes.pseudo_inverse(weights @ encoded.T) @ weights
            combine(weights, vectors, G[: len(F)], vectors.dtype)
            return list(map(codes.rows_factor, self._on_subspaces(encoded))), G.T
        F = F.astype(np.float64, copy=False)
        factors, cross = [], xp.zeros_like(F)
        for j, count in enumerate(self.moments.counts.tolist()):
            kept = self.moments.kept(j)
            product = inner(kept, F, np.float64)
            if self.moments.rows[j] is None:
                factors.append(codes.moment_factor(F @ product / count))
                cross += product.T
            else:
                factors.append(codes.rows_factor(product / count**0.5))
                cross += product.T @ (
                    kept if sparse.issparse(kept) else asarray_like(kept, F, F.dtype)
                )
        G[: len(F)] = codes.pseudo_inverse(cross @ F.T) @ cross
        return factors, G.T

    def _encoded(self, F: Array) -> Array:
        """The codes of the kept eigenvectors, as columns."""
        return inner(F, self.span.vectors, self.span.vectors.dtype).astype(np.float64, copy=False)

    def _on_subspaces(self, encoded: Array) -> Array:
        """Factors of the codes' class moments, from the kept eigenvectors' codes as columns."""
        factors = self.xp.zeros((len(self.spectra), int(self.ranks.max()), len(encoded)))
        for factor, rows, s in zip(factors, self.span.classes, self.spectra, strict=True):
            factor[: s.rank] = (encoded[:, rows] * self.xp.asarray(np.sqrt(s.values))).T
        return factors


def _budgets(factors: Array) -> Array:
    return (factors**2).sum(axis=(1, 2))
