"""The losses of `ctrlfast.torch`, as functions."""

from typing import Any

from ctrlfast._arrays import Array
from ctrlfast._arrays.jax import JAX
from ctrlfast._rates import checks, losses
from ctrlfast._rates.jax import operator
from ctrlfast._rates.terms import Request, Wanted


def _evaluate(request: Request, with_parts: bool) -> tuple[Array, Array, Array]:
    """The mean loss and, for the parts, the terms' values and the classes' shares."""
    request = checks.check(JAX, request)
    result = operator.rates(request, Wanted(values=with_parts))
    shares = operator.class_sizes(request) / request.rows1.shape[-2] if with_parts else None
    return result.total.mean() if result.total.ndim else result.total, result.values, shares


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
    checks.require_classes(y, membership)
    terms = losses.mcr2_terms(expansion_weight, expansion_scale, compression_weight)
    request = Request(
        terms=terms,
        rows1=Z,
        labels1=y,
        membership=membership,
        n_classes=n_classes,
        eps_sq=eps_sq,
        precision=precision,
        backend=backend,
    )
    loss, values, shares = _evaluate(request, return_parts)
    return (loss, losses.mcr2_parts(values, shares)) if return_parts else loss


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
    terms, Z = losses.total_coding_rate_terms(weight), JAX.floats(Z, "Z")
    request = Request(terms=terms, rows1=Z, eps_sq=eps_sq, precision=precision, backend=backend)
    loss, values, _ = _evaluate(request, return_parts)
    if balance:
        loss = loss * (1 / Z.shape[-2] + 1 / Z.shape[-1])
    return (loss, {"rate": values[..., 0]}) if return_parts else loss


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
    checks.require_pairs(JAX, Z, Z_hat, y)
    terms = losses.ctrl_terms(reduction_weight, reduction_hat_weight, distance_weight)
    request = Request(
        terms=terms,
        rows1=Z,
        rows2=Z_hat,
        labels1=y,
        labels2=y,
        n_classes=n_classes,
        eps_sq=eps_sq,
        precision=precision,
        backend=backend,
    )
    loss, values, shares = _evaluate(request, return_parts)
    return (loss, losses.ctrl_parts(values, shares)) if return_parts else loss
