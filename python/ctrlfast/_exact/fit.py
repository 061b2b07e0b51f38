"""A whole fit of CTRL-MSP from moments. `diagnose` names the regime, and `PLANS` says the rest."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._classifier.model import describe
from ctrlfast._classifier.points import Points
from ctrlfast._classifier.subspaces import Subspaces
from ctrlfast._classifier.validation import CLEAR, RuleTrial, try_subspaces
from ctrlfast._data.rows import stacked
from ctrlfast._exact import codes, structure
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.objective import Objective
from ctrlfast._exact.solve import MomentGame, Solution
from ctrlfast._exact.spectra import ClassSpectrum, class_spectra
from ctrlfast._exact.validated import ValidatedGame


class Plan(NamedTuple):
    """What a regime gets for `ridge="auto"` and `classifier="auto"`."""

    ridge: str  # "zero", "validated", or "noise": validated, but no more than the classes' noise
    classifier: str  # "subspace", "gaussian", or "either": the first, unless validation objects


PLANS = {
    "independent subspaces": Plan(ridge="zero", classifier="subspace"),
    "overlapping subspaces": Plan(ridge="zero", classifier="either"),
    "approximate subspaces": Plan(ridge="noise", classifier="gaussian"),
    "no subspaces": Plan(ridge="validated", classifier="gaussian"),
}


@dataclass
class Fit:
    """The moments of the non-empty classes, the sizes of all, and the estimator's parameters."""

    moments: Moments
    counts: np.ndarray
    objective: Objective
    dtype: np.dtype
    rank: Any
    ridge: Any
    classifier: str

    def diagnose(self) -> str:
        """The regime of the data: a key of `PLANS`."""
        if self._spectra is None:
            return "no subspaces"
        moments, game, found = self.moments, self.game, self.finds_ranks
        at_origin = structure.at_origin(moments)
        if game.span.independent:
            exact = (found and at_origin) or structure.describes(moments, game.spectra)
            if exact and (at_origin or self._closed_form_makes_no_error()):
                return "independent subspaces"
        elif at_origin and not (found and structure.overlap_by_accident(moments, game.spectra)):
            return "overlapping subspaces"
        return "approximate subspaces"

    def solve(self) -> tuple[MomentGame | ValidatedGame, Solution]:
        """The game that was posed, and its solution. A rank that was given implies no ridge."""
        if self.ridge != "auto":
            return self.game, self.game.solve(float(self.ridge))
        if self._has_subspaces:
            return self.game, self.game.solve(0.0)
        capped = PLANS[self.regime].ridge == "noise"
        noise = max(s.floor for s in self.game.spectra) if capped else np.inf
        return self._validated, self._validated.solve(noise)

    def classify(self, F: Array, factors: list[Array]) -> dict[str, Any]:
        """The classifier's attributes, for the encoder F whose codes have these class factors."""
        policy = PLANS[self.regime].classifier if self.classifier == "auto" else self.classifier
        chosen = subspaces = self._try_subspaces(F, factors)
        if policy == "gaussian" or (policy == "either" and not subspaces.right.all()):
            gaussians = self._validated.on_codes(F)
            if policy == "gaussian" or gaussians.beats(subspaces, CLEAR):
                chosen = gaussians
        described = describe(subspaces, chosen, self.counts)
        described["choice_"]["regime"] = self.regime
        return described

    def attributes(self, game: MomentGame | ValidatedGame, solution: Solution) -> dict[str, Any]:
        """The fitted attributes that follow from a solution. Empty classes get zeros."""
        F = solution.encoder[: solution.used]
        factors, decoder = game.decode(F)
        factors = [factor.astype(self.dtype) for factor in factors]
        ranks = np.zeros_like(self.counts)
        ranks[self.counts > 0] = game.ranks
        described = self.classify(F, factors)
        described["choice_"] |= {
            "subspaces": self._has_subspaces,
            "ridge_by_column": isinstance(game, ValidatedGame) and game.rows.by_column,
        }
        return described | {
            "encoder_": solution.encoder,
            "decoder_": decoder,
            "ranks_": ranks,
            "ridge_": solution.ridge,
            "class_count_": self.counts,
            "class_factors_": codes.padded(factors, self.counts, self.objective.d),
            "optimality_gap_": game.gap(F) if isinstance(game, MomentGame) else None,
        }

    @cached_property
    def regime(self) -> str:
        return self.diagnose()

    @property
    def finds_ranks(self) -> bool:
        return isinstance(self.rank, str)

    @property
    def _has_subspaces(self) -> bool:
        """Whether ranks were given, or found in a regime that needs no ridge."""
        return PLANS[self.regime].ridge == "zero" if self.finds_ranks else self.rank is not None

    @cached_property
    def game(self) -> MomentGame:
        """The game on the classes' spectra, cut at their ranks if they have any."""
        spectra = self._spectra or class_spectra(self.moments, None, self.dtype)
        return MomentGame(self.moments, spectra, self.objective, self.dtype)

    @cached_property
    def _spectra(self) -> list[ClassSpectrum] | None:
        """The spectra at the ranks that were given or found. None if there are no ranks."""
        if not self.finds_ranks:
            return None if self.rank is None else class_spectra(self.moments, self.rank, self.dtype)
        found = structure.find_subspaces(self.moments, self.dtype)
        spurious = found and structure.run_out_of_rows(self.moments, found, self.points)
        return None if spurious else found

    @cached_property
    def points(self) -> Points:
        """One sample of the rows that are kept and of those that were summed."""
        moments, sample = self.moments, self.moments.sample
        assert sample is not None
        if kept := [j for j, rows in enumerate(moments.rows) if rows is not None]:
            rows = stacked([moments.rows[j] for j in kept])
            sample = sample.offered(rows, np.repeat(kept, moments.counts[kept]))
        return Points.of(sample, moments.counts)

    @cached_property
    def _validated(self) -> ValidatedGame:
        return ValidatedGame(self.moments, self.points, self.objective, self.dtype)

    def _try_subspaces(self, F: Array, factors: list[Array]) -> RuleTrial:
        rule = Subspaces.of(factors, self.objective.alpha)
        return try_subspaces(rule, self.moments.counts, self.points.mapped(to_host(F)))

    def _closed_form_makes_no_error(self) -> bool:
        if not (solution := self.game.closed_form()):
            return False
        F = solution.encoder[: solution.used]
        return bool(self._try_subspaces(F, self.game.decode(F)[0]).right.all())
