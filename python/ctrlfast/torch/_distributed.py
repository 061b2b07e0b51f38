"""The rates of a batch whose rows are spread over the ranks of a process group.

All communication is in the forward pass of one opaque operator, which returns the global values
and the gradient for this rank's rows. Its output shapes depend on this rank's inputs alone, so it
compiles whatever the other ranks hold. The ranks share their rows or sum their float64 Grams,
whichever is smaller.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._higher_order_ops import effects

from ctrlfast._arrays import Library
from ctrlfast._arrays.torch import TORCH, is_capturing
from ctrlfast._rates import checks, execute, from_grams, losses
from ctrlfast._rates.terms import Request, Result, Wanted
from ctrlfast.torch import _forward, _operator


def name_of(group: Any) -> str:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that holds this rank, not {group!r}; "
            "for all ranks pass torch.distributed.group.WORLD"
        )
    return group.group_name


def _group(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def count_classes(y: Tensor, group_name: str) -> int:
    """One more than the largest label on any rank."""
    count = torch.tensor(TORCH.count_classes(y), device=y.device)
    dist.all_reduce(count, dist.ReduceOp.MAX, _group(group_name))
    return int(count)


def _from_every_rank(x: Tensor, group: Any) -> list[Tensor]:
    copies = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(copies, x, group)
    return copies


def _row_counts(request: Request, group: Any) -> list[int]:
    """Each rank's number of rows. Ranks that differ in anything else all raise."""
    _, Z, _, y, _, membership, k = request[:7]
    classes = k, y is None, -1 if membership is None else TORCH.view(membership)[1]
    layout = [Z.shape[-2], Z.shape[:-2].numel(), Z.shape[-1], TORCH.view(Z)[1], *classes]
    table = torch.stack(_from_every_rank(torch.tensor(layout, device=Z.device), group)).tolist()
    if any(row[1:] != layout[1:] for row in table):
        raise ValueError(
            "the ranks disagree on the batch axes, the width, the dtype or the classes of Z; "
            f"only its number of rows may differ. This rank has {tuple(Z.shape)} in {Z.dtype} "
            f"and {k} classes"
        )
    counts = [row[0] for row in table]
    if not any(counts):
        raise ValueError("Z has no rows on any rank")
    return counts


def _gather(x: Tensor, counts: list[int], group: Any) -> Tensor:
    """The rows of all ranks in order. The collective needs equal sizes, so they travel padded."""
    padded = x.new_zeros((*x.shape[:-2], max(counts), x.shape[-1]))
    padded[..., : x.shape[-2], :] = x
    shards = zip(_from_every_rank(padded, group), counts, strict=True)
    return torch.cat([shard[..., :count, :] for shard, count in shards], -2)


def _share_rows(
    request: Request, wanted: Wanted, counts: list[int], group: Any
) -> tuple[Result, Tensor, Any]:
    _, Z1, Z2, y, _, membership = request[:6]
    if y is not None:
        y = _gather(y.long().expand(Z1.shape[:-1])[..., None], counts, group)[..., 0]
    Z1 = _gather(Z1, counts, group)
    Z2, membership = (None if x is None else _gather(x, counts, group) for x in (Z2, membership))
    checks.check_order(min(sum(counts) * (1 if Z2 is None else 2), Z1.shape[-1]), "Z")
    y2 = None if Z2 is None else y
    request = request._replace(rows1=Z1, rows2=Z2, labels1=y, labels2=y2, membership=membership)
    total, values, *gradients = execute.rates(TORCH, request, wanted)
    start, count = sum(counts[: group.rank()]), counts[group.rank()]
    own: Any = [None if x is None else x.narrow(-2, start, count) for x in gradients]
    sizes = _operator.class_sizes(request)
    return Result(total, values, *own), sizes, Z1.new_full((), sum(counts), dtype=total.dtype)


def _sum_grams(request: Request, wanted: Wanted, group: Any) -> tuple[Result, Tensor, Any]:
    checks.check_order(request.rows1.shape[-1], "Z")
    sums = from_grams.collect(TORCH, request)
    # One collective for all of them, since each has a fixed cost.
    flat = torch.cat([x.reshape(-1) for x in sums])
    dist.all_reduce(flat, group=group)
    pieces = flat.split([x.numel() for x in sums])
    sums = [piece.view(x.shape) for piece, x in zip(pieces, sums, strict=True)]
    return from_grams.rates(TORCH, request, wanted, sums)


def _job(group: Any, library: Library, request: Request, wanted: Wanted) -> tuple[Any, ...]:
    Z, k = request.rows1, request.n_classes
    d = Z.shape[-1]
    width = d if request.membership is None else d + k
    # A CUDA graph cannot wait for the row counts, and the Grams need none.
    counts = None if is_capturing(Z) else _row_counts(request, group)
    if counts is not None and sum(counts) * width < k * d * d:
        result, sizes, n_rows = _share_rows(request, wanted, counts, group)
    else:
        result, sizes, n_rows = _sum_grams(request, wanted, group)
    total, values, *gradients = result
    # DDP averages the ranks' gradients, and those of the global batch are their sum.
    gradients = [None if x is None else (x * group.size()).contiguous() for x in gradients]
    shares = (sizes / n_rows).to(total.dtype).expand(*total.shape, k).contiguous()
    return total, values, *gradients, shares, n_rows.to(total.dtype)


def _compute(*arguments: Any) -> tuple[Any, ...]:
    job = functools.partial(_job, _group(arguments[-1]))
    return _forward.run(job, *_forward.unflatten(arguments[:-1]))


def _allocate(*arguments: Any) -> tuple[Any, ...]:
    request, _ = _forward.unflatten(arguments[:-1])
    Z = request.rows1
    shares = TORCH.empty((*Z.shape[:-2], request.n_classes), Z)
    return *_forward.allocate(*arguments[:-1]), shares, TORCH.empty((), Z)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    _operator.save(ctx, _forward.unflatten(inputs[:-1])[0], output)


_NAME = "ctrlfast::global_rates"
torch.library.define(
    _NAME,
    f"({_forward.ARGUMENTS}, str group) -> ({', '.join(['Tensor'] * 7)})",
    # A compiler's own CUDA graphs would be captured on each rank at a different step.
    tags=[torch.Tag.cudagraph_unsafe],
)
torch.library.impl(_NAME, "default", _compute)
torch.library.register_fake(_NAME, _allocate)
# Ranks with different shapes compile apart, and must keep their collectives in the same order.
effects._register_effectful_op(torch.ops.ctrlfast.global_rates.default, effects._EffectType.ORDERED)
torch.library.register_autograd(_NAME, _operator.backward, setup_context=_setup_context)


def _evaluate(
    group_name: str, library: Library, request: Request, with_parts: bool
) -> losses.Evaluation:
    if not _operator.is_plain_autograd():
        raise NotImplementedError(
            "a loss with a group supports neither torch.func nor forward mode"
        )
    # Parts come with every call, so that the ranks need not agree on asking for them.
    wanted = Wanted(values=True)
    request = _operator.prepare_eps_sq(request)
    arguments = _forward.flatten(request, _operator.with_gradients(request, wanted))
    total, values, *_, shares, n_rows = torch.ops.ctrlfast.global_rates(*arguments, group_name)
    return losses.Evaluation(total, n_rows, values, shares)


def scope(group_name: str) -> losses.Scope:
    return losses.Scope(functools.partial(_evaluate, group_name), may_be_empty=True)
