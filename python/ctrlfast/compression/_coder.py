"""What the compression models share: the estimator interface, and arithmetic on rows."""

import sys
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ctrlfast._arrays import Array, namespace
from ctrlfast._data.estimator import RowTransformer
from ctrlfast._data.rows import local, map_rows
from ctrlfast._data.validation import check_finite, check_matrix
from ctrlfast._stats.eigen import row_norms
from ctrlfast.compression._measures import reconstruction_loss

# Rows that were normalised in half precision still count as unit rows.
UNIT_TOLERANCE = 1e-3


class CompressionModel(RowTransformer):
    """A subclass fits, encodes and decodes checked float64 rows, on the host or the device."""

    code_length_: int
    model_size_: int
    side_bits_: int
    _score_loss, _fits_sparse = "squared", False

    def fit(self, X: Array, y: Any = None) -> Self:
        """Learn the code. If this fails, the estimator stays as it was.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted estimator.
        """
        with self._fitting():
            X = self._rows(X, reset=True, large=False)
            if 0 < max(float(X.max()), -float(X.min())) < sys.float_info.min:
                raise ValueError("every entry of X is subnormal in float64: scale X up")
            self._fit(X)
        return self

    def transform(self, X: Array) -> Array:
        """Encode rows.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.

        Returns
        -------
        array of shape (n, length)
            The codes, each of ``code_length_`` numbers.
        """
        X = local(self._rows(X))
        return map_rows(lambda x: _apply(self._encode_checked, check_matrix(x), "X"), X, dense=True)

    def _encode_checked(self, X: Array) -> Array:
        if getattr(self, "unit_rows_", False) and not has_unit_rows(X):
            raise ValueError(
                "this model was fitted on rows of norm 1, so its codes hold no norm: "
                "normalise the rows of X, or fit on rows that are not normalised"
            )
        return self._encode(X)

    def inverse_transform(self, Z: Array) -> Array:
        """Decode codes.

        Parameters
        ----------
        Z : array-like of shape (n, length)
            Codes from ``transform``.

        Returns
        -------
        array of shape (n, D)
            The rows that they stand for.
        """
        return _apply(self._decode, self._codes(Z), "Z")

    def score(self, X: Array, y: Any = None) -> float:
        """Minus the reconstruction loss on X, so that higher is better.

        Parameters
        ----------
        X : array-like of shape (n, D)
            The rows.
        y : None
            Ignored.

        Returns
        -------
        float
            At most 0.
        """
        return -reconstruction_loss(self, X, loss=self._score_loss)

    def _fit(self, X: Array) -> None:
        """X is float32 or float64, so that limits are checked before a copy is made."""
        raise NotImplementedError

    def _encode(self, X: Array) -> Array:
        raise NotImplementedError

    def _decode(self, Z: Array) -> Array:
        raise NotImplementedError

    @property
    def _n_features_out(self) -> int:
        return self.code_length_


def _apply(function: Callable[[Array], Array], rows: Array, name: str) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        result = function(as_float64(rows)).astype(rows.dtype, copy=False)
    check_finite(result, rows, name=name)
    return result


def as_float64(X: Array) -> Array:
    """X as C-ordered float64, so that results do not depend on how it was laid out."""
    return namespace(X).ascontiguousarray(X, dtype=np.float64)


def has_unit_rows(X: Array) -> bool:
    return bool(abs(row_norms(X) - 1).max() <= UNIT_TOLERANCE)


def signed_towards(rows: Array, direction: Array) -> Array:
    """Each row or its negative, whichever is nearer to `direction`."""
    return namespace(rows).where((rows @ direction < 0)[:, None], -rows, rows)
