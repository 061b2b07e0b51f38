"""The decoder's phase in plain array code: the twin of the native `decoder_phase`."""

import math

from ctrlfast._arrays import Array, namespace
from ctrlfast._arrays.adam import adam_move
from ctrlfast._rates.api import rate_distance

LONGEST_STIEFEL_STEP = 0.5


def tangent(point: Array, vector: Array) -> Array:
    """The part of `vector` that is tangent to the semi-orthogonal matrices at `point`."""
    if point.shape[0] < point.shape[1]:
        return tangent(point.T, vector.T).T
    overlap = point.T @ vector
    return vector - point @ ((overlap + overlap.T) / 2)


def retract(point: Array, move: Array) -> Array:
    """The semi-orthogonal matrix nearest to `point + move`, after a cap on the move's length."""
    xp = namespace(point)
    length = float(xp.linalg.norm(move))
    if not math.isfinite(length):
        return xp.full_like(point, math.nan)
    shortening = LONGEST_STIEFEL_STEP / max(length, LONGEST_STIEFEL_STEP)
    left, _, right = xp.linalg.svd(point + shortening * move, full_matrices=False)
    return left @ right


def decoder_phase(
    codes: Array,
    labels: Array,
    n_classes: int,
    largest_class: int,
    encoder: Array,
    decoder: Array,
    first_moment: Array,
    second_moment: Array,
    *,
    eps_sq: float,
    rate: float,
    steps_taken: int,
    steps: int,
    stiefel: bool,
) -> None:
    """Take Adam steps on `decoder`, in place, that lower Σ_j distance(Z_j, Ẑ_j)."""
    for step in range(steps_taken + 1, steps_taken + steps + 1):
        _, (_, of_decoded) = rate_distance(
            codes,
            codes @ (encoder @ decoder).T,
            labels,
            eps_sq=eps_sq,
            n_classes=n_classes,
            return_grad=True,
            backend="reference",
        )
        gradient = encoder.T @ (of_decoded.T @ codes)
        if stiefel:
            gradient = tangent(decoder, gradient)
            move = adam_move(
                first_moment, second_moment[:1, :1], gradient, (gradient**2).sum(), step
            )
            decoder[...] = retract(decoder, -rate * move)
            first_moment[...] = tangent(decoder, first_moment)
        else:
            decoder -= rate * adam_move(first_moment, second_moment, gradient, gradient**2, step)
