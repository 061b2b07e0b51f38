"""Whether data and settings meet the conditions of the paper's theorems."""

from typing import Any, NamedTuple

import numpy as np

from ctrlfast.metrics._geometry import Directions

_STRAY_ENERGY = 1e-6
_LEAST_INDEPENDENCE = 1e-4
_CONSISTENCY_SPREAD = 0.05


class Assumption(NamedTuple):
    """One condition of the paper's theorems.

    Parameters
    ----------
    name : str
        Its number in the paper, and what it asks.
    holds : bool
        Whether the data and the settings meet it.
    detail : str
        The figures that decide it.
    """

    name: str
    holds: bool
    detail: str


def check(
    model: Any, data: list[Directions], ranks: np.ndarray | None, sizes: np.ndarray, d: int
) -> list[Assumption]:
    """Assumption 3 for CTRL-MSP, 15 for CTRL-SSP and 6.3 for CTRL-SG. Other models have none.

    `ranks` are those that the model found for the classes of `data`, if it has met them all.
    """
    if ranks is None:
        between_networks = hasattr(model, "decoder_steps") and not hasattr(model, "ranks_")
        return _constant_consistency(model) if between_networks else []
    n_features = data[0].vectors.shape[1]
    if not hasattr(model, "classes_"):
        return [
            _on_subspaces("15.1", data, ranks, n_features),
            _large_enough("15.2", ranks, min(n_features, d)),
        ]
    eps_sq = float(getattr(model, "eps_sq", 1.0))
    limit = np.min(np.sqrt(sizes / sizes.sum()) * d / np.maximum(ranks, 1))
    return [
        Assumption("3.1 multiple classes", len(ranks) > 1, f"{len(ranks)} classes"),
        _on_subspaces("3.2", data, ranks, n_features),
        _large_enough("3.3", ranks, min(n_features, d)),
        _independent(data, ranks, n_features),
        Assumption(
            "3.5 high precision", bool(eps_sq <= limit), f"eps_sq = {eps_sq:g}, limit {limit:.3g}"
        ),
    ]


def _constant_consistency(model: Any) -> list[Assumption]:
    """Over the second half of the game, C varies little beside Q."""
    history = {k: v[getattr(model, "warmup_steps_", 0) :] for k, v in model.history_.items()}
    if min(len(history.get(name, ())) for name in "QC") < 4:
        return []
    Q, C = (np.asarray(history[name])[len(history[name]) // 2 :] for name in "QC")
    holds = bool(C.std() <= _CONSISTENCY_SPREAD * abs(Q).mean())
    detail = f"C = {C.mean():.3g} +/- {C.std():.2g} in the second half, Q = {Q.mean():.3g}"
    return [Assumption("6.3 constant consistency", holds, detail)]


def _on_subspaces(
    number: str, data: list[Directions], ranks: np.ndarray, n_features: int
) -> Assumption:
    name = f"{number} data on subspaces"
    if any(rank >= n_features or rank > len(c.values) for c, rank in zip(data, ranks, strict=True)):
        return Assumption(name, False, f"a class of rank {ranks.max()} shows no subspace here")
    stray = max(
        max(0.0, 1 - np.sum(c.values[:rank] ** 2) / c.energy) if c.energy else 0.0
        for c, rank in zip(data, ranks, strict=True)
    )
    return Assumption(
        name, bool(stray <= _STRAY_ENERGY), f"{stray:.2g} of the energy lies off them"
    )


def _large_enough(number: str, ranks: np.ndarray, room: int) -> Assumption:
    detail = f"total rank {ranks.sum()}, min(D, d) = {room}"
    return Assumption(f"{number} room for the ranks", bool(ranks.sum() <= room), detail)


def _independent(data: list[Directions], ranks: np.ndarray, n_features: int) -> Assumption:
    name = "3.4 independent subspaces"
    if ranks.sum() > n_features:
        return Assumption(name, False, f"total rank {ranks.sum()}, D = {n_features}")
    bases = np.vstack([c.vectors[:rank] for c, rank in zip(data, ranks, strict=True)])
    least = np.sqrt(max(0.0, np.linalg.eigvalsh(bases @ bases.T).min(initial=1)))
    detail = f"least singular value of the joined bases {least:.2g}"
    return Assumption(name, bool(least > _LEAST_INDEPENDENCE), detail)
