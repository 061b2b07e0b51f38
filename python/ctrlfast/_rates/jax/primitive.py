"""A job as a JAX primitive: its types, its lowering and vmap. `rules.py` adds its derivatives.

`jax.custom_jvp` would be shorter, but `scan` drops such a rule after its first use, and with it
the second derivative of an unrolled network.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ctrlfast._arrays.jax import JAX, platform_of
from ctrlfast._rates.checks import MAX_BATCH_AXES
from ctrlfast._rates.jax import ffi
from ctrlfast._rates.jax.ffi import Job
from ctrlfast._rates.terms import BY_ROW, Request, Result, Wanted

PRIMITIVE = Primitive("ctrlfast")
PRIMITIVE.multiple_results = True


def unsharded(x: Array) -> Array:
    """The kernels need whole arrays. XLA gathers them, but an explicit mesh must be told to."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))


def alike(arrays: Sequence[Array]) -> list[Array]:
    """The arrays whole and, under shard_map, marked as varying wherever any of them does."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    varying, pairs = frozenset().union(*axes), zip(arrays, axes, strict=True)
    return [jax.lax.pcast(unsharded(x), tuple(varying - own), to="varying") for x, own in pairs]


def bind(request: Request, wanted: Wanted) -> Result:
    """The result of a request whose arrays are `alike`."""
    job, operands = ffi.split(request, wanted)
    found = dict(zip(job.results(operands), PRIMITIVE.bind(*operands, job=job), strict=True))
    return Result._make(map(found.get, Result._fields))


def _types(*operands: Any, job: Job) -> list[Any]:
    Z = operands[0]
    whole = Z.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        Z.update(shape=shape, dtype=JAX.result_dtype(Z), weak_type=False, sharding=whole)
        for shape in job.results(operands).values()
    ]


def _lead(name: str, x: Array, is_mapped: bool, size: int, rank: int) -> Array:
    """An input in the shape that goes with rows of `rank` axes, of which the first is mapped."""
    if name in BY_ROW:
        return jnp.expand_dims(x, range(1, rank - x.ndim)) if is_mapped else x
    return x if is_mapped or name == "eps_sq" else jnp.broadcast_to(x, (size, *x.shape))


def _over_axis(
    operands: list[Array], axes: list[Any], *, job: Job
) -> tuple[list[Array], list[int]]:
    """The mapped axis as a batch axis of one call, where a call can have it."""
    arrays = dict(zip(job.names, alike(operands), strict=True))
    pairs = zip(job.names, axes, strict=True)
    mapped = {name: jnp.moveaxis(arrays[name], axis, 0) for name, axis in pairs if axis is not None}
    size = next(iter(mapped.values())).shape[0]
    rank = arrays["rows1"].ndim + ("rows1" not in mapped)
    if "eps_sq" in mapped or rank > MAX_BATCH_AXES + 2:
        found = jax.lax.map(
            lambda entry: PRIMITIVE.bind(*(arrays | entry).values(), job=job), mapped
        )
    else:
        led = (_lead(name, x, name in mapped, size, rank) for name, x in (arrays | mapped).items())
        found = PRIMITIVE.bind(*led, job=job)
    return found, [0] * len(found)


def _by_itself(*operands: Array, job: Job) -> list[Array]:
    """Only `jax.disable_jit` runs the primitive outside a program."""
    return ffi.call("cpu" if "cpu" in map(platform_of, operands) else "cuda", *operands, job=job)


PRIMITIVE.def_impl(_by_itself)
PRIMITIVE.def_abstract_eval(_types)
for _platform in ("cpu", "cuda", None):
    _rule = mlir.lower_fun(functools.partial(ffi.call, _platform))
    mlir.register_lowering(PRIMITIVE, _rule, platform=_platform)
batching.primitive_batchers[PRIMITIVE] = _over_axis
