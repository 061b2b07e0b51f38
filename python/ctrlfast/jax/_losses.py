"""The losses of `ctrlfast.torch`, as functions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ctrlfast._arrays import Array
from ctrlfast._arrays.jax import JAX, is_concrete
from ctrlfast._rates import checks, losses
from ctrlfast._rates.jax import operator
from ctrlfast._rates.jax.primitive import unsharded
from ctrlfast._rates.jax.rules import OPERATIONS
from ctrlfast._rates.terms import BY_ROW, Request, Result, Terms, Wanted

# Weights are compiled into a program, which JAX keeps. Outside jit only so many sets of them get
# one, since they may follow a schedule.
_MOST_PROGRAMS = 16
_have_programs: set[Terms] = set()


def _gets_a_program(terms: Terms) -> bool:
    if len(_have_programs) < _MOST_PROGRAMS:
        _have_programs.add(terms)
    # Under jit even a new constant is traced.
    return terms in _have_programs or not is_concrete(jnp.zeros(()))


def _evaluate(
    request: Request, build: Callable, weights: Sequence, with_parts: bool, balance: bool = False
) -> tuple[Array, Any, Any]:
    """The mean loss and, for the parts, the terms' values and the classes' shares.

    The request's terms are those of `build(*weights)`, with any scale of α in the first.
    """
    request = checks.check(JAX, request)
    terms, Z = request.terms, request.rows1
    factor = None if balance and request.has_mask() else losses.mean_factor(Z.shape, balance)

    def rates(terms: Terms, eps_sq: Any = request.eps_sq) -> Result:
        own = request._replace(terms=terms.times(factor or 1), eps_sq=eps_sq)
        return operator.checked_rates(own, Wanted(values=with_parts))

    if _gets_a_program(terms):
        total, values, *_ = rates(terms)
    else:
        # The loss is linear in its weights, so a call for each of them serves all of their values.
        first, *others = (build(*unit) for unit in np.eye(len(weights)))
        results = [rates(first, request.eps_sq / terms.pooled1.alpha_scale), *map(rates, others)]
        total = sum(x.total * float(w) for x, w in zip(results, weights, strict=True))
        found: Any = [x.values for x in results]
        values = (
            jnp.concatenate([found[0][..., :1], found[-1][..., 1:]], -1) if with_parts else None
        )
    if with_parts or balance:
        request = request.changed((*BY_ROW, "membership"), unsharded)
    shares = losses.class_shares(JAX, OPERATIONS, request)[0] if with_parts else None
    sizes = (losses.count_rows(JAX, request), Z.shape[-1]) if balance else None
    return losses.mean_loss(total, factor, sizes), values, shares


def mcr2_loss(
    Z: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    membership: Array | None = None,
    mask: Array | None = None,
    normalize: bool = False,
    expansion_weight: float = 1.0,
    expansion_scale: float = 1.0,
    compression_weight: float = 1.0,
    return_parts: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """Maximal coding rate reduction, to be minimised: -R(Z) + Σⱼ πⱼ R(Zⱼ) by default.

    Parameters
    ----------
    Z, y, eps_sq, n_classes, membership, mask, normalize, precision, backend
        As in ``ctrlfast.rate_reduction``.
    expansion_weight, expansion_scale, compression_weight : float, default=1.0
        Plain numbers, as in ``ctrlfast.torch.MCR2Loss``.
    return_parts : bool, default=False
        Also return the parts of the loss.

    Returns
    -------
    loss : array of shape ()
        The mean over the leading axes of ``Z``.
    parts : dict
        Only with ``return_parts``: "rate", "class_rates" and "compression", as constants.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> from ctrlfast.jax import mcr2_loss
    >>> Z = jnp.array([[2.0, 0.0], [0.0, 5.0]])
    >>> print(f"{mcr2_loss(Z, jnp.array([0, 1]), eps_sq=0.5, normalize=True):.4f}")
    -0.2939
    """
    weights = expansion_weight, compression_weight
    terms = losses.mcr2_terms(*weights, expansion_scale)
    settings = n_classes, eps_sq, precision, backend, normalize
    request = checks.one_input(terms, Z, y, membership, mask, *settings)
    loss, values, shares = _evaluate(request, losses.mcr2_terms, weights, return_parts)
    return (loss, losses.mcr2_parts(values, shares)) if return_parts else loss


def total_coding_rate_loss(
    Z: Array,
    *,
    eps_sq: float | Array,
    mask: Array | None = None,
    normalize: bool = False,
    weight: float = 1.0,
    balance: bool = False,
    return_parts: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """-R(Z), which keeps features from collapsing.

    Parameters
    ----------
    Z, eps_sq, mask, normalize, precision, backend
        As in ``ctrlfast.coding_rate``.
    weight : float, default=1.0
        A plain number that multiplies the loss.
    balance : bool, default=False
        Also multiply each entry's rate by (d + n)/(dn), where n counts the rows that are not
        masked.
    return_parts : bool, default=False
        Also return the parts of the loss.

    Returns
    -------
    loss : array of shape ()
        The mean over the leading axes of ``Z``.
    parts : dict
        Only with ``return_parts``. The one part is "rate".

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> from ctrlfast.jax import total_coding_rate_loss
    >>> print(f"{total_coding_rate_loss(jnp.eye(2), eps_sq=0.5):.4f}")
    -1.0986
    """
    build = losses.total_coding_rate_terms
    settings = 1, eps_sq, precision, backend, normalize
    request = checks.one_input(build(weight), Z, None, None, mask, *settings)
    loss, values, _ = _evaluate(request, build, [weight], return_parts, balance)
    return (loss, {"rate": values[..., 0]}) if return_parts else loss


def ctrl_loss(
    Z: Array,
    Z_hat: Array,
    y: Array | None = None,
    *,
    eps_sq: float | Array,
    n_classes: int | None = None,
    mask: Array | bool | None = None,
    mask_hat: Array | bool | None = None,
    normalize: bool = False,
    reduction_weight: float = 1.0,
    reduction_hat_weight: float = 1.0,
    distance_weight: float = 1.0,
    return_parts: bool = False,
    precision: str = "auto",
    backend: str = "auto",
) -> Any:
    """The encoder's loss in closed-loop transcription: -(ΔR(Z) + ΔR(Ẑ) + Σⱼ distance(Zⱼ, Ẑⱼ)).

    Parameters
    ----------
    Z, Z_hat, y, eps_sq, n_classes, mask, mask_hat, normalize, precision, backend
        As in ``ctrlfast.ctrl_objective``. Without ``y`` all rows are of one class, and only the
        distance remains.
    reduction_weight, reduction_hat_weight, distance_weight : float, default=1.0
        Plain numbers, as in ``ctrlfast.torch.CTRLLoss``.
    return_parts : bool, default=False
        Also return the parts of the loss.

    Returns
    -------
    loss : array of shape ()
        The mean over the leading axes of ``Z``.
    parts : dict
        Only with ``return_parts``. They are "rate", "class_rates" and "reduction", the same three
        ending in "_hat", and "distance", as constants.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> from ctrlfast.jax import ctrl_loss
    >>> print(f"{ctrl_loss(jnp.eye(2), jnp.eye(2), jnp.array([0, 1]), eps_sq=0.5):.4f}")
    -0.5878
    """
    checks.require_pairs(JAX, Z, Z_hat, y)
    weights = reduction_weight, reduction_hat_weight, distance_weight
    terms = losses.ctrl_terms(*weights)
    settings = n_classes, eps_sq, precision, backend, normalize
    request = checks.two_inputs(terms, (Z, Z_hat), (y, y), (mask, mask_hat), *settings)
    loss, values, shares = _evaluate(request, losses.ctrl_terms, weights, return_parts)
    return (loss, losses.ctrl_parts(values, shares)) if return_parts else loss
