"""PyTorch tensors. Work goes on the current stream, and memory comes from PyTorch's allocator."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from ctrlfast._arrays.base import DTYPE_CODES, Array, Library
from ctrlfast._arrays.numpy import NUMPY

_CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def has_float64(x: torch.Tensor) -> bool:
    return not x.is_mps


def is_capturing(x: torch.Tensor) -> bool:
    """Whether work on `x` is being recorded in a CUDA graph."""
    return (
        x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )


class Torch(Library):
    @property
    def xp(self) -> ModuleType:
        return torch

    def floats(self, x: Any, name: str, like: Array = None) -> Array:
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"{name} is a {type(x).__name__} but the first input is a tensor; "
                f"pass torch.as_tensor({name})"
            )
        if like is not None and x.device != like.device:
            raise ValueError(
                f"{name} is on {x.device} but the first input is on {like.device}; "
                f'pass {name}.to("{like.device}")'
            )
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense tensor; pass {name}.to_dense()")
        if x.dtype in _FLOATS:
            return x
        if x.is_complex():
            raise TypeError(f"{name} must hold real numbers, not {x.dtype}; convert it to a float")
        return x.double() if has_float64(x) and not x.is_floating_point() else x.float()

    def labels(self, y: Any, name: str, like: Array) -> Array:
        if not isinstance(y, torch.Tensor):
            return torch.from_numpy(np.array(NUMPY.labels(y, name, None))).to(like.device)
        if y.dtype != torch.int64 and y.dtype != torch.int32:
            if y.is_complex():
                raise TypeError(f"{name} must hold integer labels, not {y.dtype}; use long()")
            if y.is_floating_point():
                # A fraction becomes a bad label, which is reported without waiting for a device.
                y = torch.where(y.frac() == 0, y, -1)
            y = y.long()
        return y if y.device == like.device else y.to(like.device)

    def scalar(self, x: Array, name: str, like: Array) -> Array:
        on_host = isinstance(x, torch.Tensor) and x.is_cpu
        if on_host and is_capturing(like):
            raise ValueError(f"{name} is on the CPU, where a CUDA graph cannot follow it; move it")
        x = self.floats(x, name, None if on_host else like).reshape(())
        return x if x.dtype == torch.float64 else x.float()

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.to(dtype)

    def empty(self, shape: tuple[int, ...], like: Array, dtype: Any = None) -> Array:
        dtype = dtype or self.result_dtype(like)
        # PyTorch parses a plain tuple and no keyword a third faster.
        if dtype == like.dtype:
            return like.new_empty(tuple(shape))
        return like.new_empty(shape, dtype=dtype)

    def view(self, x: Array) -> Any:
        return x.data_ptr(), _CODES[x.dtype], x.shape, x.stride()

    def stream(self, like: Array) -> tuple[int, int] | None:
        if not like.is_cuda:
            return None
        device = like.get_device()
        # The public call builds a Stream object, which costs as much as a small launch.
        return device, torch._C._cuda_getCurrentRawStream(device)

    def missing_kernels(self, like: Array) -> str | None:
        if like.is_cpu or (like.is_cuda and torch.version.hip is None):
            return None
        return f"there are no kernels for {'ROCm' if like.is_cuda else like.device.type} tensors"

    def operator(self) -> ModuleType:
        from ctrlfast.torch import _operator

        return _operator

    def for_sums(self, x: Array) -> Array:
        x = x.detach().resolve_neg()
        return x if has_float64(x) else x.cpu()

    def count_classes(self, y: Array) -> int:
        if (
            torch.compiler.is_compiling()
            or y.is_meta
            or is_capturing(y)
            or torch._C._functorch.is_batchedtensor(y)
        ):
            raise ValueError(
                "pass n_classes: under compile, vmap or graph capture the classes cannot be counted"
            )
        return super().count_classes(y)

    def result_dtype(self, like: Array) -> Any:
        return torch.float64 if like.dtype == torch.float64 else torch.float32


TORCH = Torch()
