"""The CUDA settings that `ctrlfast tune` measured, in a file for each model of GPU and build."""

import contextlib
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ctrlfast import _native
from ctrlfast._util.atomic import atomic_write


class Tunable(NamedTuple):
    value: int
    default: int
    least: int
    most: int


class Gpu(NamedTuple):
    name: str
    major: int
    minor: int
    processors: int
    shared_bytes: int


def gpu(device: int = 0) -> Gpu:
    return Gpu(*_native.cuda_device(device))


def settings(device: int = 0) -> dict[str, Tunable]:
    return {name: Tunable(*numbers) for name, numbers in _native.cuda_settings(device).items()}


def _identity(device: int) -> dict[str, object]:
    return {"build": _native.cuda_build(), **gpu(device)._asdict()}


def file_of(device: int = 0) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = hashlib.sha256(json.dumps(_identity(device)).encode()).hexdigest()[:16]
    return Path(cache, "ctrlfast", f"tuning-{digest}.json")


def _read(device: int) -> dict[str, int]:
    match json.loads(file_of(device).read_bytes()):
        case {"measured_on": identity} if identity != _identity(device):
            raise ValueError("it was measured on another GPU or build")
        case {"measured_on": _, "settings": dict(values)}:
            known = settings(device)
            for name, value in values.items():
                if name not in known or type(value) is not int:
                    raise ValueError(f"{name}={value!r} is not a setting")
                if not known[name].least <= value <= known[name].most:
                    raise ValueError(f"{name}={value} is out of range")
            return values
    raise ValueError("it holds no settings")


def _apply(values: Mapping[str, int], device: int) -> None:
    for name, value in values.items():
        _native.cuda_set_setting(device, name, value)


@functools.cache
def load() -> bool:
    """Give each GPU its saved settings, once, and say whether any has some.

    Every path to the CUDA kernels calls this before its first launch.
    """
    found = False
    for device in range(_native.cuda_device_count()):
        try:
            values = _read(device)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError, RecursionError) as error:
            warnings.warn(
                f"ignoring {file_of(device)}: {error}. Run `ctrlfast tune` again, or delete it",
                RuntimeWarning,
                stacklevel=2,
            )
            continue
        if "CTRLFAST_TENSOR_CORES" in os.environ:
            values = {name: v for name, v in values.items() if not name.startswith("tensor_cores")}
        _apply(values, device)
        found = True
    return found


def save(values: Mapping[str, int], device: int = 0) -> Path:
    """Keep these settings for later processes, and use them in this one."""
    path = file_of(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    saved = {"measured_on": _identity(device), "settings": values}
    with atomic_write(path) as file:
        file.write(json.dumps(saved, indent=2).encode())
    load.cache_clear()
    load()
    return path


@contextlib.contextmanager
def overridden(values: Mapping[str, int], device: int = 0) -> Iterator[None]:
    """Other settings for a while, in every thread."""
    load()
    before = {name: setting.value for name, setting in settings(device).items()}
    try:
        _apply(values, device)
        yield
    finally:
        _apply(before, device)
