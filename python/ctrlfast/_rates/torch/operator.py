"""The rates as one differentiable PyTorch operator.

The forward pass computes the gradient from the same factorisation as the value, and the backward
pass scales it. There are three ways in, over the same two passes:

- Plain tensors go straight to the kernels, and `_Attach` puts the result in the graph.
- The registered operator `ctrlfast::rates` is what `torch.compile` records.
- `Rates` wraps that for `torch.func`, forward mode, dispatch modes and tensor subclasses.
"""

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ctrlfast._arrays.torch import TORCH, forward_mode, is_plain_autograd
from ctrlfast._arrays.torch_private import bare_apply, keeps_graph, version
from ctrlfast._rates import checks, execute, native, terms
from ctrlfast._rates.rows import kept
from ctrlfast._rates.terms import ARRAYS, CLASS_RATES, DIFFERENTIABLE, Request, Result, Wanted
from ctrlfast._rates.torch import arguments, curvature, passes
from ctrlfast._rates.torch.arguments import Tensors, each, flatten, unflatten

_arrays_of = attrgetter(*ARRAYS)


def rates(request: Request, wanted: Wanted) -> Result[Tensor]:
    """`execute.rates` for a request that is not checked yet, differentiable to any order."""
    if version is None:
        request = each(request, passes.settled)
    if not TORCH.is_eager():
        return _unusual(checks.check(TORCH, request), wanted)
    request, is_usual = native.checked(TORCH, request)
    if not is_usual:
        return _unusual(request, wanted)
    Z1, Z2, soft = request.rows1, request.rows2, request.membership
    needs1 = Z1.requires_grad
    needs2, needs3 = Z2 is not None and Z2.requires_grad, soft is not None and soft.requires_grad
    if not (needs1 or needs2 or needs3) or not torch.is_grad_enabled():
        return native.rates(TORCH, request, wanted)
    if wanted.gradient1 or request.terms is CLASS_RATES:
        return _unusual(request, wanted)
    result = native.rates(TORCH, request, Wanted(wanted.values, needs1, needs2, needs3))
    return Result(_attach(Z1, Z2, soft, (request, result)), result.values)


def _unusual(request: Request[Tensor], wanted: Wanted) -> Result[Tensor]:
    """Any checked request."""
    request, restore = passes.with_fixed_eps_sq(request)
    if request.terms == CLASS_RATES and any(map(passes.may_vary, _inputs(request))):
        # This backward pass reads the labels, or factors again.
        y = request.labels1
        request = (
            each(request, passes.settled) if y is None else request._replace(labels1=y.clone())
        )
    total, values, *gradients = _apply(request, passes.with_gradients(request, wanted))
    if not wanted.gradient1:
        return Result(total, values)
    return Result(total, values, *restore(curvature.tie(request, gradients)))


def _inputs(request: Request[Tensor]) -> Tensors:
    return request.rows1, request.rows2, request.membership


def _apply(request: Request[Tensor], wanted: Wanted) -> Sequence[Any]:
    if (torch.compiler.is_compiling() or torch.jit.is_tracing()) and is_plain_autograd():
        # The graph that is being recorded holds the bare operator.
        return torch.ops.ctrlfast.rates(*flatten(request, wanted))
    if not TORCH.is_eager() or not all(TORCH.is_plain(x) for x in request if isinstance(x, Tensor)):
        return passes.apply("Rates", *flatten(request, wanted))
    with torch.no_grad():
        result = Result(*passes.run(_job, request, wanted))
    if not any(map(passes.may_vary, _inputs(request))):
        return result
    output = _attach(*_inputs(request), (request, result))
    return result._replace(**{"values" if request.terms == CLASS_RATES else "total": output})


def _job(request: Request[Tensor], wanted: Wanted) -> Result[Tensor]:
    if request.term_weights is not None:
        shape = *request.rows1.shape[:-2], request.terms.size(request.n_classes)
        request = request.changed(["term_weights"], lambda x: x.double().expand(shape).contiguous())
    return execute.rates(TORCH, request, wanted)


def _compute(*flat: Any) -> tuple[Any, ...]:
    request, wanted = unflatten(flat)
    request = checks.check(TORCH, request)
    for Z, V in ((request.rows1, request.direction1), (request.rows2, request.direction2)):
        if V is not None and (Z is None or TORCH.floats(V, "a direction", Z).shape != Z.shape):
            raise ValueError("a direction must have the shape of its rows")
    return passes.run(_job, request, wanted)


def allocate(*flat: Any) -> tuple[Tensor | None, ...]:
    request, wanted = unflatten(flat)
    shapes = request.result_shapes(wanted)
    return tuple(None if shape is None else TORCH.empty(shape, request.rows1) for shape in shapes)


def _keep(ctx: Any, request: Request[Tensor], gradients: Tensors) -> None:
    """Keep the gradients, and watch the inputs. Saved, they could not be changed in place before
    a backward pass, although only a higher derivative reads them."""
    # With no way to watch them, saving them has PyTorch raise if they were changed.
    watched = [] if version else [x for x in request if isinstance(x, Tensor)]
    ctx.save_for_backward(*gradients, *watched)
    try:
        ctx.versions = _versions(request)
    except RuntimeError:
        # A tensor made in inference mode does not count its changes.
        if torch.is_inference_mode_enabled():
            return
        request = each(request, lambda x: x.clone() if x.is_inference() else x)
        ctx.versions = _versions(request)
    ctx.request = request


def _versions(request: Request[Tensor]) -> list[int]:
    arrays = _arrays_of(request) if version else ()
    return [version(x) for x in arrays if x is not None and type(x) is not float]


def _is_stale(ctx: Any) -> bool:
    return ctx.versions != _versions(ctx.request)


def unchanged_request(ctx: Any) -> Request[Tensor]:
    if _is_stale(ctx):
        raise curvature.changed_in_place()
    return ctx.request


def _pull_back(ctx: Any, cotangent: Tensor) -> Tensors:
    """The gradients for rows1, rows2 and membership, from the differentiable output's cotangent."""
    gradients, request = ctx.saved_tensors[:3], ctx.request
    if passes.factors_again(request):
        found = curvature.gradients_of(unchanged_request(ctx)._replace(term_weights=cotangent))
    else:
        needs = ctx.needs_input_grad[:3]
        if any(need and x is None for need, x in zip(needs, gradients, strict=True)):
            # The graph was recorded from inputs that needed no gradient.
            with torch.no_grad():
                gradients = _apply(unchanged_request(ctx), Wanted(False, *needs))[2:]
        saved = gradients
        if torch.is_grad_enabled() or not is_plain_autograd():
            gradients = curvature.tie(request, saved, _is_stale(ctx))
        if gradients is not saved and TORCH.is_eager() and _is_one(cotangent):
            # Tying has made copies, which the caller may have.
            found = [x if need else None for x, need in zip(gradients, needs, strict=True)]
        else:
            factor = _by_row(request, cotangent)
            triples = zip(gradients, _inputs(request), needs, strict=True)
            found = [passes.scale(g, factor, x) if need else None for g, x, need in triples]
    if not keeps_graph():
        ctx.request = None
    return found


def _by_row(request: Request[Tensor], cotangent: Tensor) -> Tensor:
    """The cotangent in a shape that multiplies the gradients."""
    if request.terms == CLASS_RATES:
        # Each row is in one term, so the cotangents scale the rows of the sum's gradient.
        return cotangent.gather(-1, _classes(request))[..., None]
    return cotangent[..., None, None] if cotangent.ndim else cotangent


def _is_one(cotangent: Tensor) -> bool:
    """Whether it is known to be constant and all ones, so that a pass over a gradient is spared."""
    if type(cotangent) is not Tensor or not cotangent.is_cpu or cotangent.requires_grad:
        return False
    try:
        return cotangent.item() == 1 if cotangent.numel() == 1 else bool((cotangent == 1).all())
    except RuntimeError:
        return False  # With `is_grads_batched`, it has an axis that cannot be read.


def _classes(request: Request) -> Tensor:
    """Each row's class, (..., n). A bad label has made the values NaN."""
    assert request.labels1 is not None
    return request.labels1.long().clamp(0, request.n_classes - 1).expand(request.rows1.shape[:-1])


def _push_forward(ctx: Any, tangents: Tensors) -> Tensor:
    """The tangent of the differentiable output."""
    request = each(ctx.request, passes.primal)
    Z, per_class = request.rows1, request.terms == CLASS_RATES
    shape, dtype = (*Z.shape[:-2], request.n_classes), TORCH.result_dtype(Z)
    if passes.factors_again(request):
        # The values are the gradient for the terms' weights.
        request = request._replace(term_weights=Z.new_ones(shape))
        directions = dict(zip(DIFFERENTIABLE, tangents, strict=False))
        found = curvature.hessian_product(request, directions, ["term_weights"])
        return found["term_weights"].to(dtype)
    gradients, masks = curvature.tie(request, ctx.saved_tensors), (request.mask1, request.mask2)
    triples = zip(gradients, tangents, (*masks, request.mask1), strict=False)
    by_row = [
        (g * kept(torch, t, m)).sum(-1) for g, t, m in triples if g is not None and t is not None
    ]
    if per_class:
        return by_row[0].new_zeros(shape).scatter_add(-1, _classes(request), by_row[0])
    return torch.cat(by_row, -1).sum(-1)


class _Attach(torch.autograd.Function):
    """Autograd's cost grows with the outputs, so this has only the differentiable one."""

    @staticmethod
    def forward(ctx: Any, Z1: Tensor, Z2: Any, soft: Any, call: tuple[Request, Result]) -> Any:
        request, result = call
        _keep(ctx, request, result[2:])
        ctx.factors_again = soft is not None and passes.factors_again(request)
        return result.values if request.terms == CLASS_RATES else result.total

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        is_last = not keeps_graph() and not torch.is_grad_enabled()
        is_plain = TORCH.is_eager() and type(cotangent) is Tensor
        if not is_last or not is_plain or ctx.factors_again:
            return *_pull_back(ctx, cotangent), None
        # Nothing else will read the gradients, so they are scaled where they lie, if at all.
        gradients = ctx.saved_tensors[:3]
        try:
            if not _is_one(cotangent):
                factor = _by_row(ctx.request, cotangent)
                gradients = [None if x is None else x.mul_(factor) for x in gradients]
        except RuntimeError:
            # With `is_grads_batched`, the products are larger than the gradients.
            return *_pull_back(ctx, cotangent), None
        ctx.request = None
        return *gradients, None


_attach = bare_apply(_Attach)


def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensors, also: Sequence = ()) -> None:
    """One output has a derivative, the total or the class rates. `also` numbers any others."""
    request, _ = unflatten(inputs)
    # Weights and directions serve a backward pass, which wants the gradients alone.
    is_inner = request.term_weights is not None or request.has_direction()
    ctx.output = None if is_inner else int(request.terms == CLASS_RATES)
    ctx.set_materialize_grads(False)
    constants = [x for i, x in enumerate(output) if i not in (ctx.output, *also)]
    ctx.mark_non_differentiable(*[x for x in constants if x is not None])
    ctx.save_for_forward(*output[2:5])
    _keep(ctx, request, output[2:5])


def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    needs = dict(zip(arguments.NAMES, ctx.needs_input_grad, strict=False))
    found: dict[str, Any] = {}
    if any(x is not None for x in cotangents[2:5]):
        along = dict(zip(DIFFERENTIABLE, cotangents[2:5], strict=True))
        wanted = [name for name, need in needs.items() if need]
        found = curvature.hessian_product(unchanged_request(ctx), along, wanted)
    if ctx.output is not None and (cotangent := cotangents[ctx.output]) is not None:
        for name, x in zip(DIFFERENTIABLE, _pull_back(ctx, cotangent), strict=True):
            found[name] = x + found[name] if name in found else x
    return *map(found.get, needs), *[None] * (len(ctx.needs_input_grad) - len(needs))


_NAME = "ctrlfast::rates"
torch.library.define(_NAME, f"({arguments.SCHEMA.format('')}) -> ({', '.join(['Tensor'] * 5)})")
torch.library.impl(_NAME, "default", _compute)
torch.library.register_fake(_NAME, allocate)
# An exported graph has lost `Tied`, so there the gradients must have their own derivative.
_with_gradients = functools.partial(setup_context, also=(2, 3, 4))
torch.library.register_autograd(_NAME, backward, setup_context=_with_gradients)


def _factors(A: Tensor, eps_tensor: Any, eps_number: Any, *settings: Any) -> tuple[Any, Any]:
    """`logdet` or `rate_from_moment`, as programs exported by an earlier release call them."""
    precision, backend, with_gradient = settings
    eps_sq = eps_number if eps_tensor is None else eps_tensor
    request = Request(terms.MATRICES, A, eps_sq=eps_sq, precision=precision, backend=backend)
    result = rates(request, Wanted(gradient1=with_gradient))
    return result.total, result.gradient1


torch.library.define(
    "ctrlfast::factors",
    "(Tensor matrices, Tensor? eps_tensor, float? eps_number, str precision, str backend, "
    "bool with_gradient) -> (Tensor, Tensor)",
)
torch.library.impl("ctrlfast::factors", "CompositeImplicitAutograd", _factors)


class Rates(arguments.FlatFunction):
    @staticmethod
    def forward(*flat: Any) -> tuple[Any, ...]:
        return passes.dispatch(torch.ops.ctrlfast.rates, *flat)

    setup_context = staticmethod(setup_context)
    backward = staticmethod(backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        with forward_mode():
            tangent = None if ctx.output is None else _push_forward(ctx, tangents)
        return tuple(tangent if i == ctx.output else None for i in range(len(Result._fields)))
