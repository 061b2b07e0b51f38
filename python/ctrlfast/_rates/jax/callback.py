"""A request as one XLA operation, with no derivative and no rule for vmap.

The kernels read and write XLA's own buffers, on its stream, from a `buffer_callback`. That needs
nothing of JAX at build time. The reference runs on the host, through `pure_callback`.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ctrlfast import _native
from ctrlfast._arrays.base import DTYPE_CODES
from ctrlfast._arrays.jax import JAX
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import execute
from ctrlfast._rates.terms import Request, Result, Terms, Wanted

MATRICES = Terms()
_DLPACK_CPU = 1
_ALIGNMENT = 256
# No device has this number, so a job given it only says how much workspace it needs.
_SIZE_ONLY = (-1, 0, lambda size: None)
_GATE: Any = SimpleNamespace(view=lambda view: view, address=lambda view: view[0])


def unsharded(x: Any) -> Any:
    """The kernels need whole arrays. XLA gathers them, but an explicit mesh must be told to."""
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))


def varying_like(tree: Any, arrays: dict[str, Any]) -> Any:
    """Under shard_map, `tree` marked as differing between devices wherever any of `arrays` does."""

    def axes(x: Any) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    varying = frozenset().union(*map(axes, arrays.values()))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(varying - axes(x)), to="varying"), tree)


def _view(x: Any, address: int) -> tuple[Any, ...]:
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
    return address, DTYPE_CODES[x.dtype.name], tuple(x.shape), strides


def _launch(request: Request, out: Result, launch: Any) -> int:
    """Run a job whose arrays are all views."""
    if request.terms != MATRICES:
        return _native.rates(_GATE, launch, request, out)
    return _native.factors(
        _GATE, launch, request.rows1, request.eps_sq, request.precision, out.total, out.gradient1
    )


def _address(buffer: Any) -> int:
    if buffer.__dlpack_device__()[0] == _DLPACK_CPU:
        return np.asarray(buffer).ctypes.data
    return buffer.__cuda_array_interface__["data"][0]


def _on_buffers(settings: Request, context: Any, outputs: Any, arrays: Any) -> None:
    result, workspace = outputs
    kind, device = result.total.__dlpack_device__()
    launch, offered = None, workspace.shape[0] - _ALIGNMENT
    if kind != _DLPACK_CPU:
        whole = (_address(workspace),)
        launch = device, context.stream, lambda size: whole if size <= workspace.shape[0] else None
    arrays, result = jax.tree.map(lambda x: _view(x, _address(x)), (arrays, result))
    if _launch(settings._replace(**arrays), result, launch) > offered:
        raise RuntimeError("ctrlfast serves JAX on a GPU only where that is its default backend")


def _on_host(settings: Request, wanted: Wanted, arrays: Any) -> Result:
    arrays = {
        name: NUMPY.labels(x, name, None) if name.startswith("labels") else NUMPY.floats(x, name)
        for name, x in arrays.items()
    }
    request = settings._replace(**arrays)
    if request.terms != MATRICES:
        return execute.rates(NUMPY, request, wanted)
    value, gradient = execute.factors(
        NUMPY, request.rows1, request.eps_sq, request.precision, request.backend, wanted.gradient1
    )
    return Result(value, gradient1=gradient)


def call(settings: Request, wanted: Wanted, arrays: dict[str, Any]) -> Result:
    """`settings` is a request less its `arrays`, and its backend is "native" or "reference"."""
    request = settings._replace(**arrays)
    Z = request.rows1
    shapes = request.result_shapes(wanted)
    outputs: Any = [None if shape is None else JAX.empty(shape, Z) for shape in shapes]
    result = Result(*outputs)
    if settings.backend == "reference":
        return jax.pure_callback(functools.partial(_on_host, settings, wanted), result, arrays)

    with jax.enable_x64(True):
        if "term_weights" in arrays:
            arrays = {**arrays, "term_weights": arrays["term_weights"].astype(jnp.float64)}
        needed = 0
        if JAX.stream(Z) is not None:
            inputs, outputs = jax.tree.map(lambda x: _view(x, _ALIGNMENT), (arrays, result))
            needed = _launch(settings._replace(**inputs), outputs, _SIZE_ONLY)
        workspace = JAX.empty((needed + _ALIGNMENT,), Z, jnp.uint8)
        callback = functools.partial(_on_buffers, settings)
        return buffer_callback(callback, (result, workspace))(arrays)[0]
