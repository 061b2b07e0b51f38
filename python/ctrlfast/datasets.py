"""The data of the paper's experiments: nearby subspaces, and MNIST."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctrlfast._data.idx import read_idx
from ctrlfast._data.parameters import check_choice, check_integer, check_positive, make_generator
from ctrlfast._util.memory import check_memory

__all__ = ["load_mnist", "make_subspaces"]

_MNIST_PREFIXES = {"train": "train", "test": "t10k"}


def make_subspaces(
    n_per_class: int | Sequence[int],
    n_features: int,
    dims: int | Sequence[int],
    *,
    alpha: float = 0.1,
    noise: float = 0.0,
    random_state: int | np.random.Generator | np.random.RandomState | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian rows on one subspace per class, as in section 5.3 of Pai et al.

    Each class draws its basis from one shared orthonormal frame, and tilts each vector ``u`` to the
    direction of ``(1 - alpha) u + alpha θ``, with θ standard normal.

    Parameters
    ----------
    n_per_class : int or sequence of ints
        The rows in every class, or in each.
    n_features : int
        The ambient dimension D.
    dims : int or sequence of ints
        The dimension of each class's subspace. One integer gives one class.
    alpha : float, default=0.1
        From 0, where classes share directions, to 1, where they are independent. θ grows as
        √D, so ``0.75 / sqrt(n_features)`` keeps the classes as close as the paper's at any D.
    noise : float, default=0.0
        The paper's ν. Each entry gains noise of variance ``noise / n_features``.
    random_state : int, Generator or RandomState, optional
        With one seed, ``noise`` changes nothing but the noise.

    Returns
    -------
    X : array of shape (n, n_features)
        Float64 rows, sorted by class.
    y : array of shape (n,)
        Labels from 0.

    Examples
    --------
    >>> from ctrlfast.datasets import make_subspaces
    >>> X, y = make_subspaces(2, 10, [3, 4], random_state=0)
    >>> X.shape, y.tolist()
    ((4, 10), [0, 0, 1, 1])
    """
    dims = np.atleast_1d(dims).tolist()
    sizes = np.atleast_1d(n_per_class).tolist()
    if np.ndim(n_per_class) == 0:
        sizes *= len(dims)
    if not dims or len(sizes) != len(dims):
        raise ValueError(
            "dims must name at least one class, and n_per_class must be one number or one per "
            f"class: got {len(dims)} dims and {len(sizes)} sizes"
        )
    check_integer("n_features", n_features)
    for size, dim in zip(sizes, dims, strict=True):
        check_integer("n_per_class", size)
        check_integer("each of dims", dim)
    if max(dims) > n_features:
        raise ValueError(f"dims cannot exceed n_features={n_features}, got {max(dims)}")
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be between 0 and 1, got {alpha!r}")
    check_positive("noise", noise, zero=True)
    check_memory(8 * (sum(sizes) + sum(dims)) * n_features, "the data", "ask for fewer rows")

    rng = make_generator(random_state)
    bases = _subspace_bases(rng, n_features, dims, alpha)
    X = np.empty((sum(sizes), n_features))
    for rows, basis in zip(np.split(X, np.cumsum(sizes)[:-1]), bases, strict=True):
        _fill_rows(rng, rows, basis, noise)
    return X, np.repeat(np.arange(len(dims)), sizes)


def _subspace_bases(
    rng: np.random.Generator, n_features: int, dims: Sequence[int], alpha: float
) -> list[np.ndarray]:
    """One (dim, n_features) array of unit rows per class."""
    frame = np.linalg.qr(rng.standard_normal((n_features, max(dims))))[0].T
    bases = []
    for dim in dims:
        shared = frame[rng.choice(len(frame), dim, replace=False)]
        basis = (1 - alpha) * shared + alpha * rng.standard_normal((dim, n_features))
        bases.append(basis / np.linalg.norm(basis, axis=1, keepdims=True))
    return bases


def _fill_rows(rng: np.random.Generator, out: np.ndarray, basis: np.ndarray, noise: float) -> None:
    """Fill a float32 or float64 array with rows of one class, with no temporary of its size."""
    weights = rng.standard_normal((len(out), len(basis)))
    np.matmul(weights.astype(out.dtype), basis.astype(out.dtype, copy=False), out=out)
    # Noise has a stream of its own, so that later classes do not depend on whether it is drawn.
    noise_rng = np.random.default_rng(rng.integers(2**63))
    if noise > 0:
        deviation = math.sqrt(noise / out.shape[1])
        for block in np.array_split(out, min(len(out), 1 + out.size // 2**20)):
            block += deviation * noise_rng.standard_normal(block.shape, dtype=out.dtype)


def load_mnist(
    folder: str | os.PathLike[str], split: str = "train"
) -> tuple[np.ndarray, np.ndarray]:
    """MNIST (LeCun, Cortes and Burges) from a folder of its IDX files, gzipped or not.

    Parameters
    ----------
    folder : str or path-like
        Holds ``train-images-idx3-ubyte``, ``train-labels-idx1-ubyte`` and the ``t10k-`` pair.
    split : {"train", "test"}, default="train"
        Which pair of files to read.

    Returns
    -------
    X : array of shape (n, 784)
        Float32 pixels from 0 to 1.
    y : array of shape (n,)
        The digits.
    """
    check_choice("split", split, tuple(_MNIST_PREFIXES))
    prefix = _MNIST_PREFIXES[split]
    images = _read_either(Path(folder).expanduser() / f"{prefix}-images-idx3-ubyte")
    labels = _read_either(Path(folder).expanduser() / f"{prefix}-labels-idx1-ubyte")
    if images.ndim != 3 or images.dtype != np.uint8 or labels.shape != images.shape[:1]:
        raise ValueError(
            f"{folder} must hold 8-bit images with one label each, and holds {images.dtype} "
            f"images of shape {images.shape} and labels of shape {labels.shape}"
        )
    return images.reshape(len(images), -1) / np.float32(255), labels.astype(np.int64)


def _read_either(path: Path) -> np.ndarray:
    for candidate in (path, path.with_suffix(".gz")):
        if candidate.is_file():
            return read_idx(candidate)
    raise FileNotFoundError(f"{path.parent} holds neither {path.name} nor {path.name}.gz")
