"""A job as one XLA operation, with no derivative and no rule for vmap.

XLA calls the handlers of csrc/xla, which work on its own buffers and its stream. csrc/xla/call.h
gives the form of a call. Where no handler serves, the arrays go to NumPy through a callback.
"""

import contextlib
import ctypes
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ctrlfast import _native
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import execute
from ctrlfast._rates.terms import PRECISIONS, Request, Terms, Wanted

# By their fields in `Request` and `Result`. Matrices to factor count as rows1.
Arrays = dict[str, Array]

GRADIENTS = {"rows1": "gradient1", "rows2": "gradient2", "membership": "gradient_membership"}
TARGETS = {"rates": "ctrlfast_rates_v1", "factors": "ctrlfast_factors_v1"}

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
    backend: str | None = None  # NumPy's, in place of the handler

    def results(self) -> list[str]:
        return ["total", *sorted(self.outputs)]

    def differentiated(self) -> list[str]:
        """The inputs whose gradients are among the outputs."""
        return [name for name, gradient in GRADIENTS.items() if gradient in self.outputs]


def _register() -> bool:
    library = ctypes.CDLL(_native.__file__)
    if not hasattr(library, "ctrlfast_rates_cpu"):
        return False
    for job, target in TARGETS.items():
        for platform in ("cpu", "CUDA"):
            handler = getattr(library, f"ctrlfast_{job}_{platform.lower()}")
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform)
    # `jax.export` wants a promise that a target will keep its form, and has no public way to take
    # one. If this list moves, its error tells the caller which check to waive.
    with contextlib.suppress(ImportError):
        from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE

        _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.update(TARGETS.values())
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


def _on_host(job: Job, backend: str, given: Arrays) -> list[np.ndarray | None]:
    arrays = {
        name: NUMPY.labels(x, name, None) if name.startswith("labels") else NUMPY.floats(x, name)
        for name, x in given.items()
    }
    if job.terms is None:
        A, eps_sq, with_gradient = arrays["rows1"], arrays.get("eps_sq"), bool(job.outputs)
        found = execute.factors(NUMPY, A, eps_sq, job.precision, backend, with_gradient)
        return list(found[: 1 + with_gradient])
    request = Request(
        job.terms, n_classes=job.n_classes, precision=job.precision, backend=backend, **arrays
    )
    result = execute.rates(NUMPY, request, Wanted(**dict.fromkeys(job.outputs, True)))
    return [getattr(result, name) for name in job.results()]


def _is_long(job: Job, arrays: Arrays) -> bool:
    Z = arrays["rows1"]
    entries = Z.size + (arrays["rows2"].size if "rows2" in arrays else 0)
    passes = job.n_classes if "membership" in arrays else 1
    return type(entries * passes) is int and entries * passes * min(Z.shape[-2:]) > _LONG_WORK


def call(job: Job, arrays: Arrays, platform: str | None) -> list[Array]:
    """The job's results, in order. `platform` is None for one that has no handler."""
    Z = arrays["rows1"]
    results = [jax.ShapeDtypeStruct(shape, result_dtype(Z)) for shape in result_shapes(job, arrays)]
    if job.backend is not None or platform is None:
        on_host = functools.partial(_on_host, job, job.backend or "native")
        return jax.pure_callback(on_host, results, arrays)

    if platform == "cpu" and _is_long(job, arrays):
        arrays = arrays | {"ballast": jnp.square(Z.ravel()[:_BALLAST])}
    operands = [
        jnp.broadcast_to(x, (*Z.shape[:-2], x.shape[-1])) if "labels" in name and x.ndim > 1 else x
        for name, x in arrays.items()
    ]
    attributes: dict[str, object] = {
        "operands": " ".join(arrays),
        "results": " ".join(job.results()),
        "precision": np.int64(PRECISIONS.index(job.precision)),
    }
    if job.terms is None:
        return list(jax.ffi.ffi_call(TARGETS["factors"], results)(*operands, **attributes))
    families = [(f.constant, f.per_source, f.per_pair, f.alpha_scale) for f in job.terms]
    attributes["families"] = np.array(families, np.float64).ravel()
    if "membership" not in arrays:
        attributes["classes"] = np.int64(job.n_classes)
    return list(jax.ffi.ffi_call(TARGETS["rates"], results)(*operands, **attributes))
