"""A job's derivatives, of any order and in either mode.

The kernels give the gradient from the same factorisation as the value. A value's tangent is its
inner product with the input's, which JAX transposes for reverse mode. For hard labels, a gradient's
own tangent is the same primitive with a direction, which is its own transpose. The rest needs the
plain operations of `_rates/derivatives.py`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from ctrlfast._rates.derivatives import curvature, matrix_curvature
from ctrlfast._rates.jax.ffi import GRADIENTS, Arrays, Job, result_dtype
from ctrlfast._rates.jax.plain import OPERATIONS
from ctrlfast._rates.jax.primitive import bind
from ctrlfast._rates.rows import kept, prepared, projected
from ctrlfast._rates.terms import BY_ROW, CLASS_RATES, DIFFERENTIABLE, DIRECTIONS, ROWS

# To save launches, a GPU takes as many soft classes at once as have this many gradient entries.
# A CPU takes one, whose gradient then stays in its cache.
_BLOCK_ENTRIES = {"gpu": 2**22}
_MASKS = {"rows1": "mask1", "rows2": "mask2", "membership": "mask1"}
_DIRECTIONS = dict(zip(ROWS, DIRECTIONS, strict=True))


def with_tangents(
    primals: list[Array], tangents: list[Array], *, job: Job, names: tuple[str, ...]
) -> tuple[list[Array], list[Array | ad.Zero]]:
    arrays = dict(zip(names, primals, strict=True))
    dtype = result_dtype(arrays["rows1"])
    moved = {
        name: jnp.asarray(x, dtype)
        for name, x in zip(names, tangents, strict=True)
        if not isinstance(x, ad.Zero) and name not in BY_ROW
    }
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        if job.has_direction:
            result, slopes = bind(job, arrays), _plain_curvature(job, arrays, moved)
        elif job.normalize and "eps_sq" in moved:
            # ε² moves the values as the length of the rows does, which normalising would undo.
            point = {name: arrays[name].astype(dtype) for name in moved}
            result, slopes = jax.jvp(lambda x: _normalized_first(job, arrays | x), [point], [moved])
        else:
            directions = _without_eps_sq(job, arrays, moved)
            result, slopes = _first_order(job, arrays, directions)
            if moved and job.differentiated():
                slopes |= _second_order(job, arrays, result, moved, directions)
    return [result[name] for name in job.results()], [
        slopes[name].astype(dtype) if name in slopes else ad.Zero(jax.typeof(result[name]))
        for name in job.results()
    ]


def transposed(
    cotangents: list[Any], *operands: Any, job: Job, names: tuple[str, ...]
) -> list[Array | None]:
    """A Hessian-vector product is linear in its directions, and the Hessian is symmetric."""
    arrays = {k: x for k, x in zip(names, operands, strict=True) if not ad.is_undefined_primal(x)}
    given = zip(job.differentiated(), cotangents, strict=True)
    directions = {name: x for name, x in given if not isinstance(x, ad.Zero)}
    wanted = {x: GRADIENTS[k] for k, x in _DIRECTIONS.items() if x in names and x not in arrays}
    found = _hessian_products(job._replace(outputs=frozenset(wanted.values())), arrays, directions)
    return [found.get(wanted.get(name, "")) for name in names]


def _hessian_products(job: Job, arrays: Arrays, directions: Arrays) -> Arrays:
    if not directions:
        return {}
    fixed = {name: x for name, x in arrays.items() if name not in DIRECTIONS}
    along = {_DIRECTIONS[name]: x for name, x in directions.items()}
    return bind(job._replace(outputs=job.outputs - {"values"}, has_direction=True), fixed | along)


def _normalized_first(job: Job, arrays: Arrays) -> Arrays:
    """The job's results, by way of rows that are normalised in plain operations."""
    dtype = result_dtype(arrays["rows1"])
    rows = {name: arrays[name].astype(dtype) for name in ROWS if name in arrays}
    request, units = prepared(jnp, job.request(arrays | rows), jax.lax.stop_gradient)
    result = bind(job._replace(normalize=False), {name: getattr(request, name) for name in arrays})
    names = [GRADIENTS[name] for name in DIFFERENTIABLE]
    found = zip(names, projected(units, [result.get(name) for name in names]), strict=True)
    return result | {name: x for name, x in found if x is not None}


def _without_eps_sq(job: Job, arrays: Arrays, moved: Arrays) -> Arrays:
    """Directions that move the values alike with ε² fixed: they depend on Z/ε, or on S/ε²."""
    directions = dict(moved)
    if "eps_sq" not in moved:
        return directions
    change = directions.pop("eps_sq")
    for name in ("rows1", "rows2"):
        if name in arrays:
            x = kept(jnp, arrays[name].astype(change.dtype), arrays.get(_MASKS[name]))
            x = jnp.tril(x) + jnp.tril(x, -1).mT if job.terms is None else x / 2
            shift = x * (change / -arrays["eps_sq"].astype(change.dtype))
            directions[name] = directions[name] + shift if name in directions else shift
    return directions


def _along(arrays: Arrays, result: Arrays, directions: Arrays, axes: tuple[int, ...]) -> Array:
    products = [
        (result[GRADIENTS[name]] * _kept_forward(x, arrays.get(_MASKS[name]))).sum(axes)
        for name, x in directions.items()
    ]
    return functools.reduce(jnp.add, products)


def _kept_forward(x: Array, mask: Array | None) -> Array:
    """A tangent without what its masked rows hold, which may be NaN.

    Reverse mode is spared this pass over the gradient, whose masked rows are zero already. A solve
    with the identity is JAX's way to give a linear map another transpose, at every order.
    """
    if mask is None:
        return x
    return jax.lax.custom_linear_solve(
        lambda x: x, x, lambda _, x: kept(jnp, x, mask), lambda _, x: x
    )


def _with_gradients(job: Job, arrays: Arrays, directions: Arrays) -> Arrays:
    outputs = job.outputs | {GRADIENTS[name] for name in directions}
    return bind(job._replace(outputs=outputs), arrays)


def _first_order(job: Job, arrays: Arrays, directions: Arrays) -> tuple[Arrays, Arrays]:
    """The result, and the tangents of the total and of class rates. Other values are constants."""
    if not directions:
        return bind(job, arrays), {}
    if job.terms != CLASS_RATES or "values" not in job.outputs:
        result = _with_gradients(job, arrays, directions)
        return result, {"total": _along(arrays, result, directions, (-2, -1))}
    if "membership" in arrays:
        result, slopes = bind(job, arrays), _soft_slopes(job, arrays, directions)
    else:
        # Each row is in one term, so the sum's gradient holds them all.
        result = _with_gradients(job, arrays, directions)
        sums = functools.partial(jax.ops.segment_sum, num_segments=job.n_classes)
        by_class = jnp.vectorize(sums, signature="(n),(n)->(k)")
        slopes = by_class(_along(arrays, result, directions, (-1,)), arrays["labels1"])
    return result, {"total": slopes.sum(-1), "values": slopes}


def _soft_slopes(job: Job, arrays: Arrays, directions: Arrays) -> Array:
    """Each class has a gradient as large as Z, so reverse mode finds them only as it needs them."""
    one_class = job._replace(n_classes=1, outputs=frozenset())

    def columns(given: Arrays) -> Arrays:
        soft = given.keys() & {"membership"}
        return {name: jnp.moveaxis(given[name], -1, 0)[..., None] for name in soft}

    @jax.checkpoint
    def slope(column: tuple[Arrays, Arrays]) -> Array:
        result = _with_gradients(one_class, arrays | column[0], directions)
        return _along(arrays, result, directions | column[1], (-2, -1))

    entries, k = arrays["rows1"].size, job.n_classes
    room = _BLOCK_ENTRIES.get(jax.default_backend(), 0)
    block = min(room // max(entries, 1), k) if type(entries * k) is int else 1
    size = block if block > 1 else None
    slopes = jax.lax.map(slope, (columns(arrays), columns(directions)), batch_size=size)
    return jnp.moveaxis(slopes, 0, -1)


def _second_order(
    job: Job, arrays: Arrays, result: Arrays, moved: Arrays, directions: Arrays
) -> Arrays:
    """The tangents of the gradients."""
    if "membership" in arrays:
        return _plain_curvature(job, arrays, moved)
    if job.terms is not None:
        slopes, power = _hessian_products(job, arrays, directions), 0.5
    else:
        gradient, direction, power = result["gradient1"], directions["rows1"], 1.0
        with jax.default_matmul_precision("highest"):
            slopes = {"gradient1": matrix_curvature(gradient, direction, "eps_sq" in arrays)}
    if "eps_sq" not in moved:
        return slopes
    # Beside depending on Z/ε or S/ε², a gradient has the factor 1/ε or 1/ε².
    change = power * moved["eps_sq"] / arrays["eps_sq"]
    return {name: x - result[name] * change for name, x in slopes.items()}


def _plain_curvature(job: Job, arrays: Arrays, moved: Arrays) -> Arrays:
    # Under a checkpoint, so that reverse mode skips this for a gradient that is only returned.
    @jax.checkpoint
    def found(arrays: Arrays, moved: Arrays) -> Arrays:
        return curvature(OPERATIONS, job.request(arrays), moved, job.differentiated())

    # A GPU would otherwise multiply in TF32.
    with jax.default_matmul_precision("highest"):
        return {GRADIENTS[name]: x for name, x in found(arrays, moved).items()}
