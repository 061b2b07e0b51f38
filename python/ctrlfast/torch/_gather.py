"""The rows of all ranks, as a linear map that autograd and torch.func can differentiate."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ctrlfast._arrays.torch import forward_mode, is_capturing


class _Linear(torch.autograd.Function):
    """A map of (x, each rank's number of rows, group). Every rank must take the same steps."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.ranks = inputs[1:]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, *unused: None) -> Tensor:
        with forward_mode():
            return cls.apply(tangent, *ctx.ranks)

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[Any], x: Tensor, *ranks: Any) -> tuple[Tensor, int]:
        return cls.apply(x.movedim(axes[0], 0), *ranks), 0


class Gather(_Linear):
    """From this rank's rows (..., n, d), those of all ranks in order."""

    @staticmethod
    def forward(x: Tensor, counts: list[int], group: Any) -> Tensor:
        # The collective needs equal sizes, so the rows travel padded.
        padded = x.new_zeros((*x.shape[:-2], max(counts), x.shape[-1]))
        padded[..., : x.shape[-2], :] = x
        copies = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(copies, padded, group)
        return torch.cat([x[..., :n, :] for x, n in zip(copies, counts, strict=True)], -2)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return _Scatter.apply(cotangent, *ctx.ranks), None, None


class _Scatter(_Linear):
    """The transpose of `Gather`: this rank's rows of the sum over ranks."""

    @staticmethod
    def forward(x: Tensor, counts: list[int], group: Any) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total.split(counts, -2)[group.rank()].clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        return Gather.apply(cotangent, *ctx.ranks), None, None


def from_every_rank(numbers: Sequence[int], like: Tensor, group: Any) -> list[list[int]]:
    if is_capturing(like):
        raise ValueError(
            "with a group, a CUDA graph can hold the loss and its gradient, but no higher "
            "derivative or forward mode: those wait for each rank's number of rows"
        )
    row = torch.tensor([numbers], device=like.device)
    return Gather.apply(row, [1] * group.size(), group).tolist()
