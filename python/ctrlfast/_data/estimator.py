"""The scikit-learn bases of every estimator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ctrlfast._arrays import Array
from ctrlfast._data import kinds, parameters
from ctrlfast._data.validation import check_matrix


class RowEstimator(BaseEstimator):
    """An estimator whose `parameters` are declared, and that takes rows of any kind."""

    _fits_sparse = True

    def _check_params(self) -> None:
        parameters.check(self)

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Check the parameters, and put the estimator back as it was if the block fails.

        The block must rebind attributes, and never change their contents in place.
        """
        self._check_params()
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _rows(self, X: Any, *, reset: bool = False, large: bool = True) -> Array:
        """`check_matrix`, and record (`reset`) or compare the number and names of the features."""
        if not reset:
            check_is_fitted(self)
        X = kinds.columns_for(None if reset else self, X)
        rows, names = check_matrix(X, large=large), kinds.header(X)
        validate_data(self, rows if names is None else names, reset=reset, skip_check_array=True)
        return rows

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._fits_sparse
        return tags


class RowTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, RowEstimator):
    """Codes have the floating type of their rows. A subclass defines `_n_features_out`."""

    def _codes(self, Z: Any, *, large: bool = False) -> Array:
        """`check_matrix` for codes to decode, which must have the columns of `transform`."""
        check_is_fitted(self)
        Z = kinds.collected(Z)
        codes, given = check_matrix(Z, name="Z", large=large), kinds.column_names(Z)
        if codes.shape[1] != (width := self._n_features_out):
            raise ValueError(f"Z has {codes.shape[1]} columns, but the encoder produces {width}")
        names = list(self.get_feature_names_out()) if given else []
        if given != names and set(given) == set(names):
            raise ValueError("the columns of Z must be in the same order as transform gave them")
        return codes

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
