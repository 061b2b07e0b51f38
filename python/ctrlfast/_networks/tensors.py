"""Moving numbers between PyTorch and the arrays that estimators and files hold."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrlfast._arrays import Array, namespace, on_device, to_host


def storable(tensor: Tensor) -> Tensor:
    """An exact copy, in a type that NumPy has."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


def restored(value: Any) -> Any:
    """An entry of a network's state. A file holds a NumPy array in place of each tensor."""
    return torch.tensor(value, device="cpu") if isinstance(value, np.ndarray) else value


def as_tensor(rows: Any, like: Tensor) -> Tensor:
    """A copy of NumPy or CuPy rows, in the dtype and on the device of `like`."""
    name = "float64" if like.dtype == torch.float64 else "float32"
    if on_device(rows) and like.is_cuda:
        tensor = torch.empty(rows.shape, dtype=getattr(torch, name), device=rows.device.id)
        write_across(tensor, torch, rows, namespace(rows))
        return tensor.to(like)
    with np.errstate(over="ignore"):
        return torch.from_numpy(np.array(to_host(rows), name, order="C")).to(like)


def as_array(tensor: Tensor, like: Any, dtype: np.dtype) -> Array:
    """A copy of a tensor, as a NumPy or CuPy array beside `like`."""
    xp, tensor = namespace(like), tensor.to(getattr(torch, dtype.name))
    if on_device(like) and tensor.is_cuda and tensor.device.index == like.device.id:
        write_across(array := xp.empty(tensor.shape, dtype), xp, tensor, torch)
        return array
    return xp.array(to_host(tensor))


def write_across(target: Array, owner: Any, source: Array, writer: Any) -> None:
    """Copy between two libraries that may be on different streams.

    A pool hands a freed block out again at once, which is safe only on the stream that it serves.
    So `source` is read by its own library alone, and `target` is lent and then taken back. Each
    DLPack import makes the importer's stream wait for the other's.
    """
    lent = writer.from_dlpack(target)
    lent[...] = source
    owner.from_dlpack(lent)
