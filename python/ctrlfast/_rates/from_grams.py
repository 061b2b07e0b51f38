"""A request in two halves, so that Grams can be summed over processes between them.

With G a term's Gram and nₜ its mass, its value is a function of S = G/nₜ. The gradient for a row z
of weight m is m·zM, with M = 2(∂/∂S)/nₜ, and the gradient for that weight is ½zMzᵀ plus the
derivative through nₜ. All of this is in float64.
"""

import math
from typing import Any

from ctrlfast._arrays import Array, Library
from ctrlfast._arrays.base import A
from ctrlfast._rates import execute
from ctrlfast._rates.terms import Family, Request, Result, Wanted

# For each field of `Terms`: whether it has a term per class, and which sources give the rows.
_KINDS = (False, (0,)), (False, (1,)), (True, (0,)), (True, (1,)), (True, (0, 1))


def _sources(request: Request) -> list[tuple[Array, Array]]:
    sources = [(request.rows1, request.labels1), (request.rows2, request.labels2)]
    return sources[: 1 if request.rows2 is None else 2]


def collect(library: Library, request: Request[A]) -> list[A]:
    """Arrays that add up over sets of rows. Two sources must share their labels.

    They are the number of rows, then each source's class Grams and masses. With a membership the
    Gram of all rows comes last: the classes need not add up to it.
    """
    Z, soft, backend = request.rows1, request.membership, request.backend
    n_rows = library.empty((), Z, library.xp.float64)
    n_rows[...] = Z.shape[-2]
    sums = [n_rows]
    for rows, y in _sources(request):
        sums += execute.grams(library, rows, y, soft, request.n_classes, backend)
    if soft is not None:
        sums.append(execute.grams(library, Z, None, None, 1, backend)[0])
    return sums


def _family(
    library: Library, request: Request, family: Family, grams: Array, mass: Array, weight: Any
) -> tuple[Array, Array, Array]:
    """The values of a family's terms, their operators M, and the derivatives through nₜ in S."""
    divisor = library.xp.where(mass > 0, mass, math.inf)
    moments = grams * (family.alpha_scale / divisor)[..., None, None]
    values, slopes = execute.factors(
        library, moments, request.eps_sq, "auto", request.backend, True
    )
    operators = slopes * (2 * family.alpha_scale * weight / divisor)[..., None, None]
    return values, operators, -weight * (slopes * moments).sum((-2, -1)) / divisor


def rates(
    library: Library, request: Request, wanted: Wanted, sums: list[Any]
) -> tuple[Result, Any, Any]:
    """The result for all rows behind `sums`, with gradients for those in the request.

    The class masses and the number of rows come with it.
    """
    xp, soft, sources = library.xp, request.membership, _sources(request)
    n_rows, grams, masses = sums[0], sums[1::2], sums[2]
    total: Any = 0
    values, pooled, by_mass = [], None, xp.zeros_like(masses)
    by_class = [xp.zeros_like(grams[0]) for _ in sources]
    for family, (per_class, members) in zip(request.terms, _KINDS, strict=True):
        if not family.alpha_scale:
            continue
        gram: Array = sum(grams[s] for s in members)
        mass, weight = masses * len(members), family.constant
        if per_class:
            weight += family.per_source * mass / n_rows + family.per_pair / len(sources)
        else:
            gram, mass = gram.sum(-3)[..., None, :, :] if soft is None else grams[-1], n_rows[None]
        value, operators, through_mass = _family(library, request, family, gram, mass, weight)
        values.append(value)
        total = total + (weight * value).sum(-1)
        if per_class:
            by_mass += through_mass + family.per_source * value / n_rows
        elif soft is not None:
            pooled = operators
            continue
        for s in members:
            by_class[s] += operators

    # NaN in any term of an entry spreads to all of its outputs.
    spoiled = 0 * total[..., None, None]
    gradients: list[Any] = [None] * 3
    for s, (Z, y) in enumerate(sources):
        if wanted[1 + s] or wanted.gradient_membership:
            gradient, forms = execute.products(library, Z, y, soft, by_class[s], request.backend)
            if pooled is not None:
                gradient += execute.products(library, Z, None, None, pooled, request.backend)[0]
            if wanted[1 + s]:
                gradients[s] = gradient + spoiled
            if wanted.gradient_membership:
                gradients[2] = forms + by_mass[..., None, :] + spoiled
    outputs = total, xp.concatenate(values, axis=-1) + spoiled[..., 0], *gradients
    dtype = library.result_dtype(request.rows1)
    cast: Any = [None if x is None else library.cast(x, dtype) for x in outputs]
    return Result(*cast), masses, n_rows
