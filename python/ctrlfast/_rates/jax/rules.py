"""A job's derivatives, of any order and in either mode.

The kernels give the gradient from the same factorisation as the value. A value's tangent is its
inner product with the input's, which JAX transposes for reverse mode. Only a gradient's own tangent
needs the plain operations of `_rates/derivatives.py`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from ctrlfast._rates import derivatives
from ctrlfast._rates.jax.ffi import GRADIENTS, Arrays, Job, result_dtype
from ctrlfast._rates.jax.plain import OPERATIONS
from ctrlfast._rates.jax.primitive import bind
from ctrlfast._rates.terms import CLASS_RATES, Request

# To save launches, a GPU takes as many soft classes at once as have this many gradient entries.
# A CPU takes one, whose gradient then stays in its cache.
_BLOCK_ENTRIES = {"gpu": 2**22}


def with_tangents(
    primals: list[Array], tangents: list[Array], *, job: Job, names: tuple[str, ...]
) -> tuple[list[Array], list[Array | ad.Zero]]:
    arrays = dict(zip(names, primals, strict=True))
    dtype = result_dtype(arrays["rows1"])
    moved = {
        name: jnp.asarray(x, dtype)
        for name, x in zip(names, tangents, strict=True)
        if not isinstance(x, ad.Zero) and not name.startswith("labels")
    }
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        directions = _without_eps_sq(job, arrays, moved)
        result, slopes = _first_order(job, arrays, directions)
        if moved and job.differentiated():
            slopes |= _second_order(job, arrays, result, moved, directions)
    return [result[name] for name in job.results()], [
        slopes[name].astype(dtype) if name in slopes else ad.Zero(jax.typeof(result[name]))
        for name in job.results()
    ]


def _without_eps_sq(job: Job, arrays: Arrays, moved: Arrays) -> Arrays:
    """Directions that move the values alike with ε² fixed: they depend on Z/ε, or on S/ε²."""
    directions = dict(moved)
    if "eps_sq" not in moved:
        return directions
    change = directions.pop("eps_sq")
    for name in ("rows1", "rows2"):
        if name in arrays:
            x = arrays[name].astype(change.dtype)
            x = jnp.tril(x) + jnp.tril(x, -1).mT if job.terms is None else x / 2
            shift = x * (change / -arrays["eps_sq"].astype(change.dtype))
            directions[name] = directions[name] + shift if name in directions else shift
    return directions


def _along(result: Arrays, directions: Arrays, axes: tuple[int, ...]) -> Array:
    products = [(result[GRADIENTS[name]] * x).sum(axes) for name, x in directions.items()]
    return functools.reduce(jnp.add, products)


def _with_gradients(job: Job, arrays: Arrays, directions: Arrays) -> Arrays:
    outputs = job.outputs | {GRADIENTS[name] for name in directions}
    return bind(job._replace(outputs=outputs), arrays)


def _first_order(job: Job, arrays: Arrays, directions: Arrays) -> tuple[Arrays, Arrays]:
    """The result, and the tangents of the total and of class rates. Other values are constants."""
    if not directions:
        return bind(job, arrays), {}
    if job.terms != CLASS_RATES or "values" not in job.outputs:
        result = _with_gradients(job, arrays, directions)
        return result, {"total": _along(result, directions, (-2, -1))}
    if "membership" in arrays:
        result, slopes = bind(job, arrays), _soft_slopes(job, arrays, directions)
    else:
        # Each row is in one term, so the sum's gradient holds them all.
        result = _with_gradients(job, arrays, directions)
        sums = functools.partial(jax.ops.segment_sum, num_segments=job.n_classes)
        by_class = jnp.vectorize(sums, signature="(n),(n)->(k)")
        slopes = by_class(_along(result, directions, (-1,)), arrays["labels1"])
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
        return _along(result, directions | column[1], (-2, -1))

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

    # Under a checkpoint, so that reverse mode skips this for a gradient that is only returned.
    @jax.checkpoint
    def curvature(arrays: derivatives.Arrays, moved: Arrays) -> Arrays:
        assert job.terms is not None
        request = Request(job.terms, n_classes=job.n_classes, **arrays)
        return derivatives.curvature(OPERATIONS, request, moved, job.differentiated())

    # A GPU would otherwise multiply in TF32.
    with jax.default_matmul_precision("highest"):
        if job.terms is not None:
            return {GRADIENTS[name]: x for name, x in curvature(arrays, moved).items()}
        gradient = result["gradient1"]
        slope = derivatives.matrix_curvature(gradient, directions["rows1"], "eps_sq" in arrays)
    if "eps_sq" in moved:
        slope -= gradient * (moved["eps_sq"] / arrays["eps_sq"])
    return {"gradient1": slope}
