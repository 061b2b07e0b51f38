"""The losses as weighted terms, and their parts as sums of the terms' values.

`values` is (..., terms), and `shares` is (..., k): each class's part πⱼ of the rows.
"""

import math
import numbers

from ctrlfast._arrays import Array
from ctrlfast._rates.terms import Family, Terms


def _weight(weight: float, name: str, positive: bool = False) -> float:
    if type(weight) is not float and not isinstance(weight, numbers.Real):
        raise TypeError(f"{name} must be a plain number, not a {type(weight).__name__}")
    number = float(weight)
    if not (0 if positive else -math.inf) < number < math.inf:
        raise ValueError(f"{name} must be {'positive and ' * positive}finite, not {weight}")
    return number


def mcr2_terms(expansion_weight: float, expansion_scale: float, compression_weight: float) -> Terms:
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
    return Terms(
        pooled1=Family(-first),
        pooled2=Family(-second),
        within1=Family(per_source=first, per_pair=distance),
        within2=Family(per_source=second, per_pair=distance),
        joint=Family(-distance),
    )


def ctrl_parts(values: Array, shares: Array) -> dict[str, Array]:
    k = shares.shape[-1]
    within, within_hat, joint = (values[..., 2 + i * k : 2 + (i + 1) * k] for i in range(3))
    return {
        "rate": values[..., 0],
        "rate_hat": values[..., 1],
        "class_rates": within,
        "class_rates_hat": within_hat,
        "reduction": values[..., 0] - (shares * within).sum(-1),
        "reduction_hat": values[..., 1] - (shares * within_hat).sum(-1),
        "distance": (joint - (within + within_hat) / 2).sum(-1),
    }
