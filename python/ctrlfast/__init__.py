"""Fast log-det coding rates, and the closed-loop subspace games built on them."""

import importlib
from typing import TYPE_CHECKING, Any

from ctrlfast._io import old_paths as _old_paths  # noqa: F401
from ctrlfast._rates.api import (
    class_rates,
    coding_rate,
    ctrl_objective,
    logdet,
    rate_distance,
    rate_from_moment,
    rate_reduction,
)
from ctrlfast._rates.moments import ClassMoments
from ctrlfast._rates.runtime import info
from ctrlfast._rates.threads import set_num_threads
from ctrlfast._version import __version__ as __version__

if TYPE_CHECKING:
    from ctrlfast import compression, datasets, metrics, plots, projections
    from ctrlfast._clustering.estimator import SubspaceClustering
    from ctrlfast._diagnostics.bench import bench
    from ctrlfast._diagnostics.check import check
    from ctrlfast._diagnostics.tune import tune
    from ctrlfast._games.msp import CTRLMSP
    from ctrlfast._games.pca import PCAGame
    from ctrlfast._games.ssp import CTRLSSP
    from ctrlfast._io.saving import load, save
    from ctrlfast._networks.sequential import CTRLSG as CTRLSG
    from ctrlfast._networks.simultaneous import CTRL as CTRL

# CTRL and CTRLSG are public too. They are left out so that `import *` works without PyTorch.
__all__ = [
    "CTRLMSP",
    "CTRLSSP",
    "ClassMoments",
    "PCAGame",
    "SubspaceClustering",
    "bench",
    "check",
    "class_rates",
    "coding_rate",
    "compression",
    "ctrl_objective",
    "datasets",
    "info",
    "load",
    "logdet",
    "metrics",
    "plots",
    "projections",
    "rate_distance",
    "rate_from_moment",
    "rate_reduction",
    "save",
    "set_num_threads",
    "tune",
]

# A public class reports its public module, so that its pickles outlive the private one. The
# estimators, which are imported late, say so in their own definitions.
ClassMoments.__module__ = __name__

# These load scikit-learn or an extra, so they are imported when first named.
_SUBMODULES = ("compression", "datasets", "jax", "metrics", "plots", "projections", "torch")
_HOMES = {
    "CTRL": "_networks.simultaneous",
    "CTRLMSP": "_games.msp",
    "CTRLSG": "_networks.sequential",
    "CTRLSSP": "_games.ssp",
    "PCAGame": "_games.pca",
    "SubspaceClustering": "_clustering.estimator",
    "bench": "_diagnostics.bench",
    "check": "_diagnostics.check",
    "load": "_io.saving",
    "save": "_io.saving",
    "tune": "_diagnostics.tune",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"ctrlfast.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ctrlfast.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ctrlfast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
