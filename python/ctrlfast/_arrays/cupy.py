"""CuPy arrays. Work goes on the current stream, and memory comes from CuPy's pool."""

import functools
import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from ctrlfast._arrays.base import DTYPE_CODES, Library, Shape, View, not_capturable
from ctrlfast._arrays.numpy import NUMPY

# CuPy ships no types.
Array: TypeAlias = Any


@functools.cache
def _code(dtype: np.dtype) -> int | None:
    """By name, since CuPy's bfloat16 is not among NumPy's types."""
    return DTYPE_CODES.get(dtype.name)


class CuPy(Library):
    def __init__(self) -> None:
        self._captured: list[Array] = []

    @property
    def xp(self) -> ModuleType:
        return sys.modules["cupy"]

    def describe(self, x: Array) -> object:
        return type(x), x.dtype, x.shape, x.device.id, self.xp.cuda.Device().id

    def _check_device(self, x: Array, name: str) -> None:
        current = self.xp.cuda.Device().id
        if x.device.id != current:
            raise ValueError(
                f"{name} is on GPU {x.device.id} but the current device is GPU {current}; keep "
                f"the inputs on one GPU, and call inside `with cupy.cuda.Device({x.device.id}):`"
            )

    def _is_capturing(self) -> bool:
        stream = self.xp.cuda.get_current_stream()
        # The null stream cannot capture, and asking it fails while another does.
        return stream.ptr != 0 and stream.is_capturing()

    def _kept(self, x: Array) -> Array:
        """An array that this call has made. A graph's replays will write into it, and CuPy's pool
        knows nothing of graphs, so under capture it must never go back there."""
        if self._is_capturing():
            self._captured.append(x)
        return x

    def floats(self, x: Any, name: str, like: Array = None) -> Array:
        if not isinstance(x, self.xp.ndarray):
            raise TypeError(
                f"{name} is a {type(x).__name__} but the first input is a CuPy array; "
                f"pass cupy.asarray({name})"
            )
        self._check_device(x, name)
        if x.dtype.kind == "f" or _code(x.dtype) == DTYPE_CODES["bfloat16"]:
            return x
        if x.dtype.kind not in "biu":
            raise TypeError(f"{name} must hold real numbers, not {x.dtype}; convert it to a float")
        return self.cast(x, np.float64)

    def labels(self, y: Any, name: str, like: Array, is_mask: bool = False) -> Array:
        if not isinstance(y, self.xp.ndarray):
            if self._is_capturing():
                raise not_capturable(name)
            return self.xp.asarray(NUMPY.labels(y, name, None, is_mask))
        self._check_device(y, name)
        if y.dtype.kind not in "biu":
            raise TypeError(f"{name} must hold integer labels, not {y.dtype}; use astype(int)")
        is_readable = is_mask if y.dtype.kind == "b" else _code(y.dtype)
        return y if is_readable else self.cast(y, np.int64)

    def scalar(self, x: Array, name: str, like: Array) -> Array:
        x = self.floats(x, name)
        return x if x.itemsize >= 4 else self.cast(x, np.float32)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x if x.dtype == dtype else self._kept(x.astype(dtype))

    def empty(self, shape: Shape, like: Array, dtype: Any = None) -> Array:
        return self._kept(super().empty(shape, like, dtype))

    def view(self, x: Array) -> View:
        size, code = x.itemsize, _code(x.dtype)
        if code is None:
            raise TypeError(f"the kernels cannot read {x.dtype}")
        return x.data.ptr, code, x.shape, tuple([s // size for s in x.strides]), x

    def address(self, x: Array) -> int:
        return x.data.ptr

    def count_classes(self, y: Array, mask: Array = None) -> int:
        if self._is_capturing():
            raise ValueError("pass n_classes: under graph capture the classes cannot be counted")
        return super().count_classes(y, mask)

    def stream(self, like: Array) -> tuple[int, int]:
        return like.device.id, self.xp.cuda.get_current_stream().ptr


CUPY = CuPy()
