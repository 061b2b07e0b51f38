"""A request evaluated from its Grams, so that these can be summed over processes on the way.

With G a term's Gram and nₜ its mass, its value is a function of S = G/nₜ. The gradient for a row z
of weight m is m·zM, with M = 2(∂/∂S)/nₜ, and the gradient for that weight is ½zMzᵀ plus the
derivative through nₜ. All of this is in float64.
"""

import math
from collections.abc import Callable
from typing import Any

from ctrlfast._arrays import Array, Library
from ctrlfast._rates import execute
from ctrlfast._rates.rows import kept
from ctrlfast._rates.terms import KINDS, MATRICES, Request, Result, Wanted


def rates(
    library: Library, request: Request, wanted: Wanted, add_up: Callable[[list], list]
) -> tuple[Result, list[Any], Any]:
    """The result for the rows of all processes, with gradients for those in the request.

    `add_up` sums each of a list of arrays over the processes. Each source's class masses come with
    the result, and the first source's number of rows (at least 1).
    """
    xp, soft, sources = library.xp, request.membership, request.sources()
    backend = execute.choose(library, request.rows1, request.backend)
    sums = [x for source in sources for x in backend.grams(library, source, request.n_classes)]
    if soft is not None:
        # Soft classes need not add up to the Gram and the number of all rows.
        sums += backend.grams(library, sources[0]._replace(membership=None), 1)
    sums = add_up(sums)
    grams, masses = sums[::2], sums[1::2]
    counts = [mass.sum(-1)[..., None] for mass in (masses if soft is None else masses[1:])]
    pairs = xp.clip(sum(masses[: len(sources)]), 1, None)
    total: Any = 0
    values, pooled, by_mass = [], None, xp.zeros_like(masses[0])
    by_class = [xp.zeros_like(grams[0]) for _ in sources]
    for family, (per_class, members) in zip(request.terms, KINDS, strict=True):
        if not family.alpha_scale:
            continue
        gram: Array = sum(grams[s] for s in members)
        mass, n = sum(masses[s] for s in members), counts[members[0]].clip(1)
        if not per_class:
            gram, mass = gram.sum(-3)[..., None, :, :] if soft is None else grams[-1], n
        weight = family.weight(mass, n, pairs if per_class else 1)
        divisor = xp.where(mass > 0, mass, math.inf)
        moments = gram * (family.alpha_scale / divisor)[..., None, None]
        factoring = Request(MATRICES, moments, eps_sq=request.eps_sq)
        value, _, slopes, *_ = backend.rates(library, factoring, Wanted(gradient1=True))
        operators = slopes * (2 * family.alpha_scale * weight / divisor)[..., None, None]
        values.append(value)
        total = total + (weight * value).sum(-1)
        if per_class:
            by_mass += (
                family.per_source * value / n - weight * (slopes * moments).sum((-2, -1)) / divisor
            )
        elif soft is not None:
            pooled = operators
            continue
        for s in members:
            by_class[s] += operators

    # NaN in any term of an entry spreads to all of its outputs.
    spoiled = 0 * total[..., None, None]
    gradients: list[Any] = [None] * 3
    for s, source in enumerate(sources):
        if wanted[1 + s] or wanted.gradient_membership:
            gradient, forms = backend.products(library, source, by_class[s])
            if pooled is not None:
                gradient += backend.products(library, source._replace(membership=None), pooled)[0]
            if wanted[1 + s]:
                gradients[s] = kept(xp, gradient + spoiled, source.mask)
            if wanted.gradient_membership:
                gradients[2] = kept(xp, forms + by_mass[..., None, :] + spoiled, source.mask)
    outputs = total, xp.concatenate(values, axis=-1) + spoiled[..., 0], *gradients
    dtype = library.result_dtype(request.rows1)
    cast: Any = [None if x is None else library.cast(x, dtype) for x in outputs]
    return Result(*cast), masses[: len(sources)], counts[0][..., 0].clip(1)
