"""A job as one XLA operation, with no derivative and no rule for vmap.

XLA calls the handlers of csrc/xla, which work on its own buffers and its stream. csrc/xla/call.h
gives the form of a call. Where no handler serves, the arrays go to NumPy through a callback.
"""

import contextlib
import ctypes
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ctrlfast import _native
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import execute, native, reference
from ctrlfast._rates.terms import BY_ROW, PRECISIONS, Request, Terms, Wanted

# By their fields in `Request` and `Result`. Matrices to factor count as rows1.
Arrays = dict[str, Array]

GRADIENTS = {"rows1": "gradient1", "rows2": "gradient2", "membership": "gradient_membership"}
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
    """What is fixed at compile time."""

    terms: Terms | None  # None to factor matrices
    n_classes: int
    precision: str
    outputs: frozenset[str]  # beside the total
    backend: str
    normalize: bool = False
    has_direction: bool = False  # as in `Request`: the gradients are Hessian-vector products

    def results(self) -> list[str]:
        return ["total"] * (not self.has_direction) + sorted(self.outputs)

    def request(self, arrays: dict[str, Any]) -> Request:
        settings = {name: getattr(self, name) for name in self._fields if name in Request._fields}
        return Request(**settings, **arrays)

    def differentiated(self) -> list[str]:
        """The inputs whose gradients are among the outputs."""
        return [name for name, gradient in GRADIENTS.items() if gradient in self.outputs]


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


def result_dtype(rows: Array) -> np.dtype:
    return np.dtype(np.float64 if rows.dtype == np.float64 else np.float32)


def result_shapes(job: Job, arrays: Arrays) -> list[tuple[int, ...]]:
    batch = arrays["rows1"].shape[:-2]
    shapes = {GRADIENTS[name]: arrays[name].shape for name in job.differentiated()}
    if job.terms is not None:
        shapes["values"] = (*batch, job.terms.size(job.n_classes))
    return [shapes.get(name, batch) for name in job.results()]


def _on_host(job: Job, given: Arrays) -> list[np.ndarray | None]:
    arrays = {
        name: NUMPY.labels(x, name, None) if name in BY_ROW else NUMPY.floats(x, name)
        for name, x in given.items()
    }
    if job.terms is None:
        A, eps_sq, with_gradient = arrays["rows1"], arrays.get("eps_sq"), bool(job.outputs)
        found = execute.factors(NUMPY, A, eps_sq, job.precision, job.backend, with_gradient)
        return list(found[: 1 + with_gradient])
    result = execute.rates(NUMPY, job.request(arrays), Wanted(**dict.fromkeys(job.outputs, True)))
    return [getattr(result, name) for name in job.results()]


def _is_long(job: Job, arrays: Arrays) -> bool:
    Z = arrays["rows1"]
    entries = Z.size + (arrays["rows2"].size if "rows2" in arrays else 0)
    passes = job.n_classes if "membership" in arrays else 1
    return type(entries * passes) is int and entries * passes * min(Z.shape[-2:]) > _LONG_WORK


def _missing_kernels(platform: str | None) -> str | None:
    if platform is None:
        return "the kernels run on CPUs and CUDA devices, and JAX is compiling for another kind"
    # A program for CUDA may be exported from a machine that has none.
    return native.missing_cuda() if platform == "cuda" and jax.default_backend() == "gpu" else None


def call(job: Job, arrays: Arrays, platform: str | None) -> list[Array]:
    """The job's results, in order. `platform` is None for one that has no handler.

    Only here, as XLA compiles for it, is the platform of traced arrays known.
    """
    Z = arrays["rows1"]
    results = [jax.ShapeDtypeStruct(shape, result_dtype(Z)) for shape in result_shapes(job, arrays)]
    if execute.settle(job.backend, _missing_kernels(platform)) is reference:
        job = job._replace(backend="reference")
    if job.backend == "reference" or not HAS_HANDLERS:
        return jax.pure_callback(functools.partial(_on_host, job), results, arrays)

    if platform == "cpu" and _is_long(job, arrays):
        arrays = arrays | {"ballast": jnp.square(Z.ravel()[:_BALLAST])}
    operands = [
        jnp.broadcast_to(x, (*Z.shape[:-2], x.shape[-1])) if name in BY_ROW and x.ndim > 1 else x
        for name, x in arrays.items()
    ]
    attributes: dict[str, object] = {
        "operands": " ".join(arrays),
        "results": " ".join(job.results()),
        "precision": np.int64(PRECISIONS.index(job.precision)),
    }
    if job.terms is None:
        return list(jax.ffi.ffi_call(TARGETS["factors"], results)(*operands, **attributes))
    attributes["families"] = np.array(job.terms, np.float64).ravel()
    attributes["normalize"] = np.int64(job.normalize)
    if "membership" not in arrays:
        attributes["classes"] = np.int64(job.n_classes)
    target = TARGETS["hessian_products" if job.has_direction else "rates"]
    return list(jax.ffi.ffi_call(target, results)(*operands, **attributes))
