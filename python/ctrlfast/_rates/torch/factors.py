"""`logdet` and `rate_from_moment` as one differentiable PyTorch operator.

Every higher derivative is a product of gradients, so the gradient is a differentiable output, and
all that is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctrlfast._arrays.torch import TORCH, forward_mode
from ctrlfast._arrays.torch_private import bare_apply, dispatch_modes
from ctrlfast._rates import checks, execute
from ctrlfast._rates.derivatives import matrix_curvature
from ctrlfast._rates.torch import arguments, passes

Outputs = tuple[Tensor, Tensor | None]


class _Job(NamedTuple):
    matrices: Tensor
    eps_sq: Tensor | float | None
    precision: str
    backend: str
    with_gradient: bool


def _compute(A: Tensor, eps_tensor: Tensor | None, eps_number: float | None, *rest: Any) -> Any:
    A = checks.check_square(TORCH, A, "A")
    job = _Job(A, eps_number if eps_tensor is None else eps_tensor, *rest)
    return passes.run(lambda job: execute.factors(TORCH, *job), job, A)


def _allocate(A: Tensor, *rest: Any) -> Outputs:
    return TORCH.empty(A.shape[:-2], A), TORCH.empty(A.shape, A) if rest[-1] else None


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Outputs) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], inputs[0] if dispatch_modes() or output[1] is None else None)
    ctx.save_for_forward(output[1])
    ctx.settings = inputs[1:-1]
    ctx.of_moment = inputs[1] is not None or inputs[2] is not None


def _backward(ctx: Any, of_value: Tensor | None, of_gradient: Tensor | None) -> tuple[Any, ...]:
    gradient, A = ctx.saved_tensors
    if gradient is None:
        # The graph was recorded from a matrix that needed no gradient.
        gradient = torch.ops.ctrlfast.factors(A, *ctx.settings, True)[1]
    found = None if of_value is None else passes.scale(gradient, of_value[..., None, None], A)
    if of_gradient is not None:
        second = _curvature(gradient, of_gradient, ctx.of_moment)
        found = second if found is None else found + second
    return found, *[None] * 5


def _curvature(gradient: Tensor, direction: Tensor, of_moment: bool) -> Tensor:
    """In float64, which autocast leaves alone."""
    precise = passes.promote(gradient), passes.promote(direction)
    return matrix_curvature(*precise, of_moment).to(gradient.dtype)


_NAME = "ctrlfast::factors"
torch.library.define(
    _NAME,
    "(Tensor matrices, Tensor? eps_tensor, float? eps_number, str precision, str backend, "
    "bool with_gradient) -> (Tensor, Tensor)",
)
torch.library.impl(_NAME, "default", _compute)
torch.library.register_fake(_NAME, _allocate)
torch.library.register_autograd(_NAME, _backward, setup_context=_setup_context)


@passes.compilable
class Factors(torch.autograd.Function):
    @staticmethod
    def forward(*flat: Any) -> tuple[Any, ...]:
        if TORCH.is_eager() and all(TORCH.is_plain(x) for x in flat[:2] if x is not None):
            return _compute(*flat)
        return passes.dispatch(torch.ops.ctrlfast.factors, *flat)

    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *unused: None) -> Outputs:
        (gradient,) = ctx.saved_tensors
        with forward_mode():
            return (gradient * tangent).sum((-2, -1)), _curvature(gradient, tangent, ctx.of_moment)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *flat: Any) -> Any:
        return arguments.over_axis(Factors, info.batch_size, axes, flat, eps_sq=1, by_row=())


_eagerly = bare_apply(Factors)


def factors(
    A: Tensor, eps_sq: Tensor | float | None, precision: str, backend: str, with_gradient: bool
) -> Outputs:
    """`execute.factors` for checked tensors, differentiable to any order."""
    eps_sq, one = passes.fixed_eps_sq(eps_sq, A)
    if one is not None:
        # The rate depends on S/ε² alone. The caller may have filled only the lower triangle, and
        # the symmetric gradient meets both.
        A = A.to(TORCH.result_dtype(A))
        mirrored = (A.tril() + A.tril(-1).mT).detach()
        A = (mirrored + (A - A.detach()).nan_to_num()) * one
    varies = passes.may_vary(A)
    flat = A, *arguments.split_eps_sq(eps_sq), precision, backend, with_gradient or varies
    if passes.is_recording():
        value, gradient = torch.ops.ctrlfast.factors(*flat)
    elif not TORCH.is_eager():
        value, gradient = passes.apply("Factors", *flat)
    else:
        value, gradient = _eagerly(*flat) if varies else Factors.forward(*flat)
    if not with_gradient:
        return value, None
    if one is not None:
        return value, gradient * one
    return value, gradient.clone() if varies else gradient
