"""The rates as one differentiable PyTorch operator.

The forward pass computes the gradient from the same factorisation as the value, and the backward
pass scales it. There are three ways in, over the same two passes:

- `_Eager`, for plain tensors, calls the kernels directly. `_EagerTotal` is its commonest case.
- The registered operator `ctrlfast::rates` is what `torch.compile` records.
- `Transformed` wraps that operator for `torch.func`, dispatch modes and tensor subclasses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays import Library
from ctrlfast._arrays.torch import TORCH
from ctrlfast._rates import checks, operators
from ctrlfast._rates.terms import CLASS_RATES, Request, Result, Wanted
from ctrlfast.torch import _forward
from ctrlfast.torch._forward import TENSORS, flatten, unflatten

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None), float})
_TOTAL_ALONE = Wanted()

# Inside torch.func, `requires_grad` tells only of the innermost transform.
_is_transformed = torch._C._are_functorch_transforms_active


def is_plain_autograd() -> bool:
    """Whether a bare registered operator differentiates rightly here."""
    return not _is_transformed() and torch.autograd.forward_ad._current_level < 0


def _no_forward_mode(ctx: Any, *tangents: Any) -> Any:
    raise NotImplementedError("ctrlfast differentiates tensors in reverse mode only")


class _FirstOrder(torch.autograd.Function):
    """A gradient tied to its inputs, so that differentiating it fails and does not give zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, rows1: Any, rows2: Any, membership: Any, weights: Any) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Any, ...]:
        if not torch.compiler.is_compiling():
            raise RuntimeError(operators.NO_SECOND_DERIVATIVE)
        # A compiler traces a cotangent for each output, and later passes zeros for unused ones.
        torch._assert_async((cotangent == 0).all(), operators.NO_SECOND_DERIVATIVE)
        return (None,) * 5


def _first_order(gradients: Sequence[Any], *inputs: Any) -> Sequence[Any]:
    if not torch.is_grad_enabled():
        return gradients
    if not _is_transformed() and not any(x is not None and x.requires_grad for x in inputs):
        return gradients
    return [None if x is None else _FirstOrder.apply(x, *inputs) for x in gradients]


# A compiled backward pass refuses a second derivative only if it has kept an input that requires a
# gradient. This product cannot be seen through, so it makes the compiler keep the rows.
torch.library.define("ctrlfast::scale", "(Tensor gradient, Tensor factor, Tensor rows) -> Tensor")
torch.library.impl(
    "ctrlfast::scale", "default", lambda gradient, factor, _: (gradient * factor).contiguous()
)


def _scaled(inputs: Sequence[Any], gradients: Sequence[Any], factor: Tensor) -> list[Any]:
    if torch.is_grad_enabled():
        gradients = _first_order(gradients, *inputs)
    elif torch._C._len_torch_dispatch_stack():
        pairs = zip(gradients, inputs, strict=False)
        return [None if g is None else torch.ops.ctrlfast.scale(g, factor, x) for g, x in pairs]
    return [None if g is None else g * factor for g in gradients]


def save(ctx: Any, request: Request, outputs: Sequence[Any]) -> None:
    """Keep what `pull_back` needs. Only `class_rates` has differentiable term values."""
    per_class = request.terms == CLASS_RATES
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[x for x in outputs[1 + per_class :] if x is not None])
    ctx.settings = None
    if per_class and request.membership is not None:
        arguments = flatten(request, Wanted())
        ctx.save_for_backward(*arguments[:TENSORS])
        ctx.settings = arguments[TENSORS:]
    else:
        labels = request.labels1 if per_class else None
        inputs = request.rows1, request.rows2, request.membership, request.term_weights
        ctx.save_for_backward(labels, *inputs, *outputs[2:5])


def pull_back(ctx: Any, total: Any, values: Any, *unused: Any) -> list[Any]:
    """The gradients for rows1, rows2 and membership, from the cotangents of the outputs."""
    if total is None and values is None:
        return [None, None, None]
    saved = ctx.saved_tensors
    if ctx.settings is None and saved[0] is None:
        return _scaled(saved[1:5], saved[5:], total[..., None, None] if total.ndim else total)
    if total is not None:
        values = total[..., None] + (0 if values is None else values)
    if ctx.settings is not None:
        return _pull_back_soft_classes(unflatten((*saved, *ctx.settings))[0], values)
    # Each row is in one term, so the cotangents scale the rows of the sum's gradient.
    labels = saved[0].long().clamp(0, values.shape[-1] - 1).expand(saved[1].shape[:-1])
    return _scaled(saved[1:5], saved[5:], values.gather(-1, labels)[..., None])


def _pull_back_soft_classes(request: Request, cotangents: Tensor) -> list[Any]:
    """Every row is in every term. Factoring again spares a gradient for each class."""
    request = request._replace(
        term_weights=cotangents.expand(*cotangents.shape[:-1], request.n_classes)
    )
    wanted = Wanted(gradient1=True, gradient_membership=True)
    return list(rates(TORCH, request, wanted)[2:])


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, wanted: Wanted, *inputs: Any) -> tuple[Any, ...]:
        outputs = _forward.run(_forward.local, request, wanted)
        save(ctx, request, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, None, *pull_back(ctx, *cotangents)

    jvp = staticmethod(_no_forward_mode)


class _EagerTotal(torch.autograd.Function):
    """Autograd's cost grows with the outputs, and a training step needs only the total."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Request, Wanted], Z1: Tensor, Z2: Any, soft: Any) -> Tensor:
        total, _, *gradients = _forward.run(_forward.local, *call)
        ctx.save_for_backward(Z1, Z2, soft, None, *gradients)
        return total

    @staticmethod
    def backward(ctx: Any, total: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        return None, *_scaled(saved[:4], saved[4:], total[..., None, None] if total.ndim else total)

    jvp = staticmethod(_no_forward_mode)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    save(ctx, unflatten(inputs)[0], output)


def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    gradients = pull_back(ctx, *cotangents)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


torch.library.define("ctrlfast::rates", f"({_forward.ARGUMENTS}) -> ({', '.join(['Tensor'] * 5)})")
torch.library.impl("ctrlfast::rates", "default", _forward.compute)
torch.library.register_fake("ctrlfast::rates", _forward.allocate)
torch.library.register_autograd("ctrlfast::rates", backward, setup_context=_setup_context)


class Transformed(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(torch.ops.ctrlfast.rates(*arguments))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        """The mapped axis becomes the first batch axis."""
        size, settings, eps = info.batch_size, arguments[TENSORS:], TENSORS - 1
        tensors: list[Any] = [
            x if x is None else x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(arguments[:TENSORS], axes, strict=False)
        ]
        if axes[eps] is not None or tensors[0].ndim > checks.MAX_BATCH_AXES + 2:
            entries = ([None if x is None else x[i] for x in tensors] for i in range(size))
            results = zip(*(Transformed.apply(*entry, *settings) for entry in entries), strict=True)
            outputs = tuple(None if x[0] is None else torch.stack(x) for x in results)
        else:
            tensors[eps] = arguments[eps]
            for labels in (3, 4):
                while tensors[labels] is not None and tensors[labels].ndim < tensors[0].ndim - 1:
                    tensors[labels] = tensors[labels][:, None]
            outputs = Transformed.apply(*tensors, *settings)
        return outputs, tuple(None if x is None else 0 for x in outputs)

    setup_context = staticmethod(_setup_context)
    backward = staticmethod(backward)
    jvp = staticmethod(_no_forward_mode)


def with_gradients(request: Request, wanted: Wanted) -> Wanted:
    """`wanted`, and each gradient that a backward pass may scale."""
    _, Z1, Z2, _, _, membership = request[:6]
    if not torch.is_grad_enabled() or (membership is not None and request.terms == CLASS_RATES):
        return wanted
    hidden = _is_transformed()
    return Wanted(
        wanted.values,
        wanted.gradient1 or hidden or Z1.requires_grad,
        Z2 is not None and (wanted.gradient2 or hidden or Z2.requires_grad),
        membership is not None
        and (wanted.gradient_membership or hidden or membership.requires_grad),
    )


def _apply(request: Request, asked: Wanted) -> tuple[Any, ...]:
    wanted = with_gradients(request, asked)
    if torch.compiler.is_compiling():
        if is_plain_autograd():
            return torch.ops.ctrlfast.rates(*flatten(request, wanted))
        from ctrlfast.torch import _compiled

        return _compiled.transformed(*flatten(request, wanted))
    _, Z1, Z2, y1, y2, membership, _, eps_sq, _, _, weights = request
    if (
        _is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or Z1.is_meta
        or weights is not None
        or not _PLAIN.issuperset(map(type, (Z1, Z2, y1, y2, membership, eps_sq)))
    ):
        return Transformed.apply(*flatten(request, wanted))
    if asked == _TOTAL_ALONE:
        return _EagerTotal.apply((request, wanted), Z1, Z2, membership), None
    return _Eager.apply(request, wanted, Z1, Z2, membership)


def prepare_eps_sq(request: Request) -> Request:
    """A learnt ε² gets its gradient through the rows, since a rate depends on Z/ε alone."""
    eps_sq = request.eps_sq
    if not isinstance(eps_sq, Tensor):
        if eps_sq is None or not torch.compiler.is_compiling():
            return request
        from ctrlfast.torch import _compiled

        return request._replace(eps_sq=_compiled.eps_sq_argument(eps_sq, request.rows1))
    if not eps_sq.requires_grad and not _is_transformed():
        return request
    one = eps_sq.detach() / eps_sq
    Z1, Z2, dtype = request.rows1, request.rows2, TORCH.result_dtype(request.rows1)
    if request.terms == operators.MATRICES:
        # The symmetric gradient meets both triangles, and the caller may have filled only one.
        Z1 = Z1 + (one - 1) * (Z1.tril() + Z1.tril(-1).mT).detach().to(dtype)
    else:
        Z1, Z2 = (None if Z is None else Z.to(dtype) * one.sqrt() for Z in (Z1, Z2))
    return request._replace(rows1=Z1, rows2=Z2, eps_sq=eps_sq.detach())


def rates(library: Library, request: Request, wanted: Wanted) -> Result:
    """`execute.rates`, with a differentiable total."""
    request = prepare_eps_sq(request)
    outputs = _apply(request, wanted)
    if not any(wanted[1:]):
        return Result(outputs[0], outputs[1], None, None, None)
    inputs = request.rows1, request.rows2, request.membership, request.term_weights
    return Result(outputs[0], outputs[1], *_first_order(outputs[2:], *inputs))


def class_sizes(request: Request) -> Tensor:
    """Each class's rows or mass, with no wait for a device. A bad label makes the values NaN."""
    Z, y, k = request.rows1, request.labels1, request.n_classes
    dtype = TORCH.result_dtype(Z)
    if request.membership is not None:
        return request.membership.detach().sum(-2, dtype=dtype)
    if y is None:
        return Z.new_full((1,), Z.shape[-2], dtype=dtype)
    y = y.long().clamp(0, k - 1)
    return y.new_zeros((*y.shape[:-1], k)).scatter_add(-1, y, torch.ones_like(y)).to(dtype)
