"""The losses as weighted terms, and their parts as sums of the terms' values.

`values` is (..., terms), and `shares` is (..., k): each class's part πⱼ of the rows. Where two
inputs have masks, `shares` is (..., 2k): the classes of each, over the rows of the first.
"""

import math
import numbers
from typing import Any

from ctrlfast._arrays import Array, Library
from ctrlfast._arrays.base import Shape
from ctrlfast._rates.derivatives import Operations, classes_of
from ctrlfast._rates.rows import count_kept, kept
from ctrlfast._rates.terms import Family, Request, Terms, closed_loop

# In place of a sum of shares that is 0, whose rates are 0 too. One row's share is far larger.
_TINY = 1e-30


def mean_factor(shape: Shape, balance: bool) -> float | None:
    """What makes the sum over the batch the loss, if that is a plain number for rows of this shape.

    As a factor of the terms' weights it spares the backward pass a sweep over the gradient.
    """
    if len(shape) < 2 or type(size := math.prod(shape)) is not int or not size:
        return None
    *batch, n, d = shape
    return (1 / n + 1 / d if balance else 1) / math.prod(batch)


def mean_loss(total: Array, factor: float | None, balance: tuple[Any, int] | None) -> Array:
    """The loss from each entry's total, whose weights hold `factor`. `balance` is n and d."""
    if factor is None and balance is not None:
        total = total * (1 / balance[0] + 1 / balance[1])
    return total if not total.ndim else total.mean() if factor is None else total.sum()


def class_shares(library: Library, ops: Operations, request: Request) -> tuple[Any, Any]:
    """The `shares` of a checked request, and its `count_rows`."""
    Z, k, soft = request.rows1, request.n_classes, request.membership
    if soft is None:
        sources = request.sources()[: 1 + request.has_mask()]
        sizes = [ops.class_sizes(classes_of(ops, x, k), k) for x in sources]
    else:
        weights = kept(ops.xp, ops.constant(soft), request.mask1)
        sizes = [weights.sum(-2, dtype=library.result_dtype(Z))]
    n = count_rows(library, request)
    return as_shares(library, request, sizes, n), n


def count_rows(library: Library, request: Request) -> Any:
    """The first input's number of rows: a number, or with a mask an array that is at least 1."""
    Z, mask = request.rows1, request.mask1
    if mask is None:
        return Z.shape[-2]
    counts = library.cast(count_kept(Z, mask), library.result_dtype(Z))
    return library.xp.broadcast_to(counts, Z.shape[:-2])


def as_shares(library: Library, request: Request, sizes: list[Array], n: Any) -> Array:
    """The `shares`, from each input's class sizes and the first one's number of rows."""
    xp, Z = library.xp, request.rows1
    shape, dtype = (*Z.shape[:-2], request.n_classes), library.result_dtype(Z)
    sizes = [xp.broadcast_to(library.cast(x, dtype), shape) for x in sizes]
    joined = xp.concatenate(sizes, axis=-1) if sizes[1:] and request.has_mask() else sizes[0]
    return joined / (n if request.mask1 is None else n[..., None])


def _weight(weight: float, name: str, positive: bool = False) -> float:
    if type(weight) is not float and not isinstance(weight, numbers.Real):
        raise TypeError(f"{name} must be a plain number, not a {type(weight).__name__}")
    number = float(weight)
    if not (0 if positive else -math.inf) < number < math.inf:
        raise ValueError(f"{name} must be {'positive and ' * positive}finite, not {weight}")
    return number


def mcr2_terms(
    expansion_weight: float, compression_weight: float, expansion_scale: float = 1.0
) -> Terms:
    return Terms(
        pooled1=Family(
            -_weight(expansion_weight, "expansion_weight"),
            alpha_scale=_weight(expansion_scale, "expansion_scale", positive=True),
        ),
        within1=Family(per_source=_weight(compression_weight, "compression_weight")),
    )


def mcr2_parts(values: Array, shares: Array) -> dict[str, Array]:
    within = values[..., 1:]
    return {"rate": values[..., 0], "class_rates": within, "compression": (shares * within).sum(-1)}


def total_coding_rate_terms(weight: float) -> Terms:
    return Terms(pooled1=Family(-_weight(weight, "weight")))


def ctrl_terms(
    reduction_weight: float, reduction_hat_weight: float, distance_weight: float
) -> Terms:
    first = _weight(reduction_weight, "reduction_weight")
    second = _weight(reduction_hat_weight, "reduction_hat_weight")
    distance = _weight(distance_weight, "distance_weight")
    return closed_loop(-first, -second, -distance)


def ctrl_parts(values: Array, shares: Array) -> dict[str, Array]:
    k = (values.shape[-1] - 2) // 3
    within, within_hat, joint = (values[..., 2 + i * k : 2 + (i + 1) * k] for i in range(3))
    own, hat = shares[..., :k], shares[..., shares.shape[-1] - k :]
    apart = (own * within + hat * within_hat) / (own + hat).clip(_TINY)
    return {
        "rate": values[..., 0],
        "rate_hat": values[..., 1],
        "class_rates": within,
        "class_rates_hat": within_hat,
        "reduction": values[..., 0] - (own * within).sum(-1),
        "reduction_hat": values[..., 1] - (hat * within_hat).sum(-1) / hat.sum(-1).clip(_TINY),
        "distance": (joint - apart).sum(-1),
    }
