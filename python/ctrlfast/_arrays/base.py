"""What the rates need from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import numpy as np

Shape: TypeAlias = tuple[int, ...]
# Address, dtype code, shape, strides in elements, and the array that owns the memory.
View: TypeAlias = tuple[int, int, Shape, Shape, object]
# An array of any library. The union accepts each of them, and has mypy check every use as NumPy's.
Array: TypeAlias = np.ndarray | Any


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> Any: ...


A = TypeVar("A", bound=Shaped)

# The order of `Dtype` in csrc/common/problem.h.
_DTYPES = "float16", "bfloat16", "float32", "float64", "int32", "int64", "bool"
DTYPE_CODES = {name: code for code, name in enumerate(_DTYPES)}


def not_capturable(name: str) -> ValueError:
    return ValueError(f"{name} is on the CPU, where a CUDA graph cannot follow it; move it")


class Library(ABC, Generic[A]):
    """One array library, whose arrays are of type A. `like` is always the call's first input."""

    # All that the checks of an array depend on. It may raise for any other kind of object.
    describe: Callable[[Any], object]
    # The type that the bindings may read through DLPack's C exchange table, without `view`.
    exchanged_type: type | None = None

    @property
    @abstractmethod
    def xp(self) -> ModuleType:
        """The namespace that the reference computes in."""

    @abstractmethod
    def floats(self, x: object, name: str, like: A | None = None) -> A:
        """`x` as an array of a float type that the kernels read, beside `like`."""

    @abstractmethod
    def labels(self, y: object, name: str, like: A, is_mask: bool = False) -> A:
        """`y` as an int32 or int64 array beside `like`. A mask may stay boolean."""

    @abstractmethod
    def scalar(self, x: A, name: str, like: A) -> A | float:
        """A one-element array of this library, as a number or a float32 or float64 array."""

    def cast(self, x: Any, dtype: Any) -> A:
        """`x` in another dtype, with no copy where it has that dtype."""
        return x.astype(dtype, copy=False)

    def empty(self, shape: Shape, like: Any, dtype: Any = None) -> A:
        """An uninitialised C-ordered array, by default in the result type of `like`."""
        return self.xp.empty(shape, dtype or (np.float64 if like.itemsize == 8 else np.float32))

    def stream(self, like: A) -> tuple[int, int] | None:
        """The CUDA device's number and the caller's stream on it, or None on the host."""
        return None

    def view(self, x: A) -> View:
        """For each input that the gate in csrc/bindings_gate.h cannot read by itself.

        A library that has this also has `address(x)`, which is where an array from `empty` starts.
        """
        raise NotImplementedError

    def missing_kernels(self, like: A) -> str | None:
        """Why the kernels cannot reach this array's memory, if they cannot."""
        return None

    def is_plain(self, x: A) -> bool:
        """Whether nothing of the library's has to see an operation on `x`."""
        return True

    def is_eager(self) -> bool:
        """Whether operations run as they are called, with nothing to record or transform them."""
        return True

    def exceeds(self, size: int, limit: int) -> bool:
        """Whether size > limit is certain. While code is traced, sizes may be symbols."""
        return type(size) is type(limit) is int and size > limit

    def differ(self, size: int, other: int) -> bool:
        """Whether size != other is certain."""
        return size != other

    def for_sums(self, x: A) -> Shaped:
        """`x` outside any autograd graph, where there is float64 to sum it in."""
        return x

    def count_classes(self, y: Any, mask: Any = None) -> int:
        """One more than the largest label that is not masked. This waits for a device."""
        y = y if mask is None else y * (mask != 0)
        return max(int(y.max()) + 1, 1) if 0 not in y.shape else 1

    def result_dtype(self, like: A) -> Any:
        return like.dtype if like.dtype == self.xp.float64 else self.xp.float32
