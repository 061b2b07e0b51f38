"""The scikit-learn base of every estimator that encodes rows."""

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags


class RowTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Codes have the floating type of their rows. A subclass defines `_n_features_out`."""

    _fits_sparse = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._fits_sparse
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
