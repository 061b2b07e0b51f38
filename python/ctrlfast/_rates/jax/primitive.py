"""A job as a JAX primitive: its types, its lowering and vmap. `rules.py` adds its derivatives.

`jax.custom_jvp` would be shorter, but `scan` drops such a rule after its first use, and with it
the second derivative of an unrolled network.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ctrlfast._arrays.jax import platform_of
from ctrlfast._rates.checks import MAX_BATCH_AXES
from ctrlfast._rates.jax import ffi
from ctrlfast._rates.jax.ffi import Arrays, Job
from ctrlfast._rates.terms import BY_ROW

PRIMITIVE = Primitive("ctrlfast")
PRIMITIVE.multiple_results = True


def unsharded(x: Array) -> Array:
    """The kernels need whole arrays. XLA gathers them, but an explicit mesh must be told to."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))


def alike(arrays: Arrays) -> Arrays:
    """The arrays whole and, under shard_map, marked as varying wherever any of them does."""
    axes = {name: jax.typeof(x).manual_axis_type.varying for name, x in arrays.items()}
    varying = frozenset().union(*axes.values())
    return {
        name: jax.lax.pcast(unsharded(x), tuple(varying - axes[name]), to="varying")
        for name, x in arrays.items()
    }


def bind(job: Job, arrays: Arrays) -> Arrays:
    """The job's results, from arrays that are `alike`."""
    results = PRIMITIVE.bind(*arrays.values(), job=job, names=tuple(arrays))
    return dict(zip(job.results(), results, strict=True))


def _lowered(platform: str | None, *operands: Array, job: Job, names: tuple[str, ...]) -> list:
    return ffi.call(job, dict(zip(names, operands, strict=True)), platform)


def _types(*operands: Any, job: Job, names: tuple[str, ...]) -> list[Any]:
    types = dict(zip(names, operands, strict=True))
    Z = types["rows1"]
    whole = Z.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        Z.update(shape=shape, dtype=ffi.result_dtype(Z), weak_type=False, sharding=whole)
        for shape in ffi.result_shapes(job, types)
    ]


def _lead(name: str, x: Array, is_mapped: bool, size: int, rank: int) -> Array:
    """An input in the shape that goes with rows of `rank` axes, of which the first is mapped."""
    if name in BY_ROW:
        return jnp.expand_dims(x, range(1, rank - x.ndim)) if is_mapped else x
    return x if is_mapped or name == "eps_sq" else jnp.broadcast_to(x, (size, *x.shape))


def _over_axis(
    operands: list[Array], axes: list[int | None], *, job: Job, names: tuple[str, ...]
) -> tuple[list[Array], list[int]]:
    """The mapped axis as a batch axis of one call, where a call can have it."""
    arrays = alike(dict(zip(names, operands, strict=True)))
    mapped = {
        name: jnp.moveaxis(arrays[name], axis, 0)
        for name, axis in zip(names, axes, strict=True)
        if axis is not None
    }
    size = next(iter(mapped.values())).shape[0]
    rank = arrays["rows1"].ndim + ("rows1" not in mapped)
    if "eps_sq" in mapped or rank > MAX_BATCH_AXES + 2:
        result = jax.lax.map(lambda entry: bind(job, arrays | entry), mapped)
    else:
        arrays |= mapped
        result = bind(job, {k: _lead(k, x, k in mapped, size, rank) for k, x in arrays.items()})
    return [result[name] for name in job.results()], [0] * len(result)


def _by_itself(*operands: Array, **settings: Any) -> list[Array]:
    """Only `jax.disable_jit` runs the primitive outside a program."""
    return _lowered("cpu" if "cpu" in map(platform_of, operands) else "cuda", *operands, **settings)


PRIMITIVE.def_impl(_by_itself)
PRIMITIVE.def_abstract_eval(_types)
for _platform in ("cpu", "cuda", None):
    _rule = mlir.lower_fun(functools.partial(_lowered, _platform))
    mlir.register_lowering(PRIMITIVE, _rule, platform=_platform)
batching.primitive_batchers[PRIMITIVE] = _over_axis
