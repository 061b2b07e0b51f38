"""Tracks of points on bodies that move before a camera, as in motion segmentation."""

import numpy as np
from scipy.spatial.transform import Rotation


def tracks(seed, sizes, frames=25, drift=0.0):
    """A row of pixel positions for each point, and its body. The points lie in patches."""
    rng, rows = np.random.default_rng(seed), []
    times = np.linspace(0, 1, frames)[:, None] ** np.arange(1, 4)
    for size in sizes:
        patches = rng.normal(0, 0.6, (3, 3))
        points = patches[np.arange(size) % 3] + rng.normal(size=(size, 3)) * [0.4, 0.4, 0.1]
        turns = Rotation.from_rotvec(times @ rng.normal(0, 0.1, (3, 3))).as_matrix()
        moved = np.einsum("fij,nj->nfi", turns, points) + times @ rng.normal(0, 0.15, (3, 3))
        rows.append((300 + 800 * moved[..., :2] / (8 + moved[..., 2:])).reshape(size, -1))
    X = np.vstack(rows)
    X += rng.normal(0, 0.05, X.shape) + rng.normal(0, drift, X.shape).cumsum(axis=1)
    return X, np.repeat(np.arange(len(sizes)), sizes)
