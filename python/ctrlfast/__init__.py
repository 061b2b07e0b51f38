"""Fast log-det coding rates, and the closed-loop subspace games built on them."""

import importlib
from typing import TYPE_CHECKING, Any

from ctrlfast._io import old_paths as _old_paths  # noqa: F401
from ctrlfast._rates.api import class_rates as class_rates
from ctrlfast._rates.api import coding_rate as coding_rate
from ctrlfast._rates.api import ctrl_objective as ctrl_objective
from ctrlfast._rates.api import logdet as logdet
from ctrlfast._rates.api import rate_distance as rate_distance
from ctrlfast._rates.api import rate_from_moment as rate_from_moment
from ctrlfast._rates.api import rate_reduction as rate_reduction
from ctrlfast._rates.moments import ClassMoments as ClassMoments
from ctrlfast._rates.runtime import info as info
from ctrlfast._rates.threads import set_num_threads as set_num_threads
from ctrlfast._util import exports as _exports
from ctrlfast._version import __version__ as __version__

if TYPE_CHECKING:
    from ctrlfast import compression, datasets, metrics, plots, projections  # noqa: F401
    from ctrlfast._clustering.estimator import SubspaceClustering as SubspaceClustering
    from ctrlfast._diagnostics.bench import bench as bench
    from ctrlfast._diagnostics.check import check as check
    from ctrlfast._diagnostics.tune import tune as tune
    from ctrlfast._games.msp import CTRLMSP as CTRLMSP
    from ctrlfast._games.pca import PCAGame as PCAGame
    from ctrlfast._games.ssp import CTRLSSP as CTRLSSP
    from ctrlfast._io.saving import load as load
    from ctrlfast._io.saving import save as save
    from ctrlfast._networks.sequential import CTRLSG as CTRLSG
    from ctrlfast._networks.simultaneous import CTRL as CTRL

# These load scikit-learn or an extra, so they are imported when first named. The estimators set
# their public `__module__` in their own definitions.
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
# Names that need an extra stay out of `__all__`, so that `import *` works without it.
_exports.publish(globals(), {*_SUBMODULES, *_HOMES} - {"CTRL", "CTRLSG", "jax", "torch"})


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"ctrlfast.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"ctrlfast.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ctrlfast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(globals()["__all__"])
