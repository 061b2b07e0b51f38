"""The measures of the paper's section 5.2: on a fitted model, or on arrays.

They take NumPy, CuPy and sparse rows, work on the host in float64, and build no n × n array.
"""

from ctrlfast._util import exports as _exports
from ctrlfast.metrics._assumptions import Assumption as Assumption
from ctrlfast.metrics._clusters import clustering_accuracy as clustering_accuracy
from ctrlfast.metrics._geometry import CosineMap as CosineMap
from ctrlfast.metrics._geometry import class_spectra as class_spectra
from ctrlfast.metrics._geometry import cosine_map as cosine_map
from ctrlfast.metrics._geometry import cross_class_cosine as cross_class_cosine
from ctrlfast.metrics._geometry import residuals as residuals
from ctrlfast.metrics._report import Report as Report
from ctrlfast.metrics._report import evaluate as evaluate

_exports.publish(globals())
