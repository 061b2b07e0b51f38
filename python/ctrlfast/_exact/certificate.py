"""An upper bound on Q, which an encoder meets exactly when it is an equilibrium.

By inequality (1) of Pai et al., Q ≤ Σ_j max Σ_p h_j(t_p), with
h_j(t) = ½[log(1 + t) - π_j log(1 + t/π_j)], over at most d_j values t_p ≥ 0 that sum to π_j d/ε².
The maximum spreads that sum evenly over some number of directions, which we enumerate.
"""

import numpy as np


def class_bounds(share: float | np.ndarray, used: np.ndarray, alpha: float) -> np.ndarray:
    """A class's part of Q when it fills `used` directions of its own evenly. α is d/ε²."""
    t = share * alpha / np.maximum(used, 1)
    return used * (np.log1p(t) - share * np.log1p(t / share)) / 2


def best_ranks(
    shares: np.ndarray, ranks: np.ndarray, d: int, eps_sq: float
) -> tuple[np.ndarray, float]:
    """The number of directions that each class keeps at the bound, and the bound."""
    used = np.minimum(np.arange(ranks.max() + 1), ranks[:, None])
    bounds = class_bounds(shares[:, None], used, d / eps_sq)
    return bounds.argmax(axis=1), float(bounds.max(axis=1).sum())


def injective_eps_sq(shares: np.ndarray, ranks: np.ndarray, d: int, eps_sq: float) -> float:
    """A round ε² below `eps_sq` at which no class drops a direction."""
    while (best_ranks(shares, ranks, d, eps_sq)[0] < ranks).any():
        eps_sq = float(f"{0.9 * eps_sq:.2g}")
    return eps_sq
