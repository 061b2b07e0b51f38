"""A job as one XLA operation, with no derivative and no rule for vmap.

XLA calls the handlers of csrc/xla, which work on its own buffers and its stream. csrc/xla/call.h
gives the form of a call. Where no handler serves, the arrays go to NumPy through a callback.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ctrlfast import _native
from ctrlfast._arrays.jax import JAX
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import execute, native, reference
from ctrlfast._rates.terms import BY_ROW, MATRICES, PRECISIONS, Request, Result, Wanted

TARGETS = {
    "rates": "ctrlfast_rates_v2",
    "factors": "ctrlfast_factors_v1",
    "hessian_products": "ctrlfast_hessian_products_v1",
}
# Exported programs hold these too. The first release of this one would ignore `normalize`.
_EARLIER_TARGETS = [("rates", "ctrlfast_rates_v1")]
# The versions of XLA's interface whose jaxlib is known to accept the one in csrc/xla/abi.h.
_FFI_VERSIONS = [(0, minor) for minor in range(3, 7)]

# XLA counts no work for a handler, and runs a program of under 1,000 operations on the caller's
# thread, where Ctrl-C must wait for it. So a long job takes an operand that costs more than that.
_LONG_WORK = 2**31
_BALLAST = 2048


class Job(NamedTuple):
    """What is fixed at compile time: all of a call but its arrays."""

    settings: Request  # with None for each array
    wanted: Wanted
    names: tuple[str, ...]  # the fields that the operands fill

    def request(self, operands: Iterable[Any]) -> Request:
        return self.settings._replace(**dict(zip(self.names, operands, strict=True)))

    def results(self, operands: Iterable[Any]) -> dict[str, Any]:
        """The shape of each result, by its field in `Result`."""
        pairs = zip(Result._fields, self.request(operands).result_shapes(self.wanted), strict=True)
        return {name: shape for name, shape in pairs if shape is not None}


def split(request: Request, wanted: Wanted) -> tuple[Job, list[Any]]:
    """A call as a job and its operands."""
    arrays = request.arrays()
    blanks: dict[str, Any] = dict.fromkeys(arrays)
    return Job(request._replace(**blanks), wanted, (*arrays,)), [*arrays.values()]


def _ffi_version() -> tuple[int, ...]:
    """That of the installed jaxlib, from its header, or () if that has moved."""
    with contextlib.suppress(OSError):
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
        return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))
    return ()


def _register() -> bool:
    # XLA tests a handler's version only when a backend starts, and a refusal would stop all of the
    # user's JAX code. The oldest version that it accepts is stated nowhere, so we go by its own.
    library = ctypes.CDLL(_native.__file__)
    if not hasattr(library, "ctrlfast_rates_cpu") or _ffi_version() not in _FFI_VERSIONS:
        return False
    targets = [*TARGETS.items(), *_EARLIER_TARGETS]
    for job, target in targets:
        for platform in ("cpu", "CUDA"):
            handler = getattr(library, f"ctrlfast_{job}_{platform.lower()}")
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform)
    # `jax.export` wants a promise that a target will keep its form, and has no public way to take
    # one. If this set is gone, its error tells the caller to pass `disabled_checks`.
    with contextlib.suppress(ImportError, AttributeError):
        from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE

        _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.update(target for _, target in targets)
    return True


HAS_HANDLERS = _register()


def _on_host(job: Job, *operands: Array) -> list[np.ndarray]:
    request = job.request(
        NUMPY.labels(x, name, None) if name in BY_ROW else NUMPY.floats(x, name)
        for name, x in zip(job.names, operands, strict=True)
    )
    return [x for x in execute.rates(NUMPY, request, job.wanted) if x is not None]


def _is_long(request: Request) -> bool:
    passes = 1 if request.membership is None else request.n_classes
    work = passes * sum(source.rows.size for source in request.sources())
    return type(work) is int and work * min(request.rows1.shape[-2:]) > _LONG_WORK


def _missing_kernels(platform: str | None) -> str | None:
    if platform is None:
        return "the kernels run on CPUs and CUDA devices, and JAX is compiling for another kind"
    # A program for CUDA may be exported from a machine that has none.
    return native.missing_cuda() if platform == "cuda" and jax.default_backend() == "gpu" else None


def call(platform: str | None, *operands: Array, job: Job) -> list[Array]:
    """The job's results, in order. `platform` is None for one that has no handler.

    Only here, as XLA compiles for it, is the platform of traced arrays known.
    """
    request, shapes = job.request(operands), job.results(operands)
    Z = request.rows1
    results = [jax.ShapeDtypeStruct(shape, JAX.result_dtype(Z)) for shape in shapes.values()]
    if execute.settle(request.backend, _missing_kernels(platform)) is reference:
        job = job._replace(settings=job.settings._replace(backend="reference"))
    if job.settings.backend == "reference" or not HAS_HANDLERS:
        return jax.pure_callback(functools.partial(_on_host, job), results, *operands)

    arrays = request.changed(
        BY_ROW, lambda y: jnp.broadcast_to(y, (*Z.shape[:-2], y.shape[-1])) if y.ndim > 1 else y
    ).arrays()
    if platform == "cpu" and _is_long(request):
        arrays["ballast"] = jnp.square(Z.ravel()[:_BALLAST])
    attributes = {
        "operands": " ".join(arrays),
        "results": " ".join(shapes),
        "precision": np.int64(PRECISIONS.index(request.precision)),
        "families": np.array(request.terms, np.float64).ravel(),
        "normalize": np.int64(request.normalize),
    }
    if request.membership is None:
        attributes["classes"] = np.int64(request.n_classes)
    kind = "hessian_products" if request.has_direction() else "rates"
    target = TARGETS["factors" if request.terms == MATRICES else kind]
    return list(jax.ffi.ffi_call(target, results)(*arrays.values(), **attributes))
