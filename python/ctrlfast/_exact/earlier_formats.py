"""What earlier releases saved of the linear games and the classifier, in today's terms.

Format 1 has only sums of squares: no class means, no validation rows and no classifier. Format 2
has validation rows, but kept every copy of one, under a key that depended on its units.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._classifier.model import describe
from ctrlfast._classifier.points import Points
from ctrlfast._classifier.sample import ValidationSample, capacity
from ctrlfast._classifier.subspaces import Subspaces
from ctrlfast._classifier.validation import try_subspaces
from ctrlfast._exact.codes import padded
from ctrlfast._exact.fit import Fit
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.solve import MomentGame, Solution
from ctrlfast._exact.spectra import ClassSpectrum, class_spectra

_DRAWN = 512
# Overlapping classes whose eigenvalues fall this far were taken for rows with dead columns.
_STEEP = 1e-4


def upgraded_moments(state: dict[str, Any]) -> dict[str, Any]:
    """A saved `moments_` of any format, with today's fields."""
    blank = Moments.empty(len(state["counts"]), None, 0, 0, None).state()
    state = blank | {"folds": False} | state
    if (old := state["sample"]) and "counts" not in old:
        n, D = old["rows"].shape
        # A full sample keeps its keys, which are the only record of how many rows it stands for.
        keys = old["keys"] if n == capacity(D) else None
        sample = ValidationSample.empty(D).offered(old["rows"], old["labels"], keys=keys)
        state["sample"] = dict(vars(sample))
    return state


def released_classifier(factors: Array, alpha: float, counts: np.ndarray) -> dict[str, Any]:
    """`classifier_` and `choice_` for a model of format 1.

    `factors` are orthogonal rows L_j, with L_jᵀL_j the second moment of class j's codes. The
    subspace rule is calibrated on Gaussian codes with those moments.
    """
    factors = [to_host(factors[j]) for j in np.flatnonzero(counts).tolist()]
    seen, rng = counts[counts > 0], np.random.default_rng(0)
    labels = rng.choice(len(seen), _DRAWN, p=seen / seen.sum())
    codes = np.array([rng.standard_normal(len(factors[j])) @ factors[j] for j in labels])
    points = Points(codes, labels, copies=np.zeros(_DRAWN), weights=np.ones(_DRAWN))
    trial = try_subspaces(Subspaces.of(factors, alpha), seen, points)
    # The points are made up, so they measure no accuracy.
    return describe(trial, replace(trial, weights=np.zeros(_DRAWN)), counts)


class Format1Fit(Fit):
    """A stream begun in format 1 keeps that release's rules, since it cannot be validated."""

    def diagnose(self) -> str:
        spectra, independent = self.game.spectra, self.game.span.independent
        steep = any(s.rank and s.values[-1] < _STEEP * s.values[0] for s in spectra)
        if not all(s.has_gap for s in spectra) or (steep and not independent):
            return "no subspaces"
        return "independent subspaces" if independent else "overlapping subspaces"

    def solve(self) -> tuple[MomentGame, Solution]:
        ridge = not self._has_subspaces if self.ridge == "auto" else self.ridge
        return self.game, self.game.solve(float(ridge), patient=True)

    def classify(self, F: Array, factors: list[Array]) -> dict[str, Any]:
        if self.classifier == "gaussian":
            raise ValueError("this stream began in format 1, which has no class means: call fit")
        every = padded(factors, self.counts, self.objective.d)
        return released_classifier(every, self.objective.alpha, self.counts)

    @cached_property
    def _spectra(self) -> list[ClassSpectrum]:
        return class_spectra(self.moments, self.rank, self.dtype)
