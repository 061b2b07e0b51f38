"""What the PyTorch and JAX operators share.

Each framework gets one operator. It serves `factors` too, as a request with no terms whose first
rows are the matrices: the value and the gradient then have the shapes that they have for a rate.
"""

from typing import Any

from ctrlfast._arrays import Array, Library
from ctrlfast._rates import execute
from ctrlfast._rates.terms import Request, Result, Terms, Wanted

MATRICES = Terms()

NO_SECOND_DERIVATIVE = (
    "ctrlfast has no second derivatives: its gradients cannot be differentiated again. Detach the "
    "gradient, or write this term with the library's own logdet."
)


def factors(
    library: Library,
    A: Array,
    eps_sq: Array | float | None,
    precision: str,
    backend: str,
    with_gradient: bool,
) -> tuple[Array, Array | None]:
    """`execute.factors`, through the library's operator where it has one."""
    operator = library.operator()
    if operator is None:
        return execute.factors(library, A, eps_sq, precision, backend, with_gradient)
    request = Request(MATRICES, A, None, None, None, None, 1, eps_sq, precision, backend)
    result = operator.rates(library, request, Wanted(gradient1=with_gradient))
    return result.total, result.gradient1


def run(library: Library, request: Request, wanted: Wanted) -> Result:
    if request.terms != MATRICES:
        return execute.rates(library, request, wanted)
    value, gradient = execute.factors(
        library, request.rows1, request.eps_sq, request.precision, request.backend, wanted.gradient1
    )
    return Result(value, None, gradient, None, None)


def result_shapes(request: Request, wanted: Wanted) -> list[Any]:
    """The shape of each field of the `Result`, or None for one that is left out."""
    batch = tuple(request.rows1.shape[:-2])
    inputs: Any = request.rows1, request.rows2, request.membership
    return [
        batch,
        (*batch, request.terms.size(request.n_classes)) if wanted.values else None,
        *(x.shape if keep else None for x, keep in zip(inputs, wanted[1:], strict=True)),
    ]
