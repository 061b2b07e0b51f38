"""Allocate the outputs of a job, and hand it to the kernels."""

import functools
from collections.abc import Callable
from typing import Any

from ctrlfast import _native
from ctrlfast._arrays import Array, Library, library_of
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates.terms import PRECISIONS, Request, Result, Wanted

_WORKSPACE_ALIGNMENT = 256


@functools.cache
def _missing_cuda() -> str | None:
    if not _native.cuda_built():
        return "ctrlfast was built without CUDA (reinstall it with nvcc on the PATH)"
    if not _native.cuda_device_count():
        return "ctrlfast's CUDA runtime finds no usable GPU (is the driver too old for it?)"
    return None


def missing_kernels(library: Library, like: Array) -> str | None:
    """Why the kernels cannot serve this array, if they cannot."""
    if library is NUMPY:
        return None
    return library.missing_kernels(like) or (library.stream(like) and _missing_cuda()) or None


def _launch(
    job: Callable[..., int], library: Library, like: Array, arrays: tuple, *rest: Any
) -> None:
    """Run `job(arrays, *rest, launch)`. Among `arrays`, None and floats pass as they are."""
    if library is NUMPY:
        job(arrays, *rest, None)
        return
    view = library.view
    views = tuple([x if x is None or type(x) is float else view(x) for x in arrays])
    stream = library.stream(like)
    if stream is None:
        job(views, *rest, None)
        return
    # A job that needs workspace only says how much. The allocators are ordered by stream, so the
    # block may be released as soon as the job is enqueued.
    needed = job(views, *rest, (*stream, 0, 0))
    if needed:
        workspace = library.empty(
            ((needed + _WORKSPACE_ALIGNMENT) // 4 + 1,), like, library.xp.int32
        )
        address = -(-view(workspace)[0] // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        job(views, *rest, (*stream, address, needed))


def rates(library: Library, request: Request, wanted: Wanted) -> Result:
    terms, Z1, Z2, y1, y2, membership, k, eps_sq, precision, _, term_weights = request
    batch, empty = Z1.shape[:-2], library.empty
    result = Result(
        empty(batch, Z1),
        empty((*batch, terms.size(k)), Z1) if wanted.values else None,
        empty(Z1.shape, Z1) if wanted.gradient1 else None,
        empty(Z2.shape, Z1) if Z2 is not None and wanted.gradient2 else None,
        empty(membership.shape, Z1)
        if membership is not None and wanted.gradient_membership
        else None,
    )
    arrays = (Z1, y1, membership, Z2, y2, term_weights, eps_sq, *result)
    _launch(_native.rates, library, Z1, arrays, terms, k, PRECISIONS.index(precision))
    return result


def factors(
    library: Library, A: Array, eps_sq: Array | float | None, precision: str, with_gradient: bool
) -> tuple[Array, Array | None]:
    value = library.empty(A.shape[:-2], A)
    gradient = library.empty(A.shape, A) if with_gradient else None
    _launch(_native.factors, library, A, (A, eps_sq, value, gradient), PRECISIONS.index(precision))
    return value, gradient


def grams(
    library: Library, Z: Array, y: Array | None, membership: Array | None, k: int
) -> tuple[Array, Array]:
    batch, d, wide = Z.shape[:-2], Z.shape[-1], library.xp.float64
    sums, masses = library.empty((*batch, k, d, d), Z, wide), library.empty((*batch, k), Z, wide)
    _launch(_native.grams, library, Z, (Z, y, membership, sums, masses), k)
    return sums, masses


def products(
    library: Library, Z: Array, y: Array | None, membership: Array | None, operators: Array
) -> tuple[Array, Array | None]:
    gradient = library.empty(Z.shape, Z)
    forms = None if membership is None else library.empty(membership.shape, Z)
    arrays = (Z, y, membership, operators, gradient, forms)
    _launch(_native.products, library, Z, arrays, operators.shape[-3])
    return gradient, forms


def decoder_phase(
    codes: Array,
    labels: Array,
    n_classes: int,
    largest_class: int,
    encoder: Array,
    decoder: Array,
    first_moment: Array,
    second_moment: Array,
    *,
    eps_sq: float,
    rate: float,
    steps_taken: int,
    steps: int,
    stiefel: bool,
) -> None:
    """Take `steps` Adam steps on `decoder`, in place: `DecoderPhase` in csrc/common/problem.h."""
    arrays = (codes, labels, encoder, decoder, first_moment, second_moment)
    settings = (n_classes, largest_class, eps_sq, rate, steps_taken, steps, stiefel)
    _launch(_native.decoder_phase, library_of(codes), codes, arrays, *settings)
