"""The scikit-learn base of every estimator that encodes rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ctrlfast._arrays import Array
from ctrlfast._data import parameters
from ctrlfast._data.validation import all_or_nothing, check_codes, check_rows


class RowTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Codes have the floating type of their rows. A subclass defines `_n_features_out`."""

    _fits_sparse = True

    def _check_params(self) -> None:
        parameters.check(self)

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Check the parameters, and put the estimator back as it was if the block fails."""
        with all_or_nothing(self):
            self._check_params()
            yield

    def _rows(self, X: Any) -> Array:
        """New rows for a fitted estimator, checked but not yet read."""
        check_is_fitted(self)
        return check_rows(self, X, reset=False, large=True)

    def _codes(self, Z: Any, *, large: bool = False) -> Array:
        """Codes for a fitted estimator to decode."""
        check_is_fitted(self)
        return check_codes(self, Z, large=large)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._fits_sparse
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
