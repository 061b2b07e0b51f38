"""Allocate the outputs of a job, and hand it to the kernels.

A call whose arrays passed the checks as they were is remembered, so that its repeats skip them.
"""

import functools
from collections.abc import Callable
from typing import Any

from ctrlfast import _native
from ctrlfast._arrays import Library, library_of
from ctrlfast._arrays.base import A
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._rates import checks, tuning
from ctrlfast._rates.terms import ARRAYS, MATRICES, Request, Result, Source, Wanted

_CLASSES, _EPS_SQ = map(Request._fields.index, ("n_classes", "eps_sq"))
_REMEMBERED_CALLS = 1024
# For each call, its checked n_classes, or None if they are counted each time, and its eps_sq.
_usual: dict[object, tuple[int | None, float | None]] = {}


@functools.cache
def missing_cuda() -> str | None:
    if not _native.cuda_built():
        return (
            "ctrlfast was built without CUDA (in a clone of it, run "
            "`CTRLFAST_CUDA=FETCH pip install .`)"
        )
    if not _native.cuda_device_count():
        return "ctrlfast's CUDA runtime finds no usable GPU (is the driver too old for it?)"
    tuning.load()
    return None


def missing_kernels(library: Library[A], like: A) -> str | None:
    """Why the kernels cannot serve this array, if they cannot."""
    if library is NUMPY:
        return None
    return library.missing_kernels(like) or (library.stream(like) and missing_cuda()) or None


def checked(library: Library[A], given: Request) -> tuple[Request[A], bool]:
    """`checks.check`, once for each distinct eager call, and whether it was spared this time."""
    k, eps_sq, y1, y2 = given.n_classes, given.eps_sq, given.labels1, given.labels2
    describe, Z2, soft = library.describe, given.rows2, given.membership
    mask1, mask2, normalize = given.mask1, given.mask2, given.normalize
    try:
        call = (
            describe(given.rows1),
            None if Z2 is None else describe(Z2),
            None if y1 is None else describe(y1),
            None if y2 is None else describe(y2),
            None if soft is None else describe(soft),
            None if mask1 is None else describe(mask1),
            None if mask2 is None else describe(mask2),
            given.terms.joint.alpha_scale, given.terms is MATRICES, given.precision, given.backend,
            k, type(k), eps_sq, type(eps_sq), normalize, type(normalize),
        )  # fmt: skip
        known = _usual.get(call)
    except (AttributeError, TypeError, RuntimeError):
        return checks.check(library, given), False
    if known is None:
        return _first(library, given, call), False
    classes, number = known
    if classes is None:
        classes = _count(library, y1, mask1)
        if y2 is not None and (y2 is not y1 or mask2 is not mask1):
            classes = max(classes, _count(library, y2, mask2))
        if classes > checks.MAX_CLASSES:
            checks.check_class_count(classes)
    if classes != k or type(eps_sq) is int:
        # `_replace` takes twice as long.
        fields: list[Any] = list(given)
        fields[_CLASSES], fields[_EPS_SQ] = classes, number
        given = Request._make(fields)
    return given, True


def _count(library: Library[A], y: Any, mask: A | None) -> int:
    if mask is not None or library.stream(y):
        return library.count_classes(y, mask)
    return _native.count_classes(None if library is NUMPY else library, y)


def _first(library: Library[A], given: Request, call: object) -> Request[A]:
    request = checks.check(library, given)
    arrays = [(getattr(request, name), getattr(given, name)) for name in ARRAYS[:-1]]
    if (
        all(x is before and (x is None or library.is_plain(x)) for x, before in arrays)
        and type(given.eps_sq) in (float, int, type(None))
        and type(given.n_classes) in (int, type(None))
        and given.normalize is request.normalize
        and given.backend != "reference"
        and missing_kernels(library, request.rows1) is None
    ):
        if len(_usual) >= _REMEMBERED_CALLS:
            _usual.clear()
        is_counted = given.n_classes is None and given.labels1 is not None
        _usual[call] = None if is_counted else request.n_classes, request.eps_sq
    return request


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
    if request.terms == MATRICES:
        settings = request.eps_sq, request.precision
        _native.factors(*_place(library, Z), Z, *settings, result.total, result.gradient1)
    else:
        _native.rates(*_place(library, Z), request, result)
    return result


def hessian_products(library: Library[A], request: Request[A], wanted: Wanted) -> Result[A]:
    Z, shapes = request.rows1, request.result_shapes(wanted)
    outputs: Any = [None if shape is None else library.empty(shape, Z) for shape in shapes]
    _native.hessian_products(*_place(library, Z), request, Result(*outputs))
    return Result(*outputs)


def grams(library: Library[A], source: Source, k: int) -> tuple[A, A]:
    """Each class's Gram (..., k, d, d) and mass (..., k), in float64. There may be no rows."""
    Z, float64 = source.rows, library.xp.float64
    grams = library.empty((*Z.shape[:-2], k, Z.shape[-1], Z.shape[-1]), Z, float64)
    masses = library.empty((*Z.shape[:-2], k), Z, float64)
    _native.grams(*_place(library, Z), *source, k, grams, masses)
    return grams, masses


def products(library: Library[A], source: Source, operators: A) -> tuple[A, A | None]:
    """Σⱼ mᵢⱼzᵢMⱼ for each row and, with a membership, ½ zᵢMⱼzᵢᵀ for each weight.

    `operators` holds the symmetric Mⱼ: (..., k, d, d), float64, C order. This is the adjoint of
    `grams` when Mⱼ is twice the cotangent.
    """
    Z, soft = source.rows, source.membership
    outputs = library.empty(Z.shape, Z), None if soft is None else library.empty(soft.shape, Z)
    _native.products(*_place(library, Z), *source, operators, *outputs)
    return outputs


def decoder_phase(codes: A, *arguments: Any, **settings: Any) -> None:
    """Take Adam steps on a decoder, in place: `DecoderPhase` in csrc/common/problem.h.

    The arguments are those that follow `launch` in _native.pyi.
    """
    _native.decoder_phase(*_place(library_of(codes), codes), codes, *arguments, **settings)
