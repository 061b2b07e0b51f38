"""Imports of optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str, feature: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs the '{extra}' extra ({error}): "
            f'run pip install ".[{extra}]" in a clone of ctrlfast',
            name=error.name,
        ) from error
