"""Private modules of earlier releases, which their pickles name.

A pickle records the module and the name of each class and function in it. An empty module stands
in for every one that is gone, and leads each of its names to where that now is.
"""

import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# From the path in a pickle to today's path. A module that still exists, and has lost a name, is
# listed in `_STILL_THERE` and sets `__getattr__ = old_names(__name__)`.
OLD_PATHS = {
    "ctrlfast._diagnostics.check:Result": "ctrlfast._diagnostics.check:RouteResult",
    "ctrlfast._diagnostics.contenders:Timing": "ctrlfast._diagnostics.bench:Timing",
    "ctrlfast._diagnostics.reports:Report": "ctrlfast._diagnostics.reports:ResultTable",
    "ctrlfast._diagnostics.tune:Choice": "ctrlfast._diagnostics.tune:TunedSetting",
    "ctrlfast._games.networks:CTRLSG": "ctrlfast:CTRLSG",
    "ctrlfast._games.simultaneous:CTRL": "ctrlfast:CTRL",
    "ctrlfast._games.two_layers:Decoder": "ctrlfast._networks.two_layers:Decoder",
    "ctrlfast._games.two_layers:Encoder": "ctrlfast._networks.two_layers:Encoder",
    "ctrlfast._runtime:info": "ctrlfast:info",
    "ctrlfast._runtime:set_num_threads": "ctrlfast:set_num_threads",
    "ctrlfast._saving:load": "ctrlfast:load",
    "ctrlfast._saving:save": "ctrlfast:save",
    "ctrlfast._threads:set_num_threads": "ctrlfast:set_num_threads",
}
_STILL_THERE = {f"ctrlfast._diagnostics.{name}" for name in ("check", "reports", "tune")}


def old_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module, which finds the names that it once had."""

    def find(name: str) -> Any:
        if (new := OLD_PATHS.get(f"{module}:{name}")) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(new)

    return find


for _name in {old.partition(":")[0] for old in OLD_PATHS} - _STILL_THERE:
    sys.modules[_name] = ModuleType(_name)
    vars(sys.modules[_name])["__getattr__"] = old_names(_name)
