"""The forward pass, outside autograd, and the flat arguments of a registered operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays import Library
from ctrlfast._arrays.torch import TORCH, has_float64
from ctrlfast._rates import checks, execute, operators
from ctrlfast._rates.terms import Family, Request, Result, Terms, Wanted

# The differentiable inputs come first, in the order of their gradients.
ARGUMENTS = (
    "Tensor rows1, Tensor? rows2, Tensor? membership, Tensor? labels1, Tensor? labels2, "
    "Tensor? term_weights, Tensor? eps_tensor, float? eps_number, float[] terms, "
    "SymInt n_classes, str precision, str backend, bool[] wanted"
)
TENSORS = 7


def flatten(request: Request, wanted: Wanted) -> tuple[Any, ...]:
    """A call as the `ARGUMENTS` of a registered operator."""
    terms, rows1, rows2, labels1, labels2, membership, k, eps_sq, precision, backend, weights = (
        request
    )
    eps = (eps_sq, None) if isinstance(eps_sq, Tensor) else (None, eps_sq)
    numbers = [number for family in terms for number in family]
    arrays = rows1, rows2, membership, labels1, labels2, weights
    return *arrays, *eps, numbers, k, precision, backend, list(wanted)


def unflatten(arguments: Sequence[Any]) -> tuple[Request, Wanted]:
    rows1, rows2, membership, labels1, labels2, weights, eps_sq = arguments[:TENSORS]
    eps_number, numbers, k, precision, backend, wanted = arguments[TENSORS:]
    width = len(Family._fields)
    terms = Terms(*(Family(*numbers[at : at + width]) for at in range(0, len(numbers), width)))
    if eps_sq is None:
        eps_sq = eps_number
    return Request(
        terms, rows1, rows2, labels1, labels2, membership, k, eps_sq, precision, backend, weights
    ), Wanted(*wanted)


def run(job: Callable[..., Sequence[Any]], request: Request, wanted: Wanted) -> tuple[Any, ...]:
    """`job(TORCH, request, wanted)` for tensors that hold real data."""
    _, Z, Z2, _, _, soft, _, eps_sq, _, backend, _ = request
    if isinstance(eps_sq, Tensor) and eps_sq.is_cpu:
        request = request._replace(eps_sq=checks.check_eps_sq(TORCH, eps_sq.item(), Z))
    # The kernels would not see a pending negation in a tensor's memory.
    if Z.is_neg() or (Z2 is not None and Z2.is_neg()) or (soft is not None and soft.is_neg()):
        request = Request._make(x.resolve_neg() if isinstance(x, Tensor) else x for x in request)
    if backend == "reference" or TORCH.missing_kernels(Z):
        return _run_reference(job, request, wanted)
    return tuple(job(TORCH, request, wanted))


def _run_reference(
    job: Callable[..., Sequence[Any]], request: Request, wanted: Wanted
) -> tuple[Any, ...]:
    Z = request.rows1
    execute.choose(TORCH, Z, request.backend)  # warns, or refuses "native"
    if not has_float64(Z):
        # The precision contract needs float64, so such a device borrows the host's.
        request = Request._make(x.cpu() if isinstance(x, Tensor) else x for x in request)
    with torch._C._DisableAutocast():
        result = job(TORCH, request._replace(backend="reference"), wanted)
    return tuple(None if x is None else TORCH.empty(x.shape, Z).copy_(x) for x in result)


def local(library: Library, request: Request, wanted: Wanted) -> Result:
    """The job for rows that are all in this process."""
    if request.term_weights is not None:
        request = request._replace(term_weights=request.term_weights.double().contiguous())
    return operators.run(library, request, wanted)


def compute(*arguments: Any) -> tuple[Any, ...]:
    return run(local, *unflatten(arguments))


def allocate(*arguments: Any) -> tuple[Any, ...]:
    shapes = operators.result_shapes(*unflatten(arguments))
    return tuple(None if shape is None else TORCH.empty(shape, arguments[0]) for shape in shapes)
