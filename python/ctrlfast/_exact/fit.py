"""A whole fit of CTRL-MSP from moments: what is chosen, and in which order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._classifier.model import at_chance, describe, released_classifier
from ctrlfast._classifier.rules import Subspaces
from ctrlfast._classifier.validation import CLEAR, Trial, try_subspaces
from ctrlfast._exact import advice, codes, structure
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.objective import Objective
from ctrlfast._exact.solve import MomentGame, Solution
from ctrlfast._exact.spectra import Spectrum, class_spectra
from ctrlfast._exact.summary import validation_points
from ctrlfast._exact.validated import ValidatedGame

# Enough to calibrate the subspace rule, and to see that it makes no errors.
_FEW_POINTS = 256


@dataclass(frozen=True)
class Outcome:
    """An encoder, and what follows from it."""

    game: MomentGame | ValidatedGame
    solution: Solution
    ranks: np.ndarray
    factors: list[Array]
    decoder: Array
    rule: Subspaces
    trial: Trial | None  # of that rule, where it may be chosen

    @property
    def F(self) -> Array:
        return self.solution.encoder[: self.solution.used]


@dataclass
class Fit:
    """The moments of the non-empty classes, and the estimator's parameters."""

    moments: Moments
    objective: Objective
    dtype: np.dtype
    rank: Any
    ridge: Any
    classifier: str

    @property
    def _finds_ranks(self) -> bool:
        return isinstance(self.rank, str)

    @property
    def _validates(self) -> bool:
        """Streams begun in format 1 have no means and no rows, and keep their rules."""
        return self.moments.sample is not None

    @cached_property
    def _subspaces(self) -> list[Spectrum] | None:
        """The spectra at the ranks that were given or found. None if there are no ranks."""
        if self._finds_ranks and self._validates:
            return structure.find_subspaces(self.moments, self.dtype)
        if self.rank is None and self._validates:
            return None
        return class_spectra(self.moments, self.rank, self.dtype)

    @cached_property
    def game(self) -> MomentGame:
        spectra = self._subspaces or class_spectra(self.moments, None, self.dtype)
        return MomentGame(self.moments, spectra, self.objective, self.dtype)

    @cached_property
    def _validated(self) -> ValidatedGame:
        return ValidatedGame(self.moments, self.objective, self.dtype)

    def solve(self) -> Outcome:
        """Subspaces need no ridge, and any other data gets the one that validation chooses."""
        if self.ridge != "auto":
            return self.follow(self.game.solve(float(self.ridge)))
        if not self._validates:
            return self.follow(self.game.solve(float(self.game.unstructured(self._finds_ranks))))
        if self._subspaces and not self._finds_ranks:
            return self.follow(self.game.solve(0.0))
        if self._subspaces and not self.game.unstructured(True):
            game = self.game
            if structure.at_origin(self.moments):
                # Rows that were centred, or have dead columns, overlap and are not subspaces.
                low = 2 * game.ranks.mean() <= game.n_features
                if game.span.independent or (
                    low and not structure.are_shifted(self.moments, game.spectra)
                ):
                    return self.follow(game.solve(0.0))
            elif solution := game.closed_form():
                outcome = self.follow(solution)
                if self._is_flawless(outcome):
                    return outcome
        noise = max((spectrum.floor for spectrum in self._subspaces or ()), default=np.inf)
        solution, ranks = self._validated.solve(noise)
        return self._outcome(self._validated, solution, ranks)

    def follow(self, solution: Solution) -> Outcome:
        """The outcome of any encoder of `game`."""
        return self._outcome(self.game, solution, self.game.ranks)

    def _outcome(
        self, game: MomentGame | ValidatedGame, solution: Solution, ranks: np.ndarray
    ) -> Outcome:
        factors, decoder = game.decode(solution.encoder[: solution.used])
        if self._validates:
            factors = [factor.astype(self.dtype) for factor in factors]
        rule, trial = Subspaces.of(factors, self.objective.alpha), None
        if self._validates and (isinstance(game, MomentGame) or self.classifier == "subspace"):
            F = to_host(solution.encoder[: solution.used])
            points = validation_points(self.moments, _FEW_POINTS).mapped(F)
            trial = try_subspaces(rule, self.moments.counts, points)
        return Outcome(game, solution, ranks, factors, decoder, rule, trial)

    def _is_flawless(self, outcome: Outcome) -> bool:
        """Whether the data is as the theory has it, so that there is nothing to choose."""
        if not (outcome.trial and self._subspaces and self.game.span.independent):
            return False
        at_origin = structure.at_origin(self.moments)
        if at_origin and self._finds_ranks:
            return True
        return structure.describes(self.moments, self._subspaces) and (
            at_origin or bool(outcome.trial.right.all())
        )

    def classify(self, outcome: Outcome, counts: np.ndarray) -> dict[str, Any]:
        """`classifier_` and `choice_`, for classes with these counts, some perhaps 0."""
        if self._validates:
            described = describe(outcome.rule, self._best_trial(outcome), counts)
        elif self.classifier == "gaussian":
            raise ValueError("this stream began in format 1, which has no class means: call fit")
        else:
            factors = self.class_factors(outcome, counts)
            described = released_classifier(factors, self.objective.alpha, counts)
        game = outcome.game
        described["choice_"] |= {
            "subspaces": isinstance(game, MomentGame) and not game.unstructured(self._finds_ranks),
            "ridge_by_column": isinstance(game, ValidatedGame) and game.view.scales is not None,
        }
        return described

    def _best_trial(self, outcome: Outcome) -> Trial:
        trial = None if self.classifier == "gaussian" else outcome.trial
        if trial and (self.classifier == "subspace" or self._is_flawless(outcome)):
            return trial
        # Unless the classes are subspaces, those of the codes fit their own rows too well.
        trusted = trial if self._subspaces and structure.at_origin(self.moments) else None
        if trusted and trusted.right.all():
            return trusted
        gaussians = self._validated.on_codes(outcome.F)
        return trusted if trusted and not gaussians.beats(trusted, errors=CLEAR) else gaussians

    def class_factors(self, outcome: Outcome, counts: np.ndarray) -> Array:
        """(k, q, d), with zeros for the empty classes."""
        return codes.padded(outcome.factors, counts, self.objective.d)

    def advise(
        self, outcome: Outcome, choice: dict[str, Any], classes: np.ndarray, sketch_given: bool
    ) -> list[str]:
        """What the user should know about this fit."""
        lines: list[str] = []
        if isinstance(outcome.game, MomentGame):
            structured = not self.game.unstructured(self._finds_ranks)
            lines += advice.advise(
                self.game, outcome.solution, outcome.factors, classes, structured
            )
        elif sketch_given:
            lines += advice.filled_sketch(self.moments, self.game.spectra, classes)
        if finding := at_chance(choice, self.moments.counts):
            lines.append(f"{finding} {advice.cause_of_chance(self.moments, outcome.game, choice)}")
        return lines
