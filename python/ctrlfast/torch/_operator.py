"""The rates as one differentiable PyTorch operator.

The forward pass computes the gradient from the same factorisation as the value, and the backward
pass scales it. There are three ways in, over the same two passes:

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

# Inside torch.func, `requires_grad` tells only of the innermost transform.
_is_transformed = torch._C._are_functorch_transforms_active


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


def save(ctx: Any, request: Request, outputs: Sequence[Any]) -> None:
    """Keep what `pull_back` needs. Only `class_rates` has differentiable term values."""
    per_class = request.terms == CLASS_RATES
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*[x for x in outputs[1 + per_class :] if x is not None])
    ctx.settings = None
    if per_class and request.membership is not None:
        arguments = flatten(request, Wanted())
        ctx.save_for_backward(*arguments[:_TENSORS])
        ctx.settings = arguments[_TENSORS:]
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
        scale = total[..., None, None] if total.ndim else total
        return [None if x is None else x * scale for x in _first_order(saved[5:], *saved[1:5])]
    if total is not None:
        values = total[..., None] + (0 if values is None else values)
    if ctx.settings is not None:
        return _pull_back_soft_classes(unflatten((*saved, *ctx.settings))[0], values)
    # Each row is in one term, so the cotangents scale the rows of the sum's gradient.
    gradient = _first_order(saved[5:], *saved[1:5])[0]
    labels = saved[0].long().clamp(0, values.shape[-1] - 1).expand(gradient.shape[:-1])
    return [gradient * values.gather(-1, labels)[..., None], None, None]


def _pull_back_soft_classes(request: Request, cotangents: Tensor) -> list[Any]:
    """Every row is in every term. Factoring again spares a gradient for each class."""
    request = request._replace(
        term_weights=cotangents.expand(*cotangents.shape[:-1], request.n_classes)
    )
    wanted = Wanted(gradient1=True, gradient_membership=True)
    return list(rates(TORCH, request, wanted)[2:])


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
        return None, None, *pull_back(ctx, *cotangents)

    jvp = staticmethod(_no_forward_mode)


def _compute(*arguments: Any) -> tuple[Any, ...]:
    return run(_job, *unflatten(arguments))


def allocate(*arguments: Any) -> tuple[Any, ...]:
    shapes = operators.result_shapes(*unflatten(arguments))
    return tuple(None if shape is None else TORCH.empty(shape, arguments[0]) for shape in shapes)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    save(ctx, unflatten(inputs)[0], output)


def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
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
torch.library.register_autograd("ctrlfast::rates", backward, setup_context=_setup_context)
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


def _apply(request: Request, wanted: Wanted) -> tuple[Any, ...]:
    if torch.compiler.is_compiling():
        return torch.ops.ctrlfast.rates(*flatten(request, wanted))
    _, Z1, Z2, y1, y2, membership, _, eps_sq, _, _, weights = request
    if (
        _is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or Z1.is_meta
        or weights is not None
        or not all(type(x) in _PLAIN for x in (Z1, Z2, y1, y2, membership, eps_sq))
    ):
        return _Transformed.apply(*flatten(request, wanted))
    return _Eager.apply(request, wanted, Z1, Z2, membership)


def route_eps_gradient(request: Request) -> Request:
    """Let a learnt ε² get its gradient through the rows, since a rate depends on Z/ε alone."""
    eps_sq = request.eps_sq
    if not isinstance(eps_sq, Tensor):
        return request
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
    request = route_eps_gradient(request)
    outputs = _apply(request, with_gradients(request, wanted))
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
