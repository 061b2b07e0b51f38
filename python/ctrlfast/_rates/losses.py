"""The losses as weighted terms, and their parts as sums of the terms' values."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from ctrlfast._arrays import Array, Library
from ctrlfast._rates import checks
from ctrlfast._rates.terms import Family, Request, Terms, Wanted

Parts = dict[str, Array]


class Evaluation(NamedTuple):
    """A loss for each batch entry. `values` and `shares` may be None if no parts were asked for."""

    total: Array  # (...), differentiable
    n_rows: Array | int
    values: Array  # (..., terms)
    shares: Array  # (..., k): πⱼ


class Scope(NamedTuple):
    """Whose rows make up the batch."""

    evaluate: Callable[[Library, Request, bool], Evaluation]
    may_be_empty: bool = False


def _evaluate_here(library: Library, request: Request, with_parts: bool) -> Evaluation:
    operator: Any = library.operator()
    result = operator.rates(library, request, Wanted(values=with_parts))
    n_rows = request.rows1.shape[-2]
    shares = operator.class_sizes(request) / n_rows if with_parts else None
    return Evaluation(result.total, n_rows, result.values, shares)


THIS_PROCESS = Scope(_evaluate_here)


class Options(NamedTuple):
    """What every loss takes, beside its arrays and its weights."""

    eps_sq: Array | float
    n_classes: int | None
    precision: str
    backend: str
    return_parts: bool
    scope: Scope = THIS_PROCESS


def check_weight(weight: Any, name: str, positive: bool = False) -> float:
    if type(weight) is not float and not isinstance(weight, numbers.Real):
        raise TypeError(f"{name} must be a plain number, not a {type(weight).__name__}")
    number = float(weight)
    if not (0 if positive else -math.inf) < number < math.inf:
        raise ValueError(f"{name} must be {'positive and ' * positive}finite, not {weight}")
    return number


def _evaluate(
    library: Library, terms: Terms, options: Options, Z: Any, Z_hat: Any, y: Any, membership: Any
) -> Evaluation:
    names = ("Z", "Z_hat" if terms.joint.alpha_scale else "", "y", "y")
    request = checks.check_request(
        library, terms, names, Z, Z_hat, y, None, membership, options.n_classes, options.eps_sq,
        options.precision, options.backend, options.scope.may_be_empty,
    )  # fmt: skip
    return options.scope.evaluate(library, request, options.return_parts)


def _mean(total: Array) -> Array:
    return total.mean() if total.ndim else total


def mcr2(
    library: Library,
    Z: Any,
    y: Any,
    membership: Any,
    expansion_weight: float,
    expansion_scale: float,
    compression_weight: float,
    options: Options,
) -> Any:
    checks.require_classes(y, membership)
    terms = Terms(
        pooled1=Family(
            -check_weight(expansion_weight, "expansion_weight"),
            alpha_scale=check_weight(expansion_scale, "expansion_scale", positive=True),
        ),
        within1=Family(per_source=check_weight(compression_weight, "compression_weight")),
    )
    total, _, values, shares = _evaluate(library, terms, options, Z, None, y, membership)
    if not options.return_parts:
        return _mean(total)
    within = values[..., 1:]
    parts = {
        "rate": values[..., 0],
        "class_rates": within,
        "compression": (shares * within).sum(-1),
    }
    return _mean(total), parts


def total_coding_rate(
    library: Library, Z: Any, weight: float, balance: bool, options: Options
) -> Any:
    terms = Terms(pooled1=Family(-check_weight(weight, "weight")))
    total, n, values, _ = _evaluate(library, terms, options, Z, None, None, None)
    loss = _mean(total) * (1 / n + 1 / Z.shape[-1]) if balance else _mean(total)
    return (loss, {"rate": values[..., 0]}) if options.return_parts else loss


def ctrl(
    library: Library,
    Z: Any,
    Z_hat: Any,
    y: Any,
    reduction_weight: float,
    reduction_hat_weight: float,
    distance_weight: float,
    options: Options,
) -> Any:
    first = check_weight(reduction_weight, "reduction_weight")
    second = check_weight(reduction_hat_weight, "reduction_hat_weight")
    distance = check_weight(distance_weight, "distance_weight")
    terms = Terms(
        pooled1=Family(-first),
        pooled2=Family(-second),
        within1=Family(per_source=first, per_pair=distance),
        within2=Family(per_source=second, per_pair=distance),
        joint=Family(-distance),
    )
    if y is None and getattr(Z, "shape", None) != getattr(Z_hat, "shape", None):
        raise ValueError("Z and Z_hat must be arrays of one shape; otherwise use rate_distance")
    total, _, values, shares = _evaluate(library, terms, options, Z, Z_hat, y, None)
    if not options.return_parts:
        return _mean(total)
    k = shares.shape[-1]
    within, within_hat, joint = (values[..., 2 + i * k : 2 + (i + 1) * k] for i in range(3))
    return _mean(total), {
        "rate": values[..., 0],
        "rate_hat": values[..., 1],
        "class_rates": within,
        "class_rates_hat": within_hat,
        "reduction": values[..., 0] - (shares * within).sum(-1),
        "reduction_hat": values[..., 1] - (shares * within_hat).sum(-1),
        "distance": (joint - (within + within_hat) / 2).sum(-1),
    }
