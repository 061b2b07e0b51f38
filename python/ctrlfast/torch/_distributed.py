"""The rates of a batch whose rows are spread over the ranks of a process group.

All communication is in the forward pass of one opaque operator, which returns the global values
and the gradient for this rank's rows. Its output shapes depend on this rank's inputs alone, so it
compiles whatever the other ranks hold. The ranks share their rows or sum their float64 Grams,
whichever is smaller.

Higher derivatives and forward mode gather the rows differentiably, and use the local operator.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ctrlfast._arrays.base import DTYPE_CODES
from ctrlfast._arrays.torch import TORCH, is_capturing, is_plain_autograd
from ctrlfast._arrays.torch_private import GROUPS, keep_in_order, process_group
from ctrlfast._rates import checks, execute, from_grams, losses
from ctrlfast._rates.terms import BY_ROW, DIFFERENTIABLE, Request, Wanted
from ctrlfast._rates.torch import arguments, operator, passes
from ctrlfast._rates.torch.curvature import OPERATIONS
from ctrlfast.torch._gather import Gather, from_every_rank

# Where the group's name stands among the operator's arguments.
_GROUP = arguments.REQUIRED


def name_of(group: Any) -> str:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that holds this rank, not {group!r}; "
            "for all ranks pass torch.distributed.group.WORLD"
        )
    GROUPS[group.group_name] = group
    return group.group_name


def _dtype_code(x: Tensor | None) -> int:
    return -1 if x is None else DTYPE_CODES[str(x.dtype).removeprefix("torch.")]


def _row_counts(request: Request, group: Any) -> list[int]:
    """Each rank's number of rows. Ranks that differ in anything else all raise."""
    Z, k = request.rows1, request.n_classes
    layout = [Z.shape[-2], Z.shape[:-2].numel(), Z.shape[-1], _dtype_code(Z), request.normalize]
    layout += [k, _dtype_code(request.membership), *(getattr(request, x) is None for x in BY_ROW)]
    table = from_every_rank(layout, Z, group)
    if any(row[1:] != layout[1:] for row in table):
        raise ValueError(
            "the ranks disagree on the batch axes, the width, the dtype or the classes of Z, on "
            "normalize, or on whether there is a mask; only the number of rows may differ. This "
            f"rank has {tuple(Z.shape)} in {Z.dtype} and {k} classes"
        )
    counts = [row[0] for row in table]
    if not any(counts):
        raise ValueError("Z has no rows on any rank")
    return counts


def _gathered(request: Request, counts: list[int], group: Any) -> Request[Tensor]:
    """The request for the rows of all ranks."""
    Z, n_sources = request.rows1, len(request.sources())
    checks.check_order(min(sum(counts) * n_sources, Z.shape[-1]), "Z")
    request = request.changed(DIFFERENTIABLE, lambda x: Gather.apply(x, counts, group))
    # Labels and masks travel together, as the columns of one array.
    if by_row := {name: x for name, x in request.arrays().items() if name in BY_ROW}:
        columns = torch.stack([x.long().expand(Z.shape[:-1]) for x in by_row.values()], -1)
        gathered = Gather.apply(columns, counts, group).unbind(-1)
        request = request._replace(**dict(zip(by_row, gathered, strict=True)))
    return request


def _own(gradients: Sequence[Tensor | None], counts: list[int], group: Any) -> list[Any]:
    start, count = sum(counts[: group.rank()]), counts[group.rank()]
    return [None if x is None else x.narrow(-2, start, count) for x in gradients]


def _add_up(arrays: list[Tensor], group: Any) -> list[Tensor]:
    """The sum of each over the ranks, in one collective, since each has a fixed cost."""
    flat = torch.cat([x.reshape(-1) for x in arrays])
    dist.all_reduce(flat, group=group)
    pieces = flat.split([x.numel() for x in arrays])
    return [piece.view(x.shape) for piece, x in zip(pieces, arrays, strict=True)]


def _job(request: Request, wanted: Wanted, group: Any) -> tuple[Any, ...]:
    Z, k = request.rows1, request.n_classes
    d = Z.shape[-1]
    width = d if request.membership is None else d + k
    # A CUDA graph cannot wait for the row counts, and the Grams need none.
    counts = None if is_capturing(Z) else _row_counts(request, group)
    if counts is not None and sum(counts) * width < k * d * d:
        request = _gathered(request, counts, group)
        total, values, *gradients = execute.rates(TORCH, request, wanted)
        gradients = _own(gradients, counts, group)
        shares, n = losses.class_shares(TORCH, OPERATIONS, request)
        n = total.new_zeros(()) + n
    else:
        checks.check_order(d, "Z")
        result, sizes, n = from_grams.rates(TORCH, request, wanted, lambda x: _add_up(x, group))
        total, values, *gradients = result
        # Without a mask, every entry has as many rows.
        n = (n.max() if request.mask1 is None else n).to(total.dtype)
        shares = losses.as_shares(TORCH, request, sizes, n)
    # DDP averages the ranks' gradients, and those of the global batch are their sum.
    gradients = [None if x is None else (x * group.size()).contiguous() for x in gradients]
    return total, values, *gradients, shares.contiguous(), n.contiguous()


def _call_of(flat: Sequence[Any]) -> list[Any]:
    """The operator's arguments without the group, which leaves those of `ctrlfast::rates`."""
    return [*flat[:_GROUP], *flat[_GROUP + 1 :]]


def _compute(*flat: Any) -> tuple[Any, ...]:
    request, wanted = arguments.unflatten(_call_of(flat))
    request = checks.check(TORCH, request, may_be_empty=True)
    return passes.run(_job, request, wanted, process_group(flat[_GROUP]))


def _allocate(*flat: Any) -> tuple[Any, ...]:
    request, _ = arguments.unflatten(_call_of(flat))
    Z, n_sources = request.rows1, len(request.sources()) if request.has_mask() else 1
    shares = TORCH.empty((*Z.shape[:-2], n_sources * request.n_classes), Z)
    n_rows = TORCH.empty(() if request.mask1 is None else Z.shape[:-2], Z)
    return *operator.allocate(*_call_of(flat)), shares, n_rows


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.group_name, ctx.lacks = inputs[_GROUP], [x is None for x in output[2:5]]
    operator.setup_context(ctx, _call_of(inputs), output)


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    """This communicates only for a higher derivative, or where no gradient was recorded."""
    lacks = any(a and b for a, b in zip(ctx.lacks, ctx.needs_input_grad, strict=False))
    if cotangents[0] is None or not (lacks or torch.is_grad_enabled()):
        return operator.backward(ctx, *cotangents)
    request, group = operator.unchanged_request(ctx), process_group(ctx.group_name)
    counts = _row_counts(request, group)
    wanted = Wanted(False, True, request.rows2 is not None, request.membership is not None)
    gradients = _own(operator.rates(_gathered(request, counts, group), wanted)[2:], counts, group)
    factor = group.size() * cotangents[0][..., None, None]
    found = [None if x is None else x * factor for x in gradients]
    return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


_NAME = "ctrlfast::global_rates"
torch.library.define(
    _NAME,
    f"({arguments.SCHEMA.format('str group, ')}) -> ({', '.join(['Tensor'] * 7)})",
    # A compiler's own CUDA graphs would be captured on each rank at a different step.
    tags=[torch.Tag.cudagraph_unsafe],
)
torch.library.impl(_NAME, "default", _compute)
torch.library.register_fake(_NAME, _allocate)
torch.library.register_autograd(_NAME, _backward, setup_context=_setup_context)


def _rates(given: Request, group_name: str) -> tuple[Tensor, Any, Any, Any]:
    """For the rows of all ranks: the total, the terms' values, the classes' shares, and n."""
    request = checks.check(TORCH, given, may_be_empty=True)
    if given.n_classes is None and request.labels1 is not None:
        counts = from_every_rank([request.n_classes], request.rows1, process_group(group_name))
        request = request._replace(n_classes=max(counts)[0])
    # Parts come with every call, so that the ranks need not agree on asking for them.
    wanted = Wanted(values=True)
    if not is_plain_autograd():
        group = process_group(group_name)
        request = _gathered(request, _row_counts(request, group), group)
        total, values, *_ = operator.rates(request, wanted)
        return total, values, *losses.class_shares(TORCH, OPERATIONS, request)
    request, _ = passes.with_fixed_eps_sq(request)
    flat = arguments.flatten(request, passes.with_gradients(request, wanted))
    total, values, *_, shares, n = passes.dispatch(
        torch.ops.ctrlfast.global_rates, *flat[:_GROUP], group_name, *flat[_GROUP:]
    )
    return total, values, shares, n


# Ranks with different shapes compile apart, and must keep their collectives in the same order.
rates = keep_in_order(torch.ops.ctrlfast.global_rates.default, _rates)
