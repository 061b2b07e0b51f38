"""CTRL-MSP from class moments: the encoder, the decoder, and how far they are from equilibrium."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, namespace, to_host
from ctrlfast._exact import certificate, iterative
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.products import combine, eigh_descending, inner
from ctrlfast._exact.span import closed_form, span_of
from ctrlfast._exact.spectra import class_spectra
from ctrlfast._memory import check_memory
from ctrlfast._validation import beside

# A closed form that spends more than this on the full data is magnifying noise.
_OVERSPENT = 1.25
# Overlapping classes whose spectra fall this far are real data with dead features, not subspaces.
_STEEP = 1e-4
_NEGLIGIBLE = 1e-10
# The range of d/ε² in which float64 resolves the rates and their differences.
_SCALES = (1e-8, 1e11)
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
    """The game that some moments, of non-empty classes, pose for a code size and a precision."""

    def __init__(
        self, moments: Moments, dtype: Any, d: int, eps_sq: float, rank: Any, backend: str
    ) -> None:
        if not _SCALES[0] <= d / eps_sq <= _SCALES[1]:
            raise ValueError(
                f"with {d} components eps_sq must be from {d / _SCALES[1]:g} to "
                f"{d / _SCALES[0]:g}, not {eps_sq:g}: outside that, rounding hides Q"
            )
        self.moments, self.dtype, self.rank = moments, dtype, rank
        self.d, self.eps_sq, self.backend = d, eps_sq, backend
        self.shares = moments.counts / moments.counts.sum()
        self.spectra = class_spectra(moments, rank, dtype)
        self.ranks = np.array([spectrum.rank for spectrum in self.spectra])
        self.span = span_of(self.spectra, moments.counts, moments.precision)
        self.xp = namespace(self.span.vectors)
        self.n_features = self.span.vectors.shape[1]
        self.kept, self.bound = certificate.best_ranks(self.shares, self.ranks, d, eps_sq)
        self.reachable = self.span.independent and self.kept.sum() <= d

    def unstructured(self) -> np.ndarray:
        """Which classes do not look like a subspace plus noise."""
        suspect = isinstance(self.rank, str) and not self.span.independent
        return np.array(
            [
                not s.has_gap or (suspect and s.rank > 0 and s.values[-1] < _STEEP * s.values[0])
                for s in self.spectra
            ]
        )

    def solve(self, ridge: Any) -> Solution:
        check_memory(
            2 * self.d * self.n_features * self.dtype.itemsize,
            "the encoder and decoder",
            "pass a smaller n_components",
        )
        ridge = float(self.unstructured().any() if ridge == "auto" else ridge)
        try_closed_form = self.reachable and ridge == 0
        if try_closed_form:
            F = closed_form(self.span, self.spectra, self.kept)
            encoder, used, spent = self._lift(F)
            if spent <= _OVERSPENT:
                return Solution(encoder, used, ridge, [self._quality(F @ self.span.coordinates.T)])
        problem = self.problem(ridge)
        noisy = any(spectrum.tail > 0 for spectrum in self.spectra)
        tolerance = (
            _TOLERANCE_WITH_RIDGE if ridge else _TOLERANCE_WITH_NOISE if noisy else _TOLERANCE
        )
        F, history, converged = iterative.search(problem, tolerance)
        encoder, used, _ = self._lift(F @ problem.whiten)
        return Solution(encoder, used, ridge, history, try_closed_form, converged)

    def problem(self, ridge: float) -> iterative.Problem:
        mean_square = self.moments.energies.sum() / self.moments.counts.sum() / self.n_features
        settings = self.d, self.eps_sq, self.backend
        return iterative.Problem(
            self.span, self.spectra, self.shares, ridge * mean_square, *settings
        )

    def _lift(self, F: Array) -> tuple[Array, int, float]:
        """The feasible encoder of the data, its used rows, and the most that F would spend."""
        encoder = self.xp.zeros((self.d, self.n_features), self.dtype)
        rows = self.span.lift(F, out=encoder[: len(F)])
        if self.moments.width is None:
            spent = to_host(certificate.budgets(self._on_full_moments(rows)[0]))
        else:
            # A sketch knows only the size of what it missed: take that to be isotropic.
            inside = to_host(_budgets(self._on_subspaces(F @ self.span.coordinates.T)))
            spent = inside + float((F**2).sum()) * np.array([s.floor for s in self.spectra])
        if spent.max() > 1:
            rows /= float(np.sqrt(spent.max()))
        return encoder, len(F), float(spent.max())

    def gap(self, F: Array) -> float | None:
        """(bound - Q)/bound on the kept subspaces, with F scaled to meet its tightest budget."""
        if not self.reachable:
            return None
        value = self._quality(inner(F, self.span.vectors, np.float64))
        return max((self.bound - value) / self.bound, 0.0)

    def _quality(self, encoded: Array) -> float:
        factors = self._on_subspaces(encoded)
        factors /= float(_budgets(factors).max()) ** 0.5 or 1
        settings = self.d, self.eps_sq, self.backend
        return certificate.quality_of_factors(factors, self.xp.asarray(self.shares), *settings)

    def decode(self, F: Array) -> tuple[Array, Array]:
        """The `principal_factors` of F's codes, and the decoder S Fᵀ(F S Fᵀ)⁺, with d columns."""
        xp = self.xp
        if self.moments.width is None:
            moments, basis = self._on_full_moments(F)
            factors = principal_factors(moments, self.d)
            weights, pooled = xp.eye(len(F)), xp.tensordot(xp.asarray(self.shares), moments, 1)
        else:
            basis = self.span.vectors
            encoded = inner(F, basis, np.float64)
            factors = self._on_subspaces(encoded)
            variances, turns = xp.linalg.eigh(factors @ factors.transpose(0, 2, 1))
            factors = _trimmed(turns.transpose(0, 2, 1) @ factors, variances, self.d)
            masses = [share * s.values for share, s in zip(self.shares, self.spectra, strict=True)]
            weights = encoded * xp.asarray(np.concatenate(masses))
            pooled = weights @ encoded.T
        values, axes = eigh_descending(pooled)
        rank = int((values > _NEGLIGIBLE * values[0]).sum())
        inverse = axes[:rank].T / values[:rank] @ axes[:rank]
        transposed = xp.zeros((self.d, self.n_features), self.dtype)
        combine(inverse @ weights, basis, out=transposed[: len(F)])
        return factors, transposed.T

    def _on_subspaces(self, encoded: Array) -> Array:
        """Factors of the codes' class moments, from the kept eigenvectors' codes as columns."""
        factors = self.xp.zeros((len(self.spectra), int(self.ranks.max()), len(encoded)))
        for factor, rows, s in zip(factors, self.span.classes, self.spectra, strict=True):
            factor[: s.rank] = (encoded[:, rows] * self.xp.asarray(np.sqrt(s.values))).T
        return factors

    def _on_full_moments(self, F: Array) -> tuple[Array, Array]:
        """F S_j Fᵀ for each class, and F S for the pooled moment S."""
        F = F.astype(np.float64, copy=False)
        counts = self.moments.counts.tolist()
        moments, cross = [], self.xp.zeros_like(F)
        for total, count in zip(self.moments.sums, counts, strict=True):
            product = F @ beside(total, F)
            moments.append(product @ F.T / count)
            cross += product
        return self.xp.stack(moments), cross / sum(counts)


def principal_factors(moments: Array, d: int) -> Array:
    """(k, q, d) orthogonal rows L_j, longest first, with L_jᵀL_j = moments[j] padded with zeros."""
    xp = namespace(moments)
    values, vectors = xp.linalg.eigh(moments)
    vectors *= xp.sqrt(xp.abs(values))[:, None]
    return _trimmed(vectors.transpose(0, 2, 1), values, d)


def _trimmed(rows: Array, variances: Array, d: int) -> Array:
    """Rows of ascending variance reversed, less the negligible ones, and padded to length d."""
    real = (variances > _NEGLIGIBLE * variances[:, -1:])[:, ::-1]
    q = max(int(real.sum(axis=1).max()), 1)
    factors = namespace(rows).zeros((len(rows), q, d))
    factors[:, :, : rows.shape[2]] = rows[:, ::-1][:, :q] * real[:, :q, None]
    return factors


def _budgets(factors: Array) -> Array:
    return (factors**2).sum(axis=(1, 2))
