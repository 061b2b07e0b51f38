"""The measures of the paper's section 5.2: on a fitted model, or on arrays.

They take NumPy, CuPy and sparse rows, work on the host in float64, and build no n × n array.
"""

from ctrlfast.metrics._assumptions import Assumption
from ctrlfast.metrics._clusters import clustering_accuracy
from ctrlfast.metrics._geometry import (
    CosineMap,
    class_spectra,
    cosine_map,
    cross_class_cosine,
    residuals,
)
from ctrlfast.metrics._report import Report, evaluate

__all__ = [
    "Assumption",
    "CosineMap",
    "Report",
    "class_spectra",
    "clustering_accuracy",
    "cosine_map",
    "cross_class_cosine",
    "evaluate",
    "residuals",
]

for _class in (Assumption, CosineMap, Report):
    _class.__module__ = __name__
