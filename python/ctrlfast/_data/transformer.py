"""The scikit-learn base of every estimator that encodes rows."""

from typing import Any

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags


class RowTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Codes have the floating type of their rows. A subclass defines `_n_features_out`."""

    _fits_sparse = True

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Keep the `locals()` of a constructor as attributes, unchanged, as scikit-learn asks."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._fits_sparse
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
