"""The losses of `ctrlfast.torch`, as functions."""

from typing import Any

from ctrlfast._arrays import Array
from ctrlfast._arrays.jax import JAX
from ctrlfast._rates import losses


def mcr2_loss(
    Z: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    membership: Array | None = None,
    expansion_weight: float = 1.0,
    expansion_scale: float = 1.0,
    compression_weight: float = 1.0,
    return_parts: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """-R(Z) + Σⱼ πⱼ R(Zⱼ). Arguments and parts are those of `ctrlfast.torch.MCR2Loss`."""
    options = losses.Options(eps_sq, n_classes, precision, backend, return_parts)
    weights = expansion_weight, expansion_scale, compression_weight
    return losses.mcr2(JAX, Z, y, membership, *weights, options)


def total_coding_rate_loss(
    Z: Array,
    *,
    eps_sq: float | Array,
    weight: float = 1.0,
    balance: bool = False,
    return_parts: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """-R(Z). Arguments and parts are those of `ctrlfast.torch.TotalCodingRateLoss`."""
    options = losses.Options(eps_sq, None, precision, backend, return_parts)
    return losses.total_coding_rate(JAX, JAX.floats(Z, "Z"), weight, balance, options)


def ctrl_loss(
    Z: Array,
    Z_hat: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    reduction_weight: float = 1.0,
    reduction_hat_weight: float = 1.0,
    distance_weight: float = 1.0,
    return_parts: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """-(ΔR(Z) + ΔR(Ẑ) + Σⱼ distance(Zⱼ, Ẑⱼ)), as in `ctrlfast.torch.CTRLLoss`."""
    options = losses.Options(eps_sq, n_classes, precision, backend, return_parts)
    weights = reduction_weight, reduction_hat_weight, distance_weight
    return losses.ctrl(JAX, Z, Z_hat, y, *weights, options)
