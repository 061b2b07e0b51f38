"""Private modules of earlier releases, which their pickles name.

A pickle records the module and the name of each class and function in it. An import hook stands in
for every module that is gone, and leads each of its names to where that now is.
"""

import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# From the path in a pickle to today's path. A module that still exists, and has lost a name, sets
# `__getattr__ = old_names(__name__)`.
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


def old_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module, which finds the names that it once had."""

    def find(name: str) -> Any:
        if (new := OLD_PATHS.get(f"{module}:{name}")) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(new)

    return find


class _OldModules:
    """A finder and loader. It comes last in `sys.meta_path`, so it hides no real module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        known = any(old.startswith((f"{name}:", f"{name}.")) for old in OLD_PATHS)
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = old_names(module.__name__)


sys.meta_path.append(_OldModules())
