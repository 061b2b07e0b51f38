"""A whole fit of CTRL-MSP from moments: what is chosen, and in which order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ctrlfast._arrays import Array, to_host
from ctrlfast._classifier.model import at_chance, describe, released_classifier
from ctrlfast._classifier.rules import Subspaces
from ctrlfast._classifier.validation import Trial, try_subspaces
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
    subspaces: Trial | None  # of the subspace rule, if there are rows to try it on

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
        if self.ridge != "auto":
            return self.follow(self.game.solve(float(self.ridge)))
        if not self._validates:
            return self.follow(self.game.solve(float(self.game.unstructured(self._finds_ranks))))
        if self._subspaces and not self._finds_ranks:
            return self.follow(self.game.solve(0.0))
        if self._subspaces and not self.game.unstructured(True):
            game = self.game
            if structure.at_origin(self.moments):
                if game.span.independent or 2 * game.ranks.mean() <= game.n_features:
                    return self.follow(game.solve(0.0))
            elif solution := game.closed_form():
                outcome = self.follow(solution)
                if self._is_flawless(outcome):
                    return outcome
        solution, ranks = self._validated.solve()
        return self._outcome(self._validated, solution, ranks)

    def follow(self, solution: Solution) -> Outcome:
        """The outcome of any encoder of `game`."""
        return self._outcome(self.game, solution, self.game.ranks)

    def _outcome(
        self, game: MomentGame | ValidatedGame, solution: Solution, ranks: np.ndarray
    ) -> Outcome:
        factors, decoder = game.decode(solution.encoder[: solution.used])
        trial = None
        if self._validates and (isinstance(game, MomentGame) or self.classifier == "subspace"):
            alpha, F = self.objective.alpha, to_host(solution.encoder[: solution.used])
            points = validation_points(self.moments, _FEW_POINTS).mapped(F.astype(np.float64))
            rule = Subspaces.of(list(map(to_host, factors)), alpha)
            trial = try_subspaces(rule, self.moments.counts, alpha, points)
        return Outcome(game, solution, ranks, factors, decoder, trial)

    def _is_flawless(self, outcome: Outcome) -> bool:
        """Whether the data is as the theory has it, so that there is nothing to choose."""
        if not (outcome.subspaces and self._subspaces and self.game.span.independent):
            return False
        if structure.at_origin(self.moments):
            return True
        right = bool(outcome.subspaces.right.all())
        return right and structure.describes(self.moments, self._subspaces)

    def classify(self, outcome: Outcome, counts: np.ndarray) -> dict[str, Any]:
        """`classifier_` and `choice_`, for classes with these counts, some perhaps 0."""
        trial, tested, d = outcome.subspaces, None, self.objective.d
        if not self._validates:
            if self.classifier == "gaussian":
                raise ValueError(
                    "this stream began in format 1, which has no class means: call fit"
                )
            factors = self.class_factors(outcome, counts)
            return released_classifier(factors, self.objective.alpha, counts)
        if self.classifier == "gaussian" or (
            self.classifier == "auto" and not self._is_flawless(outcome)
        ):
            gaussians, on_rows = self._validated.on_codes(outcome.F), self._validated.view.trial
            honest = on_rows if gaussians.beats(on_rows) else gaussians
            # Unless the classes are subspaces, those of the codes fit their own rows too well.
            theory = self._subspaces and structure.at_origin(self.moments)
            if (
                trial is None
                or self.classifier == "gaussian"
                or not theory
                or honest.beats(trial, 1)
            ):
                trial, tested = gaussians, honest
        assert trial is not None
        described = describe(trial.widened(d), counts, tested)
        by_column = isinstance(outcome.game, ValidatedGame) and outcome.game.view.scales is not None
        described["choice_"] = {
            "subspaces": isinstance(outcome.game, MomentGame) and self._subspaces is not None,
            "ridge_by_column": by_column,
            **described["choice_"],
        }
        return described

    def class_factors(self, outcome: Outcome, counts: np.ndarray) -> Array:
        """(k, q, d), with zeros for the empty classes."""
        factors = iter(outcome.factors)
        every = (next(factors) if count else outcome.factors[0][:0] for count in counts)
        return codes.padded(every, self.objective.d)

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
