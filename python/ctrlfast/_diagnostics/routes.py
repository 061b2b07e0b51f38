"""What `ctrlfast check` runs: inputs for each route through the kernels and the frameworks."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ctrlfast import _native
from ctrlfast._arrays import Array, library_of, to_host
from ctrlfast._diagnostics import cases, implementations
from ctrlfast._diagnostics.cases import Case, Errors, Workload, as_float64, errors_of, reduction
from ctrlfast._diagnostics.frameworks import Framework, framework
from ctrlfast._diagnostics.isolation import Unavailable
from ctrlfast._rates import api, execute, native, terms, tuning
from ctrlfast._rates.moments import ClassMoments

# Runs a workload on a library's arrays, and compares the result with the exact one.
Comparison = Callable[[Workload, Framework], Errors]


def main_job(workload: Workload, library: Framework) -> Errors:
    return implementations.ours(workload, library).errors(workload)


def _against_reference(outputs: Callable[[Workload, Any, str], tuple[Array, ...]]) -> Comparison:
    """Compares `outputs(workload, put, backend)` on the kernels and on the float64 reference."""
    return lambda workload, library: errors_of(
        outputs(workload, library.put, "native"), outputs(workload, as_float64, "reference")
    )


@_against_reference
def _soft(workload: Workload, put: Any, backend: str) -> tuple[Array, ...]:
    case, (Z, _, mask) = workload.case, workload.inputs(put)
    weights = put(cases.gaussian_rows(case.n, len(case.sizes), dtype=case.dtype) ** 2)
    value, gradients = api.rate_reduction(
        Z, membership=weights, mask=mask, return_grad=True, backend=backend, **case.options
    )
    return value, *gradients


@_against_reference
def _two_inputs(workload: Workload, put: Any, backend: str) -> tuple[Array, ...]:
    inputs = map(put, (workload.rows[0], workload.rows[0, workload.shuffle], workload.labels))
    value, gradients = api.ctrl_objective(*inputs, eps_sq=0.5, return_grad=True, backend=backend)
    return value, *gradients


@_against_reference
def _moments(workload: Workload, put: Any, backend: str) -> tuple[Array, ...]:
    rows = workload.rows[0]
    Z, y, A = map(put, (rows, workload.labels, rows.T @ rows / len(rows)))
    sums = ClassMoments(len(workload.case.sizes), backend=backend).update(Z, y)
    value, gradient = api.rate_from_moment(A, eps_sq=0.5, return_grad=True, backend=backend)
    return value, gradient, sums.moments, *api.logdet(A, return_grad=True, backend=backend)


def _reference(workload: Workload, library: Framework) -> Errors:
    """The reference itself, against the definition."""
    Z, (n, d) = as_float64(workload.rows), workload.rows.shape[1:]
    alpha = d / (n * workload.case.eps_sq)
    A = np.eye(d) + alpha * Z.mT @ Z
    actual = workload.rate(*workload.inputs(library.put), "reference")
    exact = np.linalg.slogdet(A)[1] / 2, alpha * Z @ np.linalg.inv(A)
    return errors_of(actual, exact)


def _replayed(workload: Workload, library: Framework) -> Errors:
    """Capture on other rows. Arrays made after the capture must come through a replay untouched."""
    Z, (_, y, mask) = library.put(workload.rows[:, workload.shuffle]), workload.inputs(library.put)
    replay, outputs = library.capture(partial(workload.rate, Z, y, mask, "native"))
    Z[...] = library.put(workload.rows)
    with library.side_stream:
        others = [library.put(np.ones(1 << size, np.float32)) for size in range(21, 5, -1)]
    library.wait()
    replay()
    replay()
    library.wait()
    if not all((to_host(x) == 1).all() for x in others):
        raise RuntimeError("a replay wrote into an array that is not its own")
    return workload.errors(outputs)


def _hessian_product(workload: Workload, library: Framework) -> Errors:
    """The gradient's derivative in a direction, as each library's user would ask for it."""

    def directly(Z: Array, y: Array, mask: Array, V: Array, backend: str) -> Array:
        rate = terms.CODING_RATE if y is None else terms.RATE_REDUCTION
        request = terms.Request(rate, Z, labels1=y, mask1=mask, backend=backend, **options)
        request = native.checked(library_of(Z), request)[0]._replace(direction1=V)
        return execute.rates(library_of(Z), request, terms.Wanted(gradient1=True)).gradient1

    def total(Z: Array) -> Array:
        rate: Any = api.coding_rate if y is None else partial(api.rate_reduction, y=y)
        return rate(Z, mask=mask, backend="native", **options).sum()

    options, xp = workload.case.options, library.xp
    direction = cases.gaussian_rows(*workload.rows.shape, dtype=workload.case.dtype, seed=1)
    (Z, y, mask), V = workload.inputs(library.put), library.put(direction)
    if library.module == "torch":
        product = xp.autograd.functional.vhp(total, Z, V)[1]
    elif library.module == "jax":
        product = xp.jvp(xp.grad(total), [Z], [V])[1]
    else:
        product = directly(Z, y, mask, V, "native")
    exact = directly(*workload.inputs(as_float64), as_float64(direction), "reference")
    return Errors(0.0, cases.relative_error(product, exact))


def _torch_loss(workload: Workload, library: Framework, compiled: bool = False) -> Errors:
    from ctrlfast.torch import MCR2Loss

    loss: Callable[..., Any] = MCR2Loss(backend="native", **workload.case.options)
    if compiled:
        # This backend traces both passes, and needs no C++ compiler.
        loss = library.xp.compile(loss, backend="aot_eager", fullgraph=True)
    Z, y, mask = workload.inputs(library.put)
    value = -loss(Z.requires_grad_(), y, mask=mask)
    value.backward()
    return workload.errors([value[None], Z.grad])


def _jax_loss(workload: Workload, library: Framework, compiled: bool = False) -> Errors:
    from ctrlfast.jax import mcr2_loss

    def loss(Z: Array, y: Array, mask: Array) -> Any:
        return mcr2_loss(Z, y, mask=mask, backend="native", **workload.case.options)

    run = library.xp.vmap(library.xp.value_and_grad(loss), (0, None, 0))
    outputs = (library.compile(run) if compiled else run)(*workload.inputs(library.put))
    return workload.errors([-x for x in outputs])


class Route(NamedTuple):
    name: str
    cases: tuple[Case, ...]
    job: Comparison = main_job
    settings: Mapping[str, int] = {}  # of the CUDA kernels, which make small inputs take the route


NEVER = 1 << 40
_FUSED = {"fused_work": NEVER}
STAGED = {"fused_work": 0, "fused_batch_percent": NEVER}
_SMALL_TILES = STAGED | {"large_tile_percent": NEVER}
_LARGE_TILES = STAGED | {"large_tile_percent": 0, "large_tile_padding_percent": 201}
_SHARING = STAGED | {"sharing_work": 1, "one_block_sort_rows": 0}

_TINY = (Case(37, 7, 20), Case(37, 40, 13), Case(5, 31, 33))
_SMALL = (Case(1, 50, 40), Case(2, 64, 256), Case(2, 130, 90), Case(2, 100, 300), Case(1, 200, 128))
_LONG = (Case(1, 700, 30), Case(2, 50, 900), Case(1, 300, 150))
_LARGE = (Case(1, 300, 200), Case(1, 257, 270))
_CLASSES = (reduction(51, 40, 3), Case(2, 200, 70, (1, 9, 40, 150)))
_LONG_CLASSES = (Case(1, 1500, 48, (1000, 300, 170, 30)),)
# Float32 alone misses its limits on these.
_COLLAPSED = tuple(
    replace(case, rank=1, eps_sq=1e-3) for case in (Case(2, 50, 40), reduction(400, 170, 2))
)
_TYPICAL = (Case(1, 50, 40), reduction(300, 64, 4))
_MIXED = (*_TINY[:2], *_SMALL[1:3], _LONG[0], *_CLASSES, reduction(150, 200, 2))
_NORMALIZED = tuple(replace(case, normalize=True) for case in _MIXED)
_MASKED = tuple(replace(case, masked=True) for case in _MIXED[::2] + _NORMALIZED[1::2])
_SECOND_ORDER = _MIXED[1::2] + _NORMALIZED[::2] + _MASKED[4:]


def _padded(case: Case) -> Case:
    return replace(case, normalize=True, masked=True)


def _also_padded(chosen: tuple[Case, ...]) -> tuple[Case, ...]:
    """CUDA has kernels of its own for masked and normalised rows, so its routes run both kinds."""
    return (*chosen, _padded(chosen[0]))


_PADDED = (_padded(_TYPICAL[1]),)
_ON_EVERY_DEVICE = (
    Route("normalized rows", _NORMALIZED),
    Route("masks", _MASKED),
    Route("second derivatives", _SECOND_ORDER, _hessian_product),
    Route("classes", _CLASSES),
    Route("long classes", _also_padded(_LONG_CLASSES), settings=_SHARING),
    # Normalised rows on one line would have no gradient to compare.
    Route("float64 redo", (*_COLLAPSED, *(_padded(replace(c, rank=2)) for c in _COLLAPSED))),
    Route("soft classes", _also_padded((reduction(150, 40, 3), reduction(20, 70, 4))), _soft),
    Route("two inputs", (reduction(51, 40, 3), reduction(300, 24, 3)), _two_inputs),
    Route("moments and logdet", (reduction(400, 40, 3), reduction(400, 170, 2)), _moments),
    Route(
        "decoder, small", (cases.decoder_step(51, 50, 40, 3),), main_job, {"resident_decoder": 1}
    ),
    Route("decoder, general", (cases.decoder_step(80, 90, 70, 2),)),
)

KERNEL_ROUTES = {
    "cpu": (
        Route("tiny terms", _TINY),
        Route("small terms", _SMALL),
        Route("long terms", (*_LONG, Case(1, 9000, 20))),
        Route("large terms", _LARGE),
        *_ON_EVERY_DEVICE,
    ),
    "cuda": (
        Route("fused, by warps", _also_padded(_TINY), settings=_FUSED | {"warp_terms": 0}),
        Route("fused, by blocks", _also_padded(_SMALL), settings=_FUSED | {"warp_terms": NEVER}),
        Route("staged", _also_padded(_LONG), settings=_SMALL_TILES),
        Route("staged, large tiles", _also_padded(_LONG), settings=_LARGE_TILES),
        Route("staged, by panels", _also_padded(_LARGE), settings=_SMALL_TILES),
        *_ON_EVERY_DEVICE,
    ),
}
_TENSOR_CORES = {"tensor_cores_float32": 1, "tensor_cores_float64": 1}
TENSOR_CORE_ROUTES = tuple(
    Route(f"tensor cores, {name}", chosen, job, settings | _TENSOR_CORES)
    for name, chosen, job, settings in [
        ("small tiles", _also_padded(_LONG + _LARGE), main_job, _SMALL_TILES),
        ("large tiles", _LONG, main_job, _LARGE_TILES),
        ("classes", _CLASSES + _LONG_CLASSES + _COLLAPSED, main_job, _SHARING),
        ("second derivatives", _SECOND_ORDER, _hessian_product, STAGED),
    ]
)
REFERENCE = Route("reference backend", (Case(2, 50, 40), Case(2, 20, 30)), _reference)
REPLAY = Route("graph replay", (*_TYPICAL, reduction(400, 170, 2), *_PADDED), _replayed)
FRAMEWORK_ROUTES = {
    "NumPy": (REFERENCE,),
    "CuPy": (REFERENCE,),
    "PyTorch": (
        Route("rates", _TYPICAL),
        Route("loss and backward", _TYPICAL[1:], _torch_loss),
        Route("loss, normalized and masked", _PADDED, _torch_loss),
        Route("gradient of a gradient", _TYPICAL + _PADDED, _hessian_product),
        Route("loss under compile", _TYPICAL[1:], partial(_torch_loss, compiled=True)),
    ),
    "JAX": (
        Route("rates under jit", _TYPICAL),
        Route("loss, grad and vmap", _CLASSES[1:], _jax_loss),
        Route("loss, normalized and masked", _PADDED, _jax_loss),
        Route("jvp of grad", _TYPICAL + _PADDED, _hessian_product),
        Route("loss under jit", _CLASSES[1:], partial(_jax_loss, compiled=True)),
    ),
}


@contextlib.contextmanager
def _forced(route: Route, device: str, isa: str | None) -> Iterator[None]:
    if device == "cuda":
        known = tuning.settings()
        if any(value > known[name].most for name, value in route.settings.items()):
            raise Unavailable("this GPU has none")
        with tuning.overridden(route.settings):
            yield
        return
    before = _native.cpu_isa()
    _native.set_cpu_isa(isa or before)
    try:
        yield
    finally:
        _native.set_cpu_isa(before)


_workload = lru_cache(maxsize=128)(Workload)


def worst_errors(
    routes: tuple[Route, ...], library_name: str, device: str, isa: str | None = None
) -> dict[str, Errors]:
    """By input type, the largest errors on these routes. A NaN counts as the largest."""
    worst = {}
    for dtype in cases.LIMITS:
        library, found = framework(library_name, device, dtype), []
        for route in routes:
            with _forced(route, device, isa):
                found += [
                    route.job(_workload(replace(c, dtype=dtype)), library) for c in route.cases
                ]
        worst[dtype] = Errors(*map(float, np.max(found, axis=0)))
    return worst
