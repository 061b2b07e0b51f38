"""Gradients that can be differentiated again.

The kernels' gradients are plain numbers. `tie` joins them to their inputs, with a product with the
Hessian as their derivative in both modes. Nothing is computed until that is asked for. For hard
labels that product is the kernels' work too, and is tied to its inputs in the same way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays.torch import forward_mode
from ctrlfast._rates import derivatives
from ctrlfast._rates.terms import DIFFERENTIABLE, MATRICES, ROWS, TOTAL_ALONE, Request, Wanted
from ctrlfast._rates.torch import arguments, passes
from ctrlfast._rates.torch.arguments import NAMES, Tensors


def _count(y: Tensor, k: int) -> Tensor:
    """The sizes (..., k) of the classes of labels (..., n), with no wait for a device."""
    y = y.long()
    return y.new_zeros((*y.shape[:-1], k + 1)).scatter_add(-1, y, torch.ones_like(y))[..., :k]


def _sum_over(function: Callable[[int], dict[str, Tensor]], n: int) -> dict[str, Tensor]:
    return functools.reduce(
        lambda a, b: {name: a[name] + b[name] for name in a}, map(function, range(n))
    )


OPERATIONS = derivatives.Operations(
    xp=torch,
    promote=passes.promote,
    constant=Tensor.detach,
    arange=lambda stop, like: torch.arange(stop, device=like.device),
    take=torch.take_along_dim,
    class_sizes=_count,
    triangle=lambda x: torch.linalg.qr(x, mode="r").R,
    solve=functools.partial(torch.linalg.solve_triangular, upper=True),
    cholesky=lambda x: torch.linalg.cholesky_ex(x).L,
    vjp=torch.func.vjp,
    sum_over=_sum_over,
)


def hessian_product(
    request: Request[Tensor], directions: dict[str, Tensor | None], wanted: Sequence[str]
) -> dict[str, Tensor]:
    """`derivatives.curvature`, on the kernels where they serve. A direction may be None."""
    along = {name: x for name, x in directions.items() if x is not None}
    if not along or not wanted:
        return {}
    if request.terms == MATRICES:
        # In float64, which autocast leaves alone.
        pair = passes.promote(gradients_of(request)[0]), passes.promote(along["rows1"])
        return {"rows1": derivatives.matrix_curvature(*pair, request.eps_sq is not None)}
    if request.membership is None and not request.has_direction():
        request = request._replace(direction1=along.get("rows1"), direction2=along.get("rows2"))
        call = arguments.flatten(request, Wanted(False, "rows1" in wanted, "rows2" in wanted))
        flat = *call, False, None, None, None
        varies = any(passes.may_vary(x) for x in request if isinstance(x, Tensor))
        found = passes.apply("Tied", *flat) if varies else Tied.forward(*flat)
        return {name: x for name, x in zip(ROWS, found, strict=False) if x is not None}
    try:
        return derivatives.curvature(OPERATIONS, request, along, wanted)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):
            raise
        raise TypeError(
            "this derivative of a rate cannot be taken under saved-tensor hooks; call the last "
            "backward outside save_on_cpu or checkpoint"
        ) from error


class Tied(arguments.FlatFunction):
    """Takes a flat call, whether its inputs have changed since, and its three gradients.

    A call that has a direction comes with None for each, and its products are computed here.
    """

    @staticmethod
    def forward(*flat: Any) -> tuple[Tensor | None, ...]:
        call, gradients = flat[:-4], flat[-3:]
        if all(x is None for x in gradients):
            return passes.dispatch(torch.ops.ctrlfast.rates, *call)[2:]
        return tuple(None if x is None else x.clone() for x in gradients)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
        *call, ctx.is_stale = inputs[:-3]
        tensors = [x if isinstance(x, Tensor) else None for x in call]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.settings = [None if isinstance(x, Tensor) else x for x in call]
        ctx.dtypes = [None if x is None else x.dtype for x in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = dict(zip(NAMES, ctx.needs_input_grad[:-4], strict=False))
        wanted = [name for name, need in needs.items() if need]
        directions = dict(zip(DIFFERENTIABLE, cotangents, strict=True))
        found = hessian_product(_saved_request(ctx), directions, wanted)
        return *map(found.get, needs), *[None] * 4

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        dtypes = dict(zip(DIFFERENTIABLE, ctx.dtypes, strict=True))
        with forward_mode():
            found = hessian_product(
                arguments.each(_saved_request(ctx), passes.primal),
                dict(zip(NAMES, tangents[:-4], strict=False)),
                [name for name, dtype in dtypes.items() if dtype],
            )
            return tuple(found[k].to(dtype) if k in found else None for k, dtype in dtypes.items())


def changed_in_place() -> TypeError:
    return TypeError(
        "this derivative needs the inputs of a rate, and one was changed in place after the call; "
        "pass the rate a clone of it"
    )


def _saved_request(ctx: Any) -> Request[Tensor]:
    if ctx.is_stale:
        raise changed_in_place()
    pairs = zip(ctx.saved_tensors, ctx.settings, strict=True)
    return arguments.unflatten([setting if x is None else x for x, setting in pairs])[0]


def tie(request: Request[Tensor], gradients: Tensors, is_stale: bool = False) -> Tensors:
    """The `gradients` of a request, as functions of its inputs."""
    inputs = request.rows1, request.rows2, request.membership, request.term_weights
    if not any(map(passes.may_vary, inputs)) or all(x is None for x in gradients):
        return gradients
    flat = arguments.flatten(arguments.each(request, passes.settled), TOTAL_ALONE)
    return passes.apply("Tied", *flat, is_stale, *gradients)


def gradients_of(request: Request[Tensor]) -> Any:
    """Factor again, for gradients that are functions of the request's inputs."""
    flat = arguments.flatten(request, Wanted(False, True, True, True))
    return tie(request, passes.apply("Rates", *flat)[2:])
