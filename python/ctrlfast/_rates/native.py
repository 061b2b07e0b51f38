"""Allocate the outputs of a job, and hand it to the kernels."""

import functools
from collections.abc import Callable

from ctrlfast import _native, _tuning
from ctrlfast._arrays import Library, library_of
from ctrlfast._arrays.base import A
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates.terms import Request, Result, Wanted


@functools.cache
def _missing_cuda() -> str | None:
    if not _native.cuda_built():
        return (
            "ctrlfast was built without CUDA (in a clone of it, run "
            "`CTRLFAST_CUDA=FETCH pip install .`)"
        )
    if not _native.cuda_device_count():
        return "ctrlfast's CUDA runtime finds no usable GPU (is the driver too old for it?)"
    _tuning.load()
    return None


def missing_kernels(library: Library[A], like: A) -> str | None:
    """Why the kernels cannot serve this array, if they cannot."""
    if library is NUMPY:
        return None
    return library.missing_kernels(like) or (library.stream(like) and _missing_cuda()) or None


def _place(
    library: Library[A], like: A
) -> tuple[Library[A] | None, tuple[int, int, Callable[[int], A]] | None]:
    """The `gate` and the `launch` of a job, as _native.pyi describes them."""
    if library is NUMPY:
        return None, None
    stream = library.stream(like)
    if stream is None:
        return library, None
    # The allocators are ordered by stream, so the workspace may go as soon as the job is enqueued.
    return library, (*stream, lambda size: library.empty((size // 4 + 1,), like, library.xp.int32))


def rates(library: Library[A], request: Request[A], wanted: Wanted) -> Result[A]:
    Z, Z2, soft, empty = request.rows1, request.rows2, request.membership, library.empty
    shape = Z.shape
    result = Result(
        empty(shape[:-2], Z),
        empty((*shape[:-2], request.terms.size(request.n_classes)), Z) if wanted.values else None,
        empty(shape, Z) if wanted.gradient1 else None,
        empty(Z2.shape, Z) if Z2 is not None and wanted.gradient2 else None,
        empty(soft.shape, Z) if soft is not None and wanted.gradient_membership else None,
    )
    _native.rates(*_place(library, Z), request, result)
    return result


def factors(
    library: Library[A], matrices: A, eps_sq: A | float | None, precision: str, with_gradient: bool
) -> tuple[A, A | None]:
    values = library.empty(matrices.shape[:-2], matrices)
    gradient = library.empty(matrices.shape, matrices) if with_gradient else None
    _native.factors(*_place(library, matrices), matrices, eps_sq, precision, values, gradient)
    return values, gradient


def grams(
    library: Library[A], rows: A, labels: A | None, membership: A | None, k: int
) -> tuple[A, A]:
    batch, d, wide = rows.shape[:-2], rows.shape[-1], library.xp.float64
    grams = library.empty((*batch, k, d, d), rows, wide)
    masses = library.empty((*batch, k), rows, wide)
    _native.grams(*_place(library, rows), rows, labels, membership, k, grams, masses)
    return grams, masses


def products(
    library: Library[A], rows: A, labels: A | None, membership: A | None, operators: A
) -> tuple[A, A | None]:
    gradient = library.empty(rows.shape, rows)
    forms = None if membership is None else library.empty(membership.shape, rows)
    _native.products(*_place(library, rows), rows, labels, membership, operators, gradient, forms)
    return gradient, forms


def decoder_phase(
    codes: A,
    labels: A,
    n_classes: int,
    largest_class: int,
    encoder: A,
    decoder: A,
    first_moment: A,
    second_moment: A,
    *,
    eps_sq: float,
    rate: float,
    steps_taken: int,
    steps: int,
    stiefel: bool,
) -> None:
    """Take `steps` Adam steps on `decoder`, in place: `DecoderPhase` in csrc/common/problem.h."""
    _native.decoder_phase(
        *_place(library_of(codes), codes),
        codes=codes,
        labels=labels,
        n_classes=n_classes,
        largest_class=largest_class,
        encoder=encoder,
        decoder=decoder,
        first_moment=first_moment,
        second_moment=second_moment,
        eps_sq=eps_sq,
        rate=rate,
        steps_taken=steps_taken,
        steps=steps,
        stiefel=stiefel,
    )
