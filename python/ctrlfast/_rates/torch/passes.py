"""The steps of a forward and a backward pass that every operator takes."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ctrlfast._arrays.torch import PLAIN, TORCH, has_float64, is_plain_autograd, refusal
from ctrlfast._arrays.torch_private import dispatch_modes
from ctrlfast._rates import checks, execute, reference
from ctrlfast._rates.rows import with_constant_eps_sq
from ctrlfast._rates.terms import CLASS_RATES, Request, Wanted
from ctrlfast._rates.torch.arguments import FUNCTIONS, Tensors, each


def run(job: Callable[..., Tensors], request: Request[Tensor], *more: Any) -> tuple[Any, ...]:
    """`job(request, *more)` on real data."""
    like = request.rows1
    if isinstance(request.eps_sq, Tensor) and request.eps_sq.is_cpu:
        request = request._replace(eps_sq=checks.check_eps_sq(TORCH, request.eps_sq.item(), like))
    if execute.choose(TORCH, like, request.backend) is not reference:
        return tuple(job(request, *more))
    if not has_float64(like):
        # The precision contract needs float64, so such a device borrows the host's.
        request = each(request, Tensor.cpu)
    kind = like.device.type
    may_cast = torch.amp.is_autocast_available(kind)
    with torch.autocast(kind, enabled=False) if may_cast else contextlib.nullcontext():
        result = job(request._replace(backend="reference"), *more)
    return tuple(
        None if x is None else like.new_empty(x.shape, dtype=x.dtype).copy_(x) for x in result
    )


def dispatch(operator: Callable[..., Tensors], *arguments: Any) -> tuple[Any, ...]:
    """Call a registered operator. A subclass unwraps itself there, or is named as unable to."""
    try:
        return tuple(operator(*arguments))
    except (NotImplementedError, TypeError) as error:
        for x in arguments:
            if isinstance(x, Tensor) and type(x) not in PLAIN:
                raise refusal(x) from error
        raise


def apply(name: str, *arguments: Any) -> Any:
    """Apply the Function of this name, in a way that also compiles."""
    if torch.compiler.is_compiling():
        from ctrlfast._rates.torch import compiled

        return compiled.apply(name, *arguments)
    try:
        return FUNCTIONS[name].apply(*arguments)
    except RuntimeError as error:
        if "Functionalize rule" not in str(error):
            raise
        raise TypeError(
            "torch.func.functionalize takes no autograd.Function, and so no rate; call it outside"
        ) from error


def may_vary(x: Tensor | None) -> bool:
    """Whether anything may ask for a derivative with respect to `x`."""
    if x is None:
        return False
    return (x.requires_grad and torch.is_grad_enabled()) or not is_plain_autograd()


def factors_again(request: Request[Tensor]) -> bool:
    """The backward pass of soft class rates does, since each class has a gradient as large as Z."""
    return request.membership is not None and request.terms == CLASS_RATES


def with_gradients(request: Request[Tensor], wanted: Wanted) -> Wanted:
    """`wanted`, and each gradient that a derivative may need."""
    if factors_again(request):
        return wanted
    return Wanted(
        wanted.values,
        wanted.gradient1 or may_vary(request.rows1),
        wanted.gradient2 or may_vary(request.rows2),
        wanted.gradient_membership or may_vary(request.membership),
    )


def settled(x: Tensor) -> Tensor:
    """`x`, or a copy if it is a constant, which its owner may change before a backward pass."""
    return x if x.requires_grad else x.clone()


def promote(x: Tensor) -> Tensor:
    return x.double() if has_float64(x) else x.float()


def primal(x: Tensor) -> Tensor:
    """`x` without its innermost tangent. Only level 0 exists, and a compiler does not note it."""
    return forward_ad.unpack_dual(x, level=0).primal


def with_fixed_eps_sq(request: Request[Tensor]) -> tuple[Request, Callable[[Any], Any]]:
    """An equal request whose ε² has no derivative, and the map from its gradients to this one's."""
    eps_sq = request.eps_sq
    if isinstance(eps_sq, Tensor):
        if may_vary(eps_sq):
            constant = eps_sq.detach().clone()
            return with_constant_eps_sq(TORCH, each(request, settled), constant, Tensor.detach)
        return request._replace(eps_sq=eps_sq.detach()), list
    if eps_sq is None or not torch.compiler.is_compiling():
        return request, list
    from ctrlfast._rates.torch import compiled

    return request._replace(eps_sq=compiled.eps_sq_argument(eps_sq, request.rows1)), list


# A compiled backward pass refuses a second derivative only if it has kept an input that requires a
# gradient. This product cannot be seen through, so it makes the compiler keep the rows.
torch.library.define("ctrlfast::scale", "(Tensor gradient, Tensor factor, Tensor rows) -> Tensor")
torch.library.impl(
    "ctrlfast::scale", "default", lambda gradient, factor, _: (gradient * factor).contiguous()
)


def scale(gradient: Tensor, factor: Tensor, source: Tensor | None) -> Tensor:
    """The `gradient` for the input `source`, times a cotangent."""
    if source is None or torch.is_grad_enabled() or not dispatch_modes() or not is_plain_autograd():
        return gradient * factor
    return torch.ops.ctrlfast.scale(gradient, factor, source)
