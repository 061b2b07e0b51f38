"""What the rates need from an array library."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any

# The order of `Dtype` in csrc/common/problem.h.
DTYPE_CODES = {"float16": 0, "bfloat16": 1, "float32": 2, "float64": 3, "int32": 4, "int64": 5}


class Library(ABC):
    """One array library. In each method, `like` is the call's first input."""

    @property
    @abstractmethod
    def xp(self) -> ModuleType:
        """The namespace that the reference computes in."""

    @abstractmethod
    def floats(self, x: Any, name: str, like: Array = None) -> Array:
        """`x` as an array of a float type that the kernels read, beside `like`."""

    @abstractmethod
    def labels(self, y: Any, name: str, like: Array) -> Array:
        """`y` as an int32 or int64 array beside `like`."""

    @abstractmethod
    def scalar(self, x: Array, name: str, like: Array) -> Array | float:
        """A one-element array of this library, as a number or a float32 or float64 array."""

    @abstractmethod
    def cast(self, x: Array, dtype: Any) -> Array:
        """`x` in another dtype, with no copy where it has that dtype."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], like: Array, dtype: Any = None) -> Array:
        """An uninitialised C-ordered array, by default in the result type of `like`."""

    @abstractmethod
    def view(self, x: Array) -> Any:
        """A NumPy array, or (address, dtype code, shape, strides in elements)."""

    @abstractmethod
    def stream(self, like: Array) -> tuple[int, int] | None:
        """The CUDA device's number and the caller's stream on it, or None on the host."""

    def missing_kernels(self, like: Array) -> str | None:
        """Why the kernels cannot reach this array's memory, if they cannot."""
        return None

    def operator(self) -> ModuleType | None:
        """For a library that differentiates, the module with its form of `execute.rates`."""
        return None

    def for_sums(self, x: Array) -> Array:
        """`x` outside any autograd graph, where there is float64 to sum it in."""
        return x

    def count_classes(self, y: Array) -> int:
        """One more than the largest label. This waits for a device."""
        return max(int(y.max()) + 1, 1) if 0 not in y.shape else 1

    def result_dtype(self, like: Array) -> Any:
        return like.dtype if like.dtype == self.xp.float64 else self.xp.float32
