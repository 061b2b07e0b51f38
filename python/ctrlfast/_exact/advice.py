"""Which of the paper's assumptions a fit broke, and what the user can change."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ctrlfast._arrays import to_host
from ctrlfast._classifier.model import at_chance
from ctrlfast._exact.certificate import injective_eps_sq
from ctrlfast._exact.fit import Fit
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.solve import MomentGame, Solution
from ctrlfast._exact.structure import at_origin

_NAMED = 5
_LOST = 1e-3


def _named(classes: np.ndarray, which: np.ndarray) -> str:
    labels = classes[which].tolist()
    more = f" and {len(labels) - _NAMED} more" if len(labels) > _NAMED else ""
    noun = "class" if len(labels) == 1 else "classes"
    return f"{noun} {', '.join(map(repr, labels[:_NAMED]))}{more}"


def _cause_of_chance(moments: Moments, game: object, choice: dict[str, Any]) -> str:
    """The likeliest reason for a model that has learnt nothing."""
    if choice["classifier"] == "subspace" and not at_origin(moments):
        return "The subspace rule ignores the classes' means and sizes: use classifier='auto'."
    if isinstance(game, MomentGame) and not at_origin(moments):
        return "The encoder may have lost what tells the classes apart: use rank and ridge 'auto'."
    if moments.sketched:
        return f"A sketch of width {moments.width} may be too narrow: raise sketch_size."
    return (
        "The classes differ neither in mean nor in covariance. Check that y is in the order of "
        "the rows of X. If it is, they need more rows, other features, or CTRLSG."
    )


def advise(
    fit: Fit,
    game: object,
    solution: Solution,
    fitted: dict,
    classes: np.ndarray,
    sketch_given: bool,
) -> Iterator[str]:
    """One line per problem of a fit, whose attributes are `fitted`. No class may be empty."""
    choice, named = fitted["choice_"], partial(_named, classes)
    if isinstance(game, MomentGame) or sketch_given:
        filled = np.array([spectrum.fills_sketch for spectrum in fit.game.spectra])
        if filled.any():
            yield (
                f"The sketch of width {fit.moments.width} is filled by {named(filled)}, so "
                "weaker directions are missed. Raise sketch_size."
            )
    if isinstance(game, MomentGame):
        variances = to_host((fitted["class_factors_"] ** 2).sum(axis=2))[fit.counts > 0]
        yield from _on_subspaces(game, solution, variances, named, choice["subspaces"])
    if finding := at_chance(choice, fit.moments.counts):
        yield f"{finding} {_cause_of_chance(fit.moments, game, choice)}"


def _on_subspaces(
    game: MomentGame, solution: Solution, variances: np.ndarray, named: Callable, structured: bool
) -> Iterator[str]:
    """`variances` are each class's principal variances among the codes."""
    if not game.ranks.all():
        yield f"Every row of {named(game.ranks == 0)} is zero, and cannot be told apart."
    if structured or not solution.ridge:
        yield from _assumptions(game, solution, named(game.kept < game.ranks))

    spent = variances.sum(axis=1)
    thinned = (variances > _LOST * variances[:, :1]).sum(axis=1) < game.kept
    lost = (spent < _LOST * spent.max()) & (game.ranks > 0)
    if lost.any():
        yield (
            f"The encoder maps {named(lost)} to nearly zero. Raise n_components or ridge, scale "
            "the classes alike, or merge a class that lies inside another."
        )
    elif thinned.any() and game.reachable and solution.ridge and structured:
        yield f"The encoder loses a direction of {named(thinned)}. Lower ridge to keep it."


def _assumptions(game: MomentGame, solution: Solution, shortened: str) -> Iterator[str]:
    total = int(game.ranks.sum())
    remedy = (
        "This is the best encoder found. Merge such classes, add features that separate them, "
        "or lower rank."
    )
    if not game.span.independent:
        yield (
            f"The class subspaces overlap: their ranks sum to {total} but they span "
            f"{game.span.dimension} dimensions, so no encoder makes them orthogonal. {remedy}"
        )
    elif solution.nearly_overlap:
        yield (
            "The class subspaces nearly overlap: making them orthogonal would magnify the "
            f"noise. {remedy}"
        )
    if game.span.dimension > game.d:
        yield (
            f"n_components={game.d} is too small: the classes span {game.span.dimension} "
            f"dimensions, so some are lost. Raise it to {game.span.dimension} or more."
        )
    if (game.kept < game.ranks).any():
        enough = injective_eps_sq(game.shares, game.ranks, game.d, game.eps_sq)
        yield (
            f"eps_sq={game.eps_sq:g} is too large: the optimum drops directions of {shortened}, "
            f"keeping {game.kept.sum()} of {total} in all. Lower it to {enough:g} or less, or "
            "encode into more dimensions."
        )
