"""PyTorch tensors. Work goes on the current stream, and memory comes from PyTorch's allocator."""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import is_tracing

from ctrlfast._arrays import torch_private
from ctrlfast._arrays.base import DTYPE_CODES, Library, Shape, View, not_capturable
from ctrlfast._arrays.numpy import NUMPY
from ctrlfast._arrays.torch_private import dispatch_modes, dual_level, is_transformed

_CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items()}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FULL_PRECISION = (torch.float32, torch.float64)
_LABELS = (torch.int64, torch.int32)
# Any other subclass may wrap its data, or have none.
PLAIN = frozenset({Tensor, torch.nn.Parameter})


def has_float64(x: Tensor) -> bool:
    return not x.is_mps


def is_capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded in a CUDA graph."""
    return x.is_cuda and not is_compiling() and torch.cuda.is_current_stream_capturing()


def is_plain_autograd() -> bool:
    """Whether neither torch.func nor forward mode is at work."""
    return not is_transformed() and dual_level() < 0


@contextlib.contextmanager
def forward_mode() -> Iterator[None]:
    """A `jvp` method runs with forward mode off, so that an outer torch.func.jvp would find zero.

    Leaving inference mode is the public way to turn it on. That also turns backward mode on.
    """
    had_grad = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(had_grad):
        yield


def refusal(x: Tensor) -> TypeError:
    return TypeError(
        f"ctrlfast cannot read the values of this {type(x).__name__}; pass a plain dense tensor"
    )


def _plain_copy(x: Tensor) -> Tensor:
    """The values of `x` in memory of their own. A subclass supplies them through `copy_`."""
    try:
        copy = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        copy.copy_(x)
        if type(copy) is Tensor and (copy.data_ptr() or not copy.numel()):
            return copy
    except (RuntimeError, TypeError) as error:
        raise refusal(x) from error
    raise refusal(x)


def _check_dense(x: Tensor, name: str) -> None:
    if x.is_nested:
        raise TypeError(
            f"{name} is a nested tensor; pass {name}.to_padded_tensor(0), and a mask= that is true "
            "for the rows that are not padding"
        )
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; pass {name}.to_dense()")
    if type(x) not in PLAIN and hasattr(x, "full_tensor"):
        raise TypeError(
            f"{name} is a {type(x).__name__}; pass {name}.full_tensor(), or {name}.to_local() to "
            "a loss with a group"
        )


def _is_certain(condition: Any) -> bool:
    if not is_compiling() and not isinstance(condition, torch.SymBool):
        # Under torch.jit.trace it is a tensor.
        return condition is True
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


class Torch(Library[Tensor]):
    describe = attrgetter("__class__", "dtype", "shape", "device", "layout")
    exchanged_type = torch_private.exchanged_type
    xp = torch

    def floats(self, x: object, name: str, like: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(
                f"{name} is a {type(x).__name__} but the first input is a tensor; "
                f"pass torch.as_tensor({name})"
            )
        if like is not None and x.device != like.device:
            raise ValueError(
                f"{name} is on {x.device} but the first input is on {like.device}; "
                f'pass {name}.to("{like.device}")'
            )
        _check_dense(x, name)
        if x.dtype in _FLOATS:
            return x
        if x.is_complex() or x.is_quantized:
            raise TypeError(f"{name} must hold real numbers, not {x.dtype}; convert it to a float")
        return x.double() if has_float64(x) and not x.is_floating_point() else x.float()

    def labels(self, y: object, name: str, like: Tensor, is_mask: bool = False) -> Tensor:
        if not isinstance(y, Tensor):
            y = torch.from_numpy(np.array(NUMPY.labels(y, name, None, is_mask)))
        if y.is_cpu and is_capturing(like):
            raise not_capturable(name)
        _check_dense(y, name)
        if y.dtype not in _LABELS and not (is_mask and y.dtype == torch.bool):
            if y.is_complex() or y.is_quantized:
                raise TypeError(f"{name} must hold integer labels, not {y.dtype}; use long()")
            # A fraction becomes a bad label, which is reported without waiting for a device.
            y = (torch.where(y.frac() == 0, y, -1) if y.is_floating_point() else y).long()
        return y if y.device == like.device else y.to(like.device)

    def scalar(self, x: Tensor, name: str, like: Tensor) -> Tensor:
        on_host = isinstance(x, Tensor) and x.is_cpu
        if on_host and is_capturing(like):
            raise not_capturable(name)
        x = self.floats(x, name, None if on_host else like).reshape(())
        return x if x.dtype == torch.float64 else x.float()

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def empty(self, shape: Shape, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        # PyTorch parses `size` a third faster by keyword, and each other keyword slowly.
        if dtype is None and like.dtype in _FULL_PRECISION and type(like) is Tensor:
            return like.new_empty(size=shape)
        return torch.empty(size=shape, dtype=dtype or self.result_dtype(like), device=like.device)

    def view(self, x: Tensor) -> View:
        """A subclass, a pending negation, and a tensor with no memory behind it are copied."""
        try:
            address = x.data_ptr() if type(x) in PLAIN and not x.is_neg() else 0
        except RuntimeError:
            address = 0
        if not address:
            x = _plain_copy(x)
            address = x.data_ptr()
        return address, _CODES[x.dtype], x.shape, x.stride(), x

    def address(self, x: Tensor) -> int:
        return x.data_ptr()

    def stream(self, like: Tensor) -> tuple[int, int] | None:
        if not like.is_cuda:
            return None
        device = like.get_device()
        return device, torch_private.raw_stream(device)

    def missing_kernels(self, like: Tensor) -> str | None:
        if like.is_cpu or (like.is_cuda and torch.version.hip is None):
            return None
        return f"there are no kernels for {'ROCm' if like.is_cuda else like.device.type} tensors"

    def is_plain(self, x: Tensor) -> bool:
        return type(x) in PLAIN and not x.is_meta

    def is_eager(self) -> bool:
        # After a graph break, the compiler enters only functions that name `torch` or a tensor.
        if torch.compiler.is_compiling() or dispatch_modes() or is_transformed() or is_tracing():
            return False
        return dual_level() < 0

    def exceeds(self, size: int, limit: int) -> bool:
        return _is_certain(size > limit)

    def differ(self, size: int, other: int) -> bool:
        return _is_certain(size != other)

    def for_sums(self, x: Tensor) -> Tensor:
        _check_dense(x, "Z")
        if is_transformed():
            raise TypeError("moments cannot be summed inside torch.func; return the rows from it")
        x = x.detach()
        x = x if type(x) is Tensor or x.is_meta else _plain_copy(x)
        return x if has_float64(x) else x.cpu()

    def count_classes(self, y: Tensor, mask: Tensor | None = None) -> int:
        problem = "pass n_classes: under compile, vmap or graph capture they cannot be counted"
        if is_compiling() or is_capturing(y):
            raise ValueError(problem)
        try:
            return super().count_classes(y, mask)
        except RuntimeError as error:
            if self.is_eager() and not y.is_meta:
                raise
            raise ValueError(problem) from error


TORCH = Torch()
