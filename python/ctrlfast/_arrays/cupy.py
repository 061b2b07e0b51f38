"""CuPy arrays. Work goes on the current stream, and memory comes from CuPy's pool."""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from ctrlfast._arrays.base import DTYPE_CODES, Array, Library
from ctrlfast._arrays.numpy import NUMPY

_CODES = {np.dtype(name): code for name, code in DTYPE_CODES.items() if name != "bfloat16"}


class CuPy(Library):
    @property
    def xp(self) -> ModuleType:
        return sys.modules["cupy"]

    def _check_device(self, x: Array, name: str) -> None:
        current = self.xp.cuda.Device().id
        if x.device.id != current:
            raise ValueError(
                f"{name} is on GPU {x.device.id} but the current device is GPU {current}; keep "
                f"the inputs on one GPU, and call inside `with cupy.cuda.Device({x.device.id}):`"
            )

    def floats(self, x: Any, name: str, like: Array = None) -> Array:
        if not isinstance(x, self.xp.ndarray):
            raise TypeError(
                f"{name} is a {type(x).__name__} but the first input is a CuPy array; "
                f"pass cupy.asarray({name})"
            )
        self._check_device(x, name)
        if x.dtype.kind == "f":
            return x
        if x.dtype.kind not in "biu":
            raise TypeError(f"{name} must hold real numbers, not {x.dtype}; convert it to a float")
        return x.astype(np.float64)

    def labels(self, y: Any, name: str, like: Array) -> Array:
        if not isinstance(y, self.xp.ndarray):
            return self.xp.asarray(NUMPY.labels(y, name, None))
        self._check_device(y, name)
        if y.dtype.kind not in "biu":
            raise TypeError(f"{name} must hold integer labels, not {y.dtype}; use astype(int)")
        return y if y.dtype in _CODES else y.astype(np.int64)

    def scalar(self, x: Array, name: str, like: Array) -> Array:
        x = self.floats(x, name)
        return x if x.itemsize >= 4 else x.astype(np.float32)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype, copy=False)

    def empty(self, shape: tuple[int, ...], like: Array, dtype: Any = None) -> Array:
        return self.xp.empty(shape, dtype or (np.float64 if like.itemsize == 8 else np.float32))

    def view(self, x: Array) -> Any:
        size = x.itemsize
        return x.data.ptr, _CODES[x.dtype], x.shape, tuple([s // size for s in x.strides])

    def stream(self, like: Array) -> tuple[int, int]:
        return like.device.id, self.xp.cuda.get_current_stream().ptr


CUPY = CuPy()
