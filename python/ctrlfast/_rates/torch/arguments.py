"""A request as the flat arguments that registered operators and `autograd.Function` need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._rates import checks
from ctrlfast._rates.terms import ARRAYS, Family, Request, Terms, Wanted

Tensors = Sequence[Tensor | None]

# Programs saved by `torch.export` hold calls in this form, so it may only gain defaults.
SCHEMA = (
    "Tensor rows1, Tensor? rows2, Tensor? membership, Tensor? labels1, Tensor? labels2, "
    "Tensor? term_weights, Tensor? eps_tensor, float? eps_number, float[] terms, "
    "SymInt n_classes, str precision, str backend, int[] wanted"
)
COUNT = SCHEMA.count(",") + 1

# In those of release 0.1, a request with no terms stands for `logdet` or `rate_from_moment`.
MATRICES = Terms()

FUNCTIONS: dict[str, type[torch.autograd.Function]] = {}


def split_eps_sq(eps_sq: Tensor | float | None) -> tuple[Tensor | None, float | None]:
    return (eps_sq, None) if isinstance(eps_sq, Tensor) else (None, eps_sq)


def flatten(request: Request[Tensor], wanted: Wanted) -> tuple[Any, ...]:
    """A call in the order of `SCHEMA`."""
    return (
        *[getattr(request, name) for name in ARRAYS[:-1]],
        *split_eps_sq(request.eps_sq),
        [number for family in request.terms for number in family],
        request.n_classes,
        request.precision,
        request.backend,
        [int(keep) for keep in wanted],
    )


def unflatten(arguments: Sequence[Any]) -> tuple[Request[Tensor], Wanted]:
    """The call that `arguments` start with."""
    arrays = dict(zip(ARRAYS, arguments, strict=False))
    eps_number, numbers, k, precision, backend, wanted = arguments[len(ARRAYS) : COUNT]
    if eps_number is not None:
        arrays["eps_sq"] = eps_number
    width = len(Family._fields)
    terms = Terms(*(Family(*numbers[at : at + width]) for at in range(0, len(numbers), width)))
    request = Request(terms=terms, **arrays, n_classes=k, precision=precision, backend=backend)
    return request, Wanted(*map(bool, wanted))


def each(request: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A named tuple with each of its tensors changed."""
    return type(request)(*[change(x) if isinstance(x, Tensor) else x for x in request])


def over_axis(
    function: type[torch.autograd.Function],
    size: int,
    axes: Sequence[Any],
    arguments: Sequence[Any],
    eps_sq: int = ARRAYS.index("eps_sq"),
    labels: Sequence[int] = (ARRAYS.index("labels1"), ARRAYS.index("labels2")),
) -> tuple[Tensors, Sequence[int | None]]:
    """The rule for vmap: the mapped axis becomes the first batch axis.

    `eps_sq` and `labels` say where those are among the arguments.
    """
    mapped = list(arguments)
    places = [i for i, x in enumerate(arguments) if isinstance(x, Tensor)]
    for i in places:
        x = arguments[i]
        mapped[i] = x.expand(size, *x.shape) if axes[i] is None else x.movedim(axes[i], 0)
    if axes[eps_sq] is not None or mapped[0].ndim > checks.MAX_BATCH_AXES + 2:
        entries = ([x[j] if i in places else x for i, x in enumerate(mapped)] for j in range(size))
        results = zip(*(function.apply(*entry) for entry in entries), strict=True)
        outputs = tuple(None if x[0] is None else torch.stack(x) for x in results)
    else:
        mapped[eps_sq] = arguments[eps_sq]
        for i in labels:
            while mapped[i] is not None and mapped[i].ndim < mapped[0].ndim - 1:
                mapped[i] = mapped[i][:, None]
        outputs = function.apply(*mapped)
    return outputs, tuple(None if x is None else 0 for x in outputs)
