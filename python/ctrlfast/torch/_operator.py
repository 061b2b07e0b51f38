"""The rates as one differentiable PyTorch operator.

The forward pass computes the gradient from the same factorisation as the value, and the backward
pass scales it. The gradient is an output, so that differentiating it again reaches `pull_back`,
which refuses. There are three ways in, over the same two passes:

- `_Eager`, for plain tensors, calls the kernels directly and costs least.
- The registered operator `ctrlfast::rates` is what `torch.compile` records.
- `_Transformed` wraps that operator for `torch.func`, dispatch modes and tensor subclasses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays import Library
from ctrlfast._arrays.torch import TORCH, has_float64
from ctrlfast._rates import checks, execute, operators
from ctrlfast._rates.terms import CLASS_RATES, Family, Request, Result, Terms, Wanted

# The differentiable inputs come first, in the order of their gradients.
ARGUMENTS = (
    "Tensor rows1, Tensor? rows2, Tensor? membership, Tensor? labels1, Tensor? labels2, "
    "Tensor? term_weights, Tensor? eps_tensor, float? eps_number, float[] terms, "
    "SymInt n_classes, str precision, str backend, bool[] wanted"
)
_TENSORS = 7
_PLAIN = (Tensor, torch.nn.Parameter, type(None), float)


def flatten(request: Request, wanted: Wanted) -> tuple[Any, ...]:
    """A call as the `ARGUMENTS` of a registered operator."""
    terms, rows1, rows2, labels1, labels2, membership, k, eps_sq, precision, backend, weights = (
        request
    )
    eps = (eps_sq, None) if isinstance(eps_sq, Tensor) else (None, eps_sq)
    numbers = [number for family in terms for number in family]
    arrays = rows1, rows2, membership, labels1, labels2, weights
    return *arrays, *eps, numbers, k, precision, backend, list(wanted)


def unflatten(arguments: Sequence[Any]) -> tuple[Request, Wanted]:
    rows1, rows2, membership, labels1, labels2, weights, eps_sq = arguments[:_TENSORS]
    eps_number, numbers, k, precision, backend, wanted = arguments[_TENSORS:]
    width = len(Family._fields)
    terms = Terms(*(Family(*numbers[at : at + width]) for at in range(0, len(numbers), width)))
    if eps_sq is None:
        eps_sq = eps_number
    return Request(
        terms, rows1, rows2, labels1, labels2, membership, k, eps_sq, precision, backend, weights
    ), Wanted(*wanted)


def _readable(x: Any) -> Any:
    """`x` with no pending negation, which the kernels would not see in its memory."""
    return x.resolve_neg() if isinstance(x, Tensor) else x


def run(job: Callable[..., Sequence[Any]], request: Request, wanted: Wanted) -> tuple[Any, ...]:
    """`job(TORCH, request, wanted)` for tensors that hold real data."""
    Z, eps_sq = request.rows1, request.eps_sq
    if isinstance(eps_sq, Tensor) and eps_sq.is_cpu:
        request = request._replace(eps_sq=checks.check_eps_sq(TORCH, eps_sq.item(), Z))
    if any(x is not None and x.is_neg() for x in (Z, request.rows2, request.membership)):
        request = Request(*map(_readable, request))
    if request.backend == "reference" or TORCH.missing_kernels(Z):
        return _run_reference(job, request, wanted)
    return tuple(job(TORCH, request, wanted))


def _run_reference(
    job: Callable[..., Sequence[Any]], request: Request, wanted: Wanted
) -> tuple[Any, ...]:
    device = request.rows1.device
    execute.choose(TORCH, request.rows1, request.backend)  # warns, or refuses "native"
    if not has_float64(request.rows1):
        # The precision contract needs float64, so such a device borrows the host's.
        request = Request(*(x.cpu() if isinstance(x, Tensor) else x for x in request))
    with torch.autocast(request.rows1.device.type, enabled=False):
        result = job(TORCH, request._replace(backend="reference"), wanted)
    return tuple(None if x is None else x.to(device).contiguous() for x in result)


def save(ctx: Any, request: Request, outputs: Sequence[Any]) -> None:
    """Keep what `pull_back` needs. Only `class_rates` has differentiable term values."""
    ctx.set_materialize_grads(False)
    ctx.settings = None
    if request.terms != CLASS_RATES:
        if outputs[1] is not None:
            ctx.mark_non_differentiable(outputs[1])
        ctx.save_for_backward(*outputs[2:5])
    elif request.membership is None:
        ctx.save_for_backward(outputs[2], request.labels1)
    else:
        arguments = flatten(request, Wanted())
        ctx.save_for_backward(*arguments[:_TENSORS])
        ctx.settings = arguments[_TENSORS:]


def _refuse_second_derivative(cotangent: Tensor) -> None:
    if type(cotangent) is Tensor:
        raise RuntimeError(operators.NO_SECOND_DERIVATIVE)
    # A compiler traces a cotangent for each output, and later passes zeros for the unused ones.
    torch._assert_async((cotangent == 0).all(), operators.NO_SECOND_DERIVATIVE)


def pull_back(ctx: Any, total: Any, values: Any, *gradients: Any) -> list[Any]:
    """The gradients for rows1, rows2 and membership, from the cotangent of each output."""
    for cotangent in gradients:
        if cotangent is not None:
            _refuse_second_derivative(cotangent)
    if values is not None:
        return _pull_back_classes(ctx, total, values)
    if total is None:
        return [None, None, None]
    if total.ndim:
        total = total[..., None, None]
    return [None if gradient is None else gradient * total for gradient in ctx.saved_tensors]


def _pull_back_classes(ctx: Any, total: Any, values: Tensor) -> list[Any]:
    if total is not None:
        values = values + total[..., None]
    if ctx.settings is None:
        # Each row is in one term, so the cotangents scale the rows of the sum's gradient.
        gradient, labels = ctx.saved_tensors
        labels = labels.long().clamp(0, values.shape[-1] - 1).expand(gradient.shape[:-1])
        return [gradient * values.gather(-1, labels)[..., None], None, None]
    request, _ = unflatten((*ctx.saved_tensors, *ctx.settings))
    wanted = Wanted(gradient1=True, gradient_membership=True)
    return list(_apply(request._replace(term_weights=values), wanted)[2:])


def _no_forward_mode(ctx: Any, *tangents: Any) -> Any:
    raise NotImplementedError("ctrlfast differentiates tensors in reverse mode only")


def _job(library: Library, request: Request, wanted: Wanted) -> Result:
    if request.term_weights is not None:
        request = request._replace(term_weights=request.term_weights.double().contiguous())
    return operators.run(library, request, wanted)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, wanted: Wanted, *inputs: Any) -> tuple[Any, ...]:
        outputs = run(_job, request, wanted)
        save(ctx, request, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, None, *pull_back(ctx, *cotangents), None

    jvp = staticmethod(_no_forward_mode)


def _compute(*arguments: Any) -> tuple[Any, ...]:
    return run(_job, *unflatten(arguments))


def allocate(*arguments: Any) -> tuple[Any, ...]:
    shapes = operators.result_shapes(*unflatten(arguments))
    return tuple(None if shape is None else TORCH.empty(shape, arguments[0]) for shape in shapes)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    save(ctx, unflatten(inputs)[0], output)


def _backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
    gradients = pull_back(ctx, *cotangents)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _map(call: Callable[..., Any], size: int, axes: Sequence[Any], *arguments: Any) -> Any:
    """`call` over a mapped axis, which becomes the first batch axis."""
    tensors = [
        x if x is None else x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(arguments[:_TENSORS], axes, strict=False)
    ]
    settings, eps = arguments[_TENSORS:], _TENSORS - 1
    if axes[eps] is not None or tensors[0].ndim > checks.MAX_BATCH_AXES + 2:
        entries = [
            call(*(None if x is None else x[i] for x in tensors), *settings) for i in range(size)
        ]
        outputs = [None if x[0] is None else torch.stack(x) for x in zip(*entries, strict=True)]
    else:
        tensors[eps] = arguments[eps]
        for at in (3, 4):
            while tensors[at] is not None and tensors[at].ndim < tensors[0].ndim - 1:
                tensors[at] = tensors[at][:, None]
        outputs = call(*tensors, *settings)
    return tuple(outputs), tuple(None if x is None else 0 for x in outputs)


torch.library.define("ctrlfast::rates", f"({ARGUMENTS}) -> ({', '.join(['Tensor'] * 5)})")
torch.library.impl("ctrlfast::rates", "default", _compute)
torch.library.register_fake("ctrlfast::rates", allocate)
torch.library.register_autograd("ctrlfast::rates", _backward, setup_context=_setup_context)
torch.library.register_vmap(
    "ctrlfast::rates",
    lambda info, axes, *arguments: _map(
        torch.ops.ctrlfast.rates, info.batch_size, axes, *arguments
    ),
)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(torch.ops.ctrlfast.rates(*arguments))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        return _map(_Transformed.apply, info.batch_size, axes, *arguments)

    setup_context = staticmethod(_setup_context)
    backward = staticmethod(_backward)
    jvp = staticmethod(_no_forward_mode)


def with_gradients(request: Request, wanted: Wanted) -> Wanted:
    """`wanted`, and each gradient that a backward pass may scale."""
    _, Z1, Z2, _, _, membership = request[:6]
    if not torch.is_grad_enabled() or (membership is not None and request.terms == CLASS_RATES):
        return wanted
    # Inside torch.func, `requires_grad` tells only of the innermost transform.
    hidden = torch._C._are_functorch_transforms_active()
    return Wanted(
        wanted.values,
        wanted.gradient1 or hidden or Z1.requires_grad,
        Z2 is not None and (wanted.gradient2 or hidden or Z2.requires_grad),
        membership is not None
        and (wanted.gradient_membership or hidden or membership.requires_grad),
    )


def _apply(request: Request, wanted: Wanted) -> tuple[Any, ...]:
    if torch.compiler.is_compiling():
        return torch.ops.ctrlfast.rates(*flatten(request, wanted))
    _, Z1, Z2, y1, y2, membership, _, eps_sq, _, _, weights = request
    if (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or Z1.is_meta
        or not all(type(x) in _PLAIN for x in (Z1, Z2, y1, y2, membership, eps_sq, weights))
    ):
        return _Transformed.apply(*flatten(request, wanted))
    return _Eager.apply(request, wanted, Z1, Z2, membership, weights)


def route_eps_gradient(request: Request) -> Request:
    """Let a learnt ε² get its gradient through the rows, since a rate depends on Z/ε alone."""
    eps_sq = request.eps_sq
    if not isinstance(eps_sq, Tensor):
        return request
    if not eps_sq.requires_grad and not torch._C._are_functorch_transforms_active():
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
    request = route_eps_gradient(request)
    return Result(*_apply(request, with_gradients(request, wanted)))


def factors(
    library: Library, A: Tensor, eps_sq: Any, precision: str, backend: str, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """`execute.factors`, with a differentiable value."""
    request = operators.matrix_request(A, eps_sq, precision, backend)
    result = rates(library, request, Wanted(gradient1=with_gradient))
    return result.total, result.gradient1
