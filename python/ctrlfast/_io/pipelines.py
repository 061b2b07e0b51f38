"""The scikit-learn steps of a saved `Pipeline`, which skops reads without running code."""

from typing import Any

import numpy as np

from ctrlfast._util.extras import require

# skops trusts scikit-learn's estimators, but not all that they hold. These parts of stock steps, by
# module, are data or functions of arrays alone. A whole module is never trusted, since a file could
# then name whatever that module imports.
_ALSO_TRUSTED = {
    "numpy": "dtype max mean median min",
    "scipy._external.array_api_compat.numpy._aliases": "asarray",
    "scipy._lib.array_api_compat.numpy._aliases": "asarray",
    "scipy.interpolate._bsplines": "BSpline _BSpline",
    "scipy.sparse._csc": "csc_array csc_matrix",
    "scipy.sparse._csr": "csr_array csr_matrix",
    "sklearn.calibration": "_CalibratedClassifier _SigmoidCalibration",
    "sklearn.compose._column_transformer": "make_column_selector",
    "sklearn.ensemble._hist_gradient_boosting.predictor": "TreePredictor",
    "sklearn.feature_selection._mutual_info": "mutual_info_classif mutual_info_regression",
    "sklearn.feature_selection._univariate_selection": "chi2 f_classif f_regression r_regression",
    "sklearn.impute._iterative": "IterativeImputer _ImputerTriplet",
    "sklearn.metrics._dist_metrics": "EuclideanDistance64 ManhattanDistance64 MinkowskiDistance64",
    "sklearn.neighbors._ball_tree": "BallTree",
    "sklearn.neighbors._kd_tree": "KDTree",
    "sklearn.neural_network._stochastic_optimizers": "AdamOptimizer SGDOptimizer",
    "sklearn.tree._tree": "Tree",
}
_TRUSTED = [f"{module}.{name}" for module, names in _ALSO_TRUSTED.items() for name in names.split()]


def _skops() -> Any:
    return require("skops.io", "pipeline", "A Pipeline with scikit-learn steps")


def _untrusted(packed: bytes) -> str:
    return ", ".join(sorted(set(_skops().get_untrusted_types(data=packed)) - set(_TRUSTED)))


def pack_step(name: str, step: Any) -> np.ndarray:
    """A step as bytes. One that `unpack_step` would refuse is refused now."""
    try:
        packed = _skops().dumps(step)
        if unknown := _untrusted(packed):
            raise TypeError(f"it holds {unknown}, which cannot be loaded without trusting the file")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"cannot save the step {name!r} ({error}). Save each ctrlfast step alone with "
            "ctrlfast.save, or the whole Pipeline with pickle, which runs code when it loads"
        ) from error
    return np.frombuffer(packed, np.uint8)


def unpack_step(name: str, packed: np.ndarray) -> Any:
    if unknown := _untrusted(data := packed.tobytes()):
        raise ValueError(f"the step {name!r} names {unknown}: only scikit-learn's own are loaded")
    return _skops().loads(data, trusted=_TRUSTED)
