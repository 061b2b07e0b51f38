"""Which of the paper's assumptions a fit broke, and what the user can change."""

from collections.abc import Iterator

import numpy as np

from ctrlfast._exact.certificate import injective_eps_sq
from ctrlfast._exact.solve import MomentGame, Solution

_NAMED = 5
_LOST = 1e-3


def advise(
    game: MomentGame,
    solution: Solution,
    variances: np.ndarray,
    classes: np.ndarray,
    ridge_chosen: bool,
) -> Iterator[str]:
    """One line per problem. `variances` (k, q) are along the principal axes of the codes."""

    def named(which: np.ndarray) -> str:
        labels = classes[which].tolist()
        more = f" and {len(labels) - _NAMED} more" if len(labels) > _NAMED else ""
        noun = "class" if len(labels) == 1 else "classes"
        return f"{noun} {', '.join(map(repr, labels[:_NAMED]))}{more}"

    filled = np.array([spectrum.fills_sketch for spectrum in game.spectra])
    if filled.any():
        yield (
            f"The sketch of width {game.moments.width} is filled by {named(filled)}, so weaker "
            "directions are missed. Raise sketch_size."
        )
    if not game.ranks.all():
        yield f"Every row of {named(game.ranks == 0)} is zero, and cannot be told apart."

    unstructured = game.unstructured()
    if solution.ridge and unstructured.any():
        if not ridge_chosen:
            yield (
                f"No low-rank structure was found in {named(unstructured)}, so the subspaces may "
                "overlap. The fit uses ridge=1, and is not an equilibrium. Pass rank if you know "
                "it, or ridge to accept this."
            )
    else:
        yield from _assumptions(game, solution, named(game.kept < game.ranks))

    spent = variances.sum(axis=1)
    thinned = (variances > _LOST * variances[:, :1]).sum(axis=1) < game.kept
    lost = (spent < _LOST * spent.max()) & (game.ranks > 0)
    if lost.any():
        yield (
            f"The encoder maps {named(lost)} to nearly zero. Raise n_components or ridge, scale "
            "the classes alike, or merge a class that lies inside another."
        )
    elif thinned.any() and game.reachable and solution.ridge and not unstructured.any():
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
