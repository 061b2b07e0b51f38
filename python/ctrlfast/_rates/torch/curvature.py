"""Gradients that can be differentiated again.

The kernels' gradients are plain numbers. `tie` joins them to their inputs, with a product with the
Hessian as their derivative in both modes. Nothing is computed until that is asked for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays.torch_private import forward_mode
from ctrlfast._rates import derivatives
from ctrlfast._rates.terms import ARRAYS, DIFFERENTIABLE, TOTAL_ALONE, Request
from ctrlfast._rates.torch import arguments, passes
from ctrlfast._rates.torch.arguments import COUNT, Tensors


def count(y: Tensor, k: int) -> Tensor:
    """The sizes (..., k) of the classes of labels (..., n), with no wait for a device."""
    y = y.long()
    return y.new_zeros((*y.shape[:-1], k)).scatter_add(-1, y, torch.ones_like(y))


def _sum_over(function: Callable[[int], dict[str, Tensor]], n: int) -> dict[str, Tensor]:
    return functools.reduce(
        lambda a, b: {name: a[name] + b[name] for name in a}, map(function, range(n))
    )


def _invert(upper: Tensor) -> Tensor:
    identity = torch.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


_OPERATIONS = derivatives.Operations(
    xp=torch,
    widen=passes.widen,
    constant=Tensor.detach,
    arange=lambda stop, like: torch.arange(stop, device=like.device),
    take=torch.take_along_dim,
    class_sizes=count,
    triangle=lambda x: torch.linalg.qr(x, mode="r").R,
    invert=_invert,
    cholesky=lambda x: torch.linalg.cholesky_ex(x).L,
    vjp=torch.func.vjp,
    sum_over=_sum_over,
)


def hessian_product(
    request: Request[Tensor], directions: dict[str, Tensor | None], wanted: Sequence[str]
) -> dict[str, Tensor]:
    """`derivatives.curvature`, where a direction may be None."""
    along = {name: x for name, x in directions.items() if x is not None}
    if not along or not wanted:
        return {}
    if request.terms == arguments.MATRICES:
        raise TypeError(
            "a program exported by ctrlfast 0.1 needs exporting again for this derivative"
        )
    try:
        return derivatives.curvature(_OPERATIONS, request, along, wanted)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):
            raise
        raise TypeError(
            "a rate's second derivative cannot be taken under saved-tensor hooks; call the last "
            "backward outside save_on_cpu or checkpoint"
        ) from error


@passes.compilable
class Tied(torch.autograd.Function):
    """Takes a flat call, its three gradients and whether its inputs have changed since."""

    @staticmethod
    def forward(*flat: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if x is None else x.clone() for x in flat[COUNT:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[: len(ARRAYS)])
        ctx.save_for_forward(*inputs[: len(ARRAYS)])
        ctx.settings, ctx.is_stale = inputs[len(ARRAYS) : COUNT], inputs[-1]
        ctx.dtypes = [None if x is None else x.dtype for x in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [name for name, need in zip(ARRAYS, ctx.needs_input_grad, strict=False) if need]
        directions = dict(zip(DIFFERENTIABLE, cotangents, strict=True))
        found = hessian_product(_saved_request(ctx), directions, wanted)
        return *map(found.get, ARRAYS), *[None] * (len(ctx.needs_input_grad) - len(ARRAYS))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        dtypes = dict(zip(DIFFERENTIABLE, ctx.dtypes, strict=True))
        with forward_mode(True):
            found = hessian_product(
                arguments.each(_saved_request(ctx), passes.primal),
                dict(zip(ARRAYS, tangents, strict=False)),
                [name for name, dtype in dtypes.items() if dtype],
            )
            return tuple(found[k].to(dtype) if k in found else None for k, dtype in dtypes.items())

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *flat: Any) -> Any:
        return arguments.over_axis(Tied, info.batch_size, axes, flat)


def changed_in_place() -> TypeError:
    return TypeError(
        "this derivative needs the inputs of a rate, and one was changed in place after the call; "
        "pass the rate a clone of it"
    )


def _saved_request(ctx: Any) -> Request[Tensor]:
    if ctx.is_stale:
        raise changed_in_place()
    return arguments.unflatten((*ctx.saved_tensors, *ctx.settings))[0]


def tie(request: Request[Tensor], gradients: Tensors, is_stale: bool = False) -> Tensors:
    """The `gradients` of a request, as functions of its inputs."""
    inputs = request.rows1, request.rows2, request.membership, request.term_weights
    if not any(map(passes.may_vary, inputs)):
        return gradients
    flat = arguments.flatten(arguments.each(request, passes.settled), TOTAL_ALONE)
    return passes.apply("Tied", *flat, *gradients, is_stale)
