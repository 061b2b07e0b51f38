"""An upper bound on Q, which an encoder meets exactly when it is an equilibrium.

By inequality (1) of Pai et al., Q ≤ Σ_j max Σ_p h_j(t_p), with
h_j(t) = ½[log(1 + t) - π_j log(1 + t/π_j)], over at most d_j values t_p ≥ 0 that sum to π_j d/ε².
The maximum spreads that sum evenly over some number of directions, which we enumerate.
"""

import numpy as np

from ctrlfast._arrays import Array, namespace
from ctrlfast._rates.api import rate_from_moment


def class_bounds(share: float, rank: int, d: int, eps_sq: float) -> np.ndarray:
    """A class's part of Q when it fills 0, 1, …, `rank` directions of its own evenly."""
    used = np.arange(1, rank + 1)
    t = share * d / eps_sq / used
    return np.append(0.0, used * (np.log1p(t) - share * np.log1p(t / share)) / 2)


def best_ranks(
    shares: np.ndarray, ranks: np.ndarray, d: int, eps_sq: float
) -> tuple[np.ndarray, float]:
    """The number of directions that each class keeps at the bound, and the bound."""
    bounds = [class_bounds(*pair, d, eps_sq) for pair in zip(shares, ranks, strict=True)]
    return np.array([b.argmax() for b in bounds]), float(sum(b.max() for b in bounds))


def injective_eps_sq(shares: np.ndarray, ranks: np.ndarray, d: int, eps_sq: float) -> float:
    """A round ε² below `eps_sq` at which no class drops a direction."""
    while (best_ranks(shares, ranks, d, eps_sq)[0] < ranks).any():
        eps_sq = float(f"{0.9 * eps_sq:.2g}")
    return eps_sq


def quality(
    moments: Array, shares: Array, d: int, eps_sq: float, backend: str
) -> tuple[float, Array]:
    """Q from the class moments (k, m, m) of the codes, and its gradient in them.

    The codes have `d` coordinates, of which the last d - m are zero.
    """
    xp = namespace(moments)
    weights = shares[:, None, None]
    pooled = (weights * moments).sum(axis=0, keepdims=True)
    rates, slopes = rate_from_moment(
        xp.concatenate([pooled, moments]),
        eps_sq=eps_sq * moments.shape[-1] / d,
        return_grad=True,
        backend=backend,
    )
    return float(rates[0] - shares @ rates[1:]), weights * (slopes[0] - slopes[1:])


def quality_of_factors(factors: Array, shares: Array, d: int, eps_sq: float, backend: str) -> float:
    """Q where class j's moment is L_jᵀL_j, for factors L (k, r, m). No (k, m, m) array is made."""
    xp = namespace(factors)
    scaled = (factors * xp.sqrt(shares)[:, None, None]).reshape(-1, factors.shape[2])
    pooled, own = (
        rate_from_moment(grams, eps_sq=eps_sq * grams.shape[-1] / d, backend=backend)
        for grams in (scaled.T @ scaled, factors @ factors.transpose(0, 2, 1))
    )
    return float(pooled - shares @ own)


def budgets(moments: Array) -> Array:
    """‖X_j Fᵀ‖²/n_j for each class. An encoder is feasible where none exceeds 1."""
    return moments.trace(axis1=1, axis2=2)
