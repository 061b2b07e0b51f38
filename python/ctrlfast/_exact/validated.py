"""The game on data that is not a union of subspaces, under a ridge that validation chooses.

Gaussian rules are tried on the rows, which the encoder has not bent to fit them. The best gives the
ridge, the game is solved once, and the rule's classes are then carried over to the codes.
"""

from dataclasses import dataclass, replace

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._classifier.validation import Points, Trial, best_gaussians, try_gaussians
from ctrlfast._data.validation import beside
from ctrlfast._exact import codes, iterative
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.objective import Objective
from ctrlfast._exact.probes import probes
from ctrlfast._exact.solve import TOLERANCE_WITH_RIDGE, Solution
from ctrlfast._exact.summary import class_statistics, validation_points
from ctrlfast._stats.eigen import leading_eigenpairs, principal_rows, squares, unit_rows
from ctrlfast._stats.ranks import ROUNDING
from ctrlfast._stats.rda import RDA
from ctrlfast._stats.statistics import ClassStatistics, Eigenbasis

# The principal directions in which classes have shapes of their own, and where the game is played.
_SHAPED, _PLAYED = 128, 256
# Columns are taken to have unlike units if their variances differ by this factor.
_UNLIKE, _TABLE_WIDTH = 30, 128
_ROUNDS = 10
# A direction with less than this share of the strongest one's variance is one that the game drops.
_FAINT = 1e-4


@dataclass(frozen=True)
class View:
    """The rows in the coordinates where a ridge is the same in every direction."""

    scales: np.ndarray | None  # (D,) what the columns are multiplied by
    basis: np.ndarray | None  # (m, D) orthonormal rows that span the scaled rows, strongest first
    statistics: ClassStatistics
    trial: Trial[RDA]

    @classmethod
    def best(cls, statistics: ClassStatistics, points: Points, scales: np.ndarray | None) -> "View":
        basis = None
        if scales is not None:
            statistics, points = statistics.mapped(scales), points.mapped(scales)
        if statistics.means.shape[1] > _SHAPED:
            spread, mean = statistics.spread(), statistics.means.mean(axis=0)
            # The mean must be in the span, and must not drown the rest however large it is.
            mean *= np.linalg.norm(spread) / (np.linalg.norm(mean) or 1) or 1
            basis = unit_rows(principal_rows(np.vstack([spread, mean])))
            statistics, points = statistics.mapped(basis), points.mapped(basis)
        trial = best_gaussians(statistics, points, _SHAPED, like_units=scales is not None)
        return cls(scales, basis, statistics, trial)

    def lift(self, F: np.ndarray) -> np.ndarray:
        """An encoder of these coordinates, as one of the rows."""
        F = F if self.basis is None else F @ self.basis
        return F if self.scales is None else F * self.scales


class ValidatedGame:
    """Moments of non-empty classes, with the Gaussian rule that does best on their rows."""

    def __init__(self, moments: Moments, objective: Objective, dtype: np.dtype) -> None:
        self.moments, self.objective, self.dtype = moments, objective, dtype
        self.statistics, self.points = class_statistics(moments), validation_points(moments)
        self.shares = moments.counts / moments.counts.sum()
        self.view = View.best(self.statistics, self.points, None)
        if not moments.sketched and (scales := _column_scales(self.statistics)) is not None:
            scaled = View.best(self.statistics, self.points, scales)
            self.view = scaled if scaled.trial.beats(self.view.trial) else self.view

    def solve(self, noise: float = np.inf) -> tuple[Solution, np.ndarray]:
        """The solution, and the directions of each class that it was found for.

        Shifted subspaces need no more of a ridge than their `noise`, a variance, calls for.
        """
        view, d, like = self.view, self.objective.d, self.moments.kept(0)
        ridge = view.trial.ridge * view.trial.rule.pooling
        if view.scales is None:
            ridge = min(ridge, max(noise, 1e-3 * ridge))
        whole = view.statistics.means.shape[1]
        cut = np.eye(min(whole, max(_PLAYED, 2 * d)), whole)
        factors = view.statistics.mapped(cut).moment_factors()
        # Signs that depend on the data alone make the start, and so the result, repeatable.
        probe = probes(0, 1, self.moments.n_features)[0] + 0.5
        probe = probe if view.basis is None else view.basis @ probe
        factors = [_signed(L, cut @ probe) for L in factors]
        ranks = np.array(list(map(len, factors)))
        # The classes are padded to one rank, so a few large ones must not set it.
        most = max(4 * int(ranks.mean()), 16)
        problem = iterative.Problem(
            [squares(L[:most]) for L in factors],
            [beside(unit_rows(L[:most]), like) for L in factors],
            np.array([squares(L[most:]).sum() / max(len(cut) - most, 1) for L in factors]),
            self.shares,
            ridge,
            self.objective,
        )
        if problem.crowded:
            F, history, _ = iterative.search_crowded(problem)
        else:
            F, history, _ = iterative.maximise(
                problem, problem.start(), TOLERANCE_WITH_RIDGE, _ROUNDS
            )
        F = view.lift(_signed(self._completed(to_host(F @ problem.whiten) @ cut), probe))
        encoder = np.zeros((d, F.shape[1]), self.dtype)
        encoder[: len(F)] = F / np.sqrt(self._spent(F) or 1)
        unit = self.moments.mean_square if view.scales is None else view.statistics.mean_square()
        return Solution(beside(encoder, like), len(F), ridge / unit, history), ranks

    def _completed(self, F: np.ndarray) -> np.ndarray:
        """F along its principal axes, with faint copies of what the rule needs and the game drops.

        The rule measures each direction against its own spread, so a faint one serves it as well.
        """
        statistics, trial = self.view.statistics, self.view.trial
        roots = statistics.pooled_rows()
        roots = principal_rows(roots) if len(roots) > roots.shape[1] else roots
        encoded = roots @ F.T
        variances, turn = leading_eigenpairs(encoded.T @ encoded)
        size = min(self.objective.d, F.shape[1])
        alive = int((variances > _FAINT * variances[0]).sum())
        wanted = np.zeros((0, F.shape[1]))
        if trial.rule.pooling == 1:
            wanted = principal_rows(trial.rule.means) @ trial.rule.whiten
            if size < F.shape[1]:
                alive = min(alive, max(size - len(wanted), size // 4))
        F = turn[:alive] @ F
        # A QR factorisation takes from each candidate what the ones before it lack.
        candidates = np.concatenate([F, wanted, np.eye(size, F.shape[1])])[:size]
        basis = np.linalg.qr(candidates.T)[0]
        # A second one makes their codes uncorrelated, and of one size.
        triangle = np.linalg.qr(np.vstack([roots @ basis, np.sqrt(trial.ridge) * np.eye(size)]))[1]
        extra = np.linalg.solve(triangle.T, basis.T)[alive:]
        return np.concatenate([F, extra * np.sqrt(_FAINT * (variances[0] or 1))])

    def _spent(self, F: np.ndarray) -> float:
        """The most that any class spends. What a sketch missed is taken to be isotropic."""
        counts, (before, after) = self.moments.counts, (self.statistics, self.statistics.mapped(F))
        missed = self.moments.energies / counts - before.energies() if self.moments.sketched else 0
        return float((after.energies() + np.maximum(missed, 0) * np.vdot(F, F) / F.shape[1]).max())

    def decode(self, F: Array) -> tuple[list[Array], Array]:
        """Each class's `codes.moment_factor`, and the decoder."""
        roots = self.statistics.pooled_rows()
        wide = to_host(F).astype(np.float64)
        encoded = wide @ roots.T
        G = codes.decoder(encoded @ encoded.T, encoded, roots, self.objective.d, self.dtype)
        factors = map(codes.rows_factor, self.statistics.mapped(wide).moment_rows())
        return [beside(factor, F) for factor in factors], beside(G, F)

    def on_codes(self, F: Array) -> Trial[RDA]:
        """The rule of the rows, for the codes of the encoder F. Its ridge is encoded with them."""
        F, before = to_host(F).astype(np.float64), self.view.trial
        encoded = self.statistics.mapped(F)
        variances, axes = leading_eigenpairs(sum(rows.T @ rows for rows in encoded.moment_rows()))
        axes = axes[: max(int((variances > codes.NEGLIGIBLE * variances[0]).sum()), 1)]
        # In coordinates that undo F's scaling, the encoded ridge is again the same everywhere.
        scaled = axes @ (F if self.view.scales is None else F / self.view.scales)
        turn, gains, _ = np.linalg.svd(np.transpose(np.linalg.qr(scaled.T, mode="r")))
        unbend = turn.T / np.maximum(gains, ROUNDING * gains[0] or 1)[:, None] @ axes
        points = self.points.mapped(unbend @ F)
        [trial] = try_gaussians(
            Eigenbasis(encoded.mapped(unbend)), points, [before.ridge], [before.rule.pooling]
        )
        centre, whiten = encoded.means.mean(axis=0), trial.rule.whiten @ unbend
        rule = replace(trial.rule, centre=centre, whiten=whiten, excess=before.rule.excess)
        if not trial.beats(before):
            return replace(trial, rule=rule)
        # Codes do better than their rows because the encoder saw the validation rows.
        return replace(before, rule=rule, sharpness=min(trial.sharpness, before.sharpness))


def _column_scales(statistics: ClassStatistics) -> np.ndarray | None:
    """Factors that give the columns one variance within classes, if they are far from it."""
    total = statistics.variances() + statistics.means.var(axis=0)
    varying = total > ROUNDING * (statistics.means**2).mean(axis=0)
    if varying.sum() < 2:
        return None
    # A column that is constant in each class still gets a finite factor.
    variances = statistics.variances() + 1e-3 * total
    usual = np.min if len(total) <= _TABLE_WIDTH else np.median
    if variances[varying].max() < _UNLIKE * usual(variances[varying]):
        return None
    sizes = (statistics.means**2).mean(axis=0)
    return np.where(varying, variances, np.where(sizes > 0, sizes, 1)) ** -0.5


def _signed(rows: np.ndarray, probe: np.ndarray) -> np.ndarray:
    return rows * np.where(rows @ probe < 0, -1, 1)[:, None]
