"""What makes a name public: its import into a public package, written `name as name`."""

from collections.abc import Iterable
from typing import Any


def publish(package: dict[str, Any], late: Iterable[str] = ()) -> None:
    """Set `__all__` in a package's globals, to its imported names and those that it imports `late`.

    Each class then reports the package as its module, so that its pickles outlive the private one.
    """
    package["__all__"] = sorted(late)
    for name, value in package.items():
        if getattr(value, "__module__", "").startswith("ctrlfast."):
            package["__all__"].append(name)
            if isinstance(value, type):
                value.__module__ = package["__name__"]
