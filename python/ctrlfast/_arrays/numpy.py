"""NumPy arrays, and whatever converts to one: lists, DataFrames, memory maps."""

from operator import attrgetter
from typing import Any

import numpy as np

from ctrlfast._arrays.base import Library

_FLOATS = frozenset(map(np.dtype, ("float16", "float32", "float64")))
_LABELS = frozenset(map(np.dtype, ("int32", "int64")))


def on_host(x: Any, name: str) -> np.ndarray:
    if hasattr(x, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray()")
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(f"{name} has masked entries; drop or fill them")
    try:
        return np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be a rectangular array, of the same library and on the same device as "
            f"the other inputs: {error}"
        ) from error


def unboxed(x: np.ndarray) -> np.ndarray:
    """An array of objects, as pandas gives for its own dtypes, in the dtype that fits them."""
    return np.array(x.tolist()) if x.dtype.kind == "O" else x


class NumPy(Library[np.ndarray]):
    describe = attrgetter("__class__", "dtype", "shape", "flags.aligned")
    xp = np

    def floats(self, x: Any, name: str, like: object = None) -> np.ndarray:
        if type(x) is not np.ndarray:
            x = on_host(x, name)
        if x.dtype in _FLOATS and x.flags.aligned:
            return x
        if x.dtype.name == "bfloat16":
            return x.astype(np.float32)
        if x.dtype.kind == "f" and x.itemsize <= 8:
            return x.astype(x.dtype.newbyteorder("="))
        if x.dtype.kind not in "biufO":
            raise TypeError(f"{name} must hold real numbers, not {x.dtype}; convert it to a float")
        try:
            return x.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold real numbers alone: {error}") from error

    def labels(self, y: Any, name: str, like: object, is_mask: bool = False) -> np.ndarray:
        if type(y) is not np.ndarray:
            y = on_host(y, name)
        if (y.dtype in _LABELS and y.flags.aligned) or (is_mask and y.dtype == bool):
            return y
        y = unboxed(y)
        if y.dtype.kind == "f":
            if not np.all((np.abs(y, dtype=np.float64) < 2**53) & (y == np.round(y))):
                raise ValueError(
                    f"{name} must hold whole numbers; for soft weights pass membership= instead"
                )
        elif y.dtype.kind not in "biu":
            raise TypeError(
                f"{name} must hold integer labels 0…k-1, not {y.dtype}; "
                f"number them with np.unique({name}, return_inverse=True)[1]"
            )
        return y.astype(np.int64)

    def scalar(self, x: np.ndarray, name: str, like: object) -> float:
        return float(self.floats(x, name).item())


NUMPY = NumPy()


def number_names(*labels: Any) -> tuple[Any, ...]:
    """Labels that are all strings, numbered together in sorted order. Others are left alone."""
    given = [y for y in labels if y is not None]
    # Tensors and device arrays hold no strings, and must not be fetched to find that out.
    if any(hasattr(y, "__dlpack__") and not isinstance(y, np.ndarray) for y in given):
        return labels
    arrays = [on_host(y, "y") for y in given]
    if not arrays or not all(map(_holds_strings, arrays)):
        return labels
    names = np.unique(np.concatenate([a.ravel() for a in arrays]))
    numbered = (np.searchsorted(names, a) for a in arrays)
    return tuple(None if y is None else next(numbered) for y in labels)


def _holds_strings(y: np.ndarray) -> bool:
    if y.dtype.kind == "O":
        return all(isinstance(label, str) for label in y.flat)
    return y.dtype.kind in "UST"
