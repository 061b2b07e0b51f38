"""The game on data that is not a union of subspaces, under a ridge that validation chooses.

Gaussian rules are tried on the rows, which the encoder has not bent to fit them. The best gives the
ridge, the game is solved once, and the rule's classes are then carried over to the codes.
"""

from dataclasses import replace

import numpy as np

from ctrlfast._arrays import Array, asarray_like, to_host
from ctrlfast._classifier.points import Points
from ctrlfast._classifier.validation import RuleTrial, try_gaussians
from ctrlfast._exact import codes, iterative
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.objective import Objective
from ctrlfast._exact.row_rule import RowRule, class_statistics, column_scales
from ctrlfast._exact.solve import Solution
from ctrlfast._stats.eigen import leading_eigenpairs, principal_rows, squares, unit_rows
from ctrlfast._stats.products import gram
from ctrlfast._stats.ranks import ROUNDING, numerical_rank
from ctrlfast._stats.rda import RDA
from ctrlfast._stats.statistics import Eigenbasis

# The game is played along at least this many principal axes.
_PLAYED = 256
# A direction with less than this share of the strongest one's variance is one that the game drops.
_FAINT = 1e-4


class ValidatedGame:
    """Moments of non-empty classes, with the Gaussian rule that does best on their rows."""

    def __init__(
        self, moments: Moments, points: Points, objective: Objective, dtype: np.dtype
    ) -> None:
        self.moments, self.objective, self.dtype = moments, objective, dtype
        statistics, n_axes = class_statistics(moments), max(_PLAYED, 2 * objective.d)
        self.rows = RowRule(statistics, points, None, n_axes)
        if not moments.sketched and (scales := column_scales(statistics, points)) is not None:
            scaled = RowRule(statistics, points, scales, n_axes)
            self.rows = scaled if scaled.trial.beats(self.rows.trial) else self.rows

    def solve(self, noise: float = np.inf) -> Solution:
        """The solution. `ranks` then holds the directions of each class that it was found for.

        Shifted subspaces need no more of a ridge than their `noise`, a variance, calls for.
        """
        rows, d, like = self.rows, self.objective.d, self.moments.kept(0)
        counts = self.moments.counts
        ridge = rows.trial.ridge * rows.trial.rule.pooling
        if not rows.by_column:
            ridge = min(ridge, max(noise, 1e-3 * ridge))
        # Signs that depend on the data alone make the start, and so the result, repeatable.
        [probe] = rows.restrict(np.random.default_rng(0).normal(size=(1, len(rows.scales))))
        axes = _signed(rows.axes, probe)
        factors = [_signed(L, axes @ probe) for L in rows.statistics.mapped(axes).moment_factors()]
        self.ranks = np.array(list(map(len, factors)))
        # The classes are padded to one rank, so a few large ones must not set it.
        most = max(4 * int(self.ranks.mean()), 16)
        problem = iterative.WhitenedProblem(
            [squares(L[:most]) for L in factors],
            [asarray_like(unit_rows(L[:most]), like) for L in factors],
            np.array([squares(L[most:]).sum() / max(len(axes) - most, 1) for L in factors]),
            counts / counts.sum(),
            ridge,
            self.objective,
        )
        F, history, _ = iterative.short_search(problem)
        F = _signed(self._completed(to_host(F @ problem.whiten) @ axes, axes), probe)
        encoder = np.zeros((d, self.moments.n_features), self.dtype)
        encoder[: len(F)] = rows.lift(F / np.sqrt(self._spent(F) or 1))
        unit = self.moments.mean_square
        if rows.by_column:
            unit = np.average(rows.statistics.energies(), weights=counts) / len(rows.scales)
        return Solution(asarray_like(encoder, like), len(F), ridge / unit, history)

    def _completed(self, F: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """F along its principal axes, with faint copies of what the rule needs and the game drops.

        The rule measures each direction against its own spread, so a faint one serves it as well.
        """
        statistics, trial = self.rows.statistics, self.rows.trial
        roots = statistics.pooled_rows()
        encoded = roots @ F.T
        variances, rotation = leading_eigenpairs(encoded.T @ encoded)
        size = min(self.objective.d, len(axes))
        alive = int((variances > _FAINT * variances[0]).sum())
        wanted = np.zeros((0, F.shape[1]))
        if trial.rule.pooling == 1:
            wanted = principal_rows(trial.rule.means) @ trial.rule.whiten
            if size < F.shape[1]:
                alive = min(alive, max(size - len(wanted), size // 4))
        F = rotation[:alive] @ F
        # A QR factorisation takes from each candidate what the ones before it lack.
        candidates = np.concatenate([F, wanted, axes])[:size]
        basis = np.linalg.qr(candidates.T)[0]
        # A second one makes their codes uncorrelated, and of one size.
        triangle = np.linalg.qr(np.vstack([roots @ basis, np.sqrt(trial.ridge) * np.eye(size)]))[1]
        extra = np.linalg.solve(triangle.T, basis.T)[alive:]
        return np.concatenate([F, extra * np.sqrt(_FAINT * (variances[0] or 1))])

    def _spent(self, F: np.ndarray) -> float:
        """The most that any class spends. What a sketch missed is taken to be isotropic."""
        moments, statistics = self.moments, self.rows.statistics
        missed = (
            moments.energies / moments.counts - statistics.energies() if moments.sketched else 0
        )
        spent = np.maximum(missed, 0) * np.vdot(F, F) / moments.n_features
        return float((spent + statistics.mapped(F).energies()).max())

    def decode(self, F: Array) -> tuple[list[Array], Array]:
        """Each class's `codes.moment_factor`, and the decoder."""
        rows, G = self.rows, np.zeros((self.objective.d, F.shape[1]), self.dtype)
        encoded = rows.statistics.mapped(rows.restrict(to_host(F)))
        roots = encoded.pooled_rows()
        weights = codes.pseudo_inverse(gram(roots.T)) @ roots.T @ rows.statistics.pooled_rows()
        G[: len(F)] = rows.lift(weights) / rows.scales**2
        factors = map(codes.rows_factor, encoded.moment_rows())
        return [asarray_like(factor, F) for factor in factors], asarray_like(G.T, F)

    def on_codes(self, F: Array) -> RuleTrial[RDA]:
        """The rule of the rows, for the codes of the encoder F. Its ridge is encoded with them."""
        before, restricted = self.rows.trial, self.rows.restrict(to_host(F))
        encoded = self.rows.statistics.mapped(restricted)
        variances, axes = leading_eigenpairs(gram(np.concatenate([*encoded.moment_rows()]).T))
        axes = axes[: max(numerical_rank(variances, codes.NEGLIGIBLE), 1)]
        # In coordinates that undo F's scaling, the encoded ridge is again the same everywhere.
        scaled = axes @ (to_host(F) / self.rows.scales)
        rotation, gains, _ = np.linalg.svd(np.transpose(np.linalg.qr(scaled.T, mode="r")))
        whitening = rotation.T / np.maximum(gains, ROUNDING * gains[0] or 1)[:, None] @ axes
        points = self.rows.points.mapped(whitening @ restricted)
        [trial] = try_gaussians(
            Eigenbasis(encoded.mapped(whitening)), points, [before.ridge], [before.rule.pooling]
        )
        centre, whiten = encoded.means.mean(axis=0), trial.rule.whiten @ whitening
        rule = replace(trial.rule, centre=centre, whiten=whiten, excess=before.rule.excess)
        if not trial.beats(before):
            return replace(trial, rule=rule)
        # Codes do better than their rows because the encoder saw the validation rows.
        return replace(
            before,
            rule=rule,
            inverse_temperature=min(trial.inverse_temperature, before.inverse_temperature),
        )


def _signed(rows: np.ndarray, probe: np.ndarray) -> np.ndarray:
    return rows * np.where(rows @ probe < 0, -1, 1)[:, None]
