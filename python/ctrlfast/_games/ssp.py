"""CTRL-SSP: the game for one subspace, between semi-orthogonal maps (appendix C of the paper)."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from ctrlfast._arrays import Array, asarray_like, namespace, to_host
from ctrlfast._exact.moments import Moments
from ctrlfast._exact.spectra import ClassSpectrum, class_spectra
from ctrlfast._games import gdmax
from ctrlfast._games.linear import LinearEstimator
from ctrlfast._rates.api import rate_from_moment
from ctrlfast._stats.products import combine, gram, inner
from ctrlfast._util.memory import check_memory

# Past this order, a whole eigendecomposition is too dear for directions that hold only noise.
_LARGEST_DECOMPOSED = 2048


class CTRLSSP(LinearEstimator):
    """A semi-orthogonal encoder that is an isometry on the data's subspace, and its decoder.

    The encoder ascends R(Z) - C, and the decoder ascends C = -distance(Z, Ẑ). At the equilibrium
    the encoder spans the leading eigenvectors of XᵀX, as PCA without centring does, and the
    decoder is its transpose.

    Parameters
    ----------
    n_components : int, optional
        The code size d, which may be below, at or above the number of features D. By
        default min(D, 128).
    eps_sq : float, default=1.0
        The squared distortion ε² of the rates.
    solver : {"auto", "exact", "gdmax"}, default="auto"
        "exact", which "auto" picks, computes the equilibrium from one pass over X. "gdmax"
        is the paper's algorithm, with Riemannian SGD for the encoder and Adam for the
        decoder.
    rank : "auto", int or None, default="auto"
        The dimension of the subspace. "auto" looks for a gap in the spectrum, and None
        keeps every direction. It sets ``ranks_``, and what ``optimality_gap_`` is measured on.
    ridge : "auto" or float, default="auto"
        As in ``CTRLMSP``. It shifts every eigenvalue alike, so here it changes nothing.
    sketch_size : "auto", int or None, default="auto"
        The width of the random sketch that stands for XᵀX when D is large. None never
        sketches.
    batch_size : int, default=50
        The rows in each step of "gdmax".
    epochs : int, default=2
        The passes of "gdmax" over X.
    decoder_steps : int, default=1000
        The decoder's steps after each of the encoder's, in "gdmax".
    encoder_lr, decoder_lr : float, default=1e-2 and 1e-3
        The learning rates of "gdmax".
    backend : {"auto", "native", "reference"}, default="auto"
        As in ``coding_rate``.
    random_state : int, Generator or RandomState, optional
        Seeds the sketch, and the start and the batches of "gdmax".
    verbose : bool, default=False
        Always show the progress bar of "gdmax".

    Attributes
    ----------
    encoder_ : array of shape (d, D)
        F, with orthonormal rows, or orthonormal columns if d > D.
    decoder_ : array of shape (D, d)
        G, which is semi-orthogonal too.
    ranks_ : array of shape (1,)
        The dimension of the subspace.
    history_ : dict of arrays
        "Q" and "C" after each encoder step. The exact solver takes one.
    optimality_gap_ : float or None
        How far Q on the subspace is below its upper bound, as a share of that bound. None
        if the sketch was too narrow to tell.

    Examples
    --------
    >>> import numpy as np
    >>> import ctrlfast as cf
    >>> X, _ = cf.datasets.make_subspaces(50, 20, 3, random_state=0)
    >>> model = cf.CTRLSSP(5).fit(X)
    >>> model.ranks_
    array([3])
    >>> np.allclose(model.inverse_transform(model.transform(X)), X)
    True
    """

    __module__ = "ctrlfast"

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the encoder and the decoder. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows: an array, a DataFrame, a memory map, or a sparse, CuPy or Dask array.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X)

    @available_if(LinearEstimator._can_stream)
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows to the exact fit. Chunks may come in any order.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows: an array, a DataFrame, a memory map, or a sparse, CuPy or Dask array.
        y : None
            Ignored.

        Returns
        -------
        self
            The estimator. It is solved when it is next used.
        """
        return self._partial_fit(X)

    def _solve(self, moments: Moments, dtype: np.dtype) -> dict[str, Any]:
        d, D = self._code_size(), self.n_features_in_
        [subspace] = class_spectra(moments, self.rank, dtype)
        size = 3 * d * D * dtype.itemsize
        check_memory(size, "the encoder", "lower n_components", subspace.vectors)
        values, vectors = _leading_pairs(moments, subspace, min(d, D), dtype)
        encoder = _semi_orthogonal(vectors, d, dtype)
        history = {"Q": np.array([self._rate(values)]), "C": np.zeros(1)}
        measures = self._measure(encoder, subspace)
        return {"encoder_": encoder, "decoder_": encoder.T.copy(), "history_": history, **measures}

    def _play(self, X: Array, labels: np.ndarray, moments: Moments) -> dict[str, Any]:
        F, G, history = gdmax.solve(gdmax.SingleSubspace, X, labels, self)
        measures = self._measure(F, *class_spectra(moments, self.rank))
        return {"encoder_": F, "decoder_": G, "history_": history, **measures}

    def _rate(self, eigenvalues: np.ndarray) -> float:
        return float(np.log1p(self._code_size() / self.eps_sq * eigenvalues).sum() / 2)

    def _measure(self, encoder: Array, subspace: ClassSpectrum) -> dict[str, Any]:
        """`ranks_` and `optimality_gap_`, with a warning where the encoder is no isometry."""
        d, gap = len(encoder), None
        if subspace.fills_sketch:
            warnings.warn(
                "the data has more directions than the sketch could find, so its leading ones are "
                "approximate: raise sketch_size",
                stacklevel=5,
            )
        else:
            if subspace.has_gap and subspace.rank > d:
                warnings.warn(
                    f"the data spans {subspace.rank} dimensions and n_components is {d}, so the "
                    f"encoder drops the weakest: use n_components={subspace.rank} for an isometry",
                    stacklevel=5,
                )
            images = inner(encoder, asarray_like(subspace.vectors, encoder), np.float64)
            moment = images * asarray_like(subspace.values, images) @ images.T
            reached = float(rate_from_moment(moment, eps_sq=self.eps_sq, backend=self.backend))
            bound = self._rate(subspace.values[:d])
            gap = max(0.0, 1 - reached / bound)
        return {"ranks_": np.array([subspace.rank]), "optimality_gap_": gap}


def _leading_pairs(
    moments: Moments, subspace: ClassSpectrum, count: int, dtype: np.dtype
) -> tuple[np.ndarray, Array]:
    """Up to `count` eigenpairs: the subspace's, then the strongest of the noise around it."""
    values, vectors = subspace.values[:count], subspace.vectors[:count]
    if len(values) == count or subspace.tail == 0:
        return values, vectors
    if vectors.shape[1] > _LARGEST_DECOMPOSED:
        moments = moments.narrowed(2 * count + 10)
    [wider] = class_spectra(moments, count, dtype)
    return (
        np.concatenate([values, wider.values[len(values) :]]),
        namespace(vectors).concatenate([vectors, wider.vectors[len(values) :]]),
    )


def _semi_orthogonal(vectors: Array, d: int, dtype: np.dtype) -> Array:
    """A (d, D) semi-orthogonal matrix whose first rows span the nearly orthonormal `vectors`."""
    xp = namespace(vectors)
    rank, order = len(vectors), min(d, vectors.shape[1])
    encoder = xp.zeros((d, vectors.shape[1]), dtype)
    # Cholesky-QR removes a sketch's rounding errors, and keeps the span of every leading set.
    combine(xp.linalg.inv(xp.linalg.cholesky(gram(vectors))), vectors, encoder[:rank])
    # The other rows need only the first `order` coordinates, however large D is.
    corner = to_host(encoder[:rank, :order]).astype(np.float64)
    encoder[rank:order, :order] = xp.asarray(np.linalg.svd(corner)[2][rank:])
    return encoder
