"""A training step's whole loss: from raw rows, on a padded batch, and under a gradient penalty."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import ctrlfast as cf
from bench import report
from bench.kernels.results import Timings, times
from ctrlfast._arrays import to_host
from ctrlfast._diagnostics import bench, timing
from ctrlfast._diagnostics.cases import WHOLE_STEP, Case, errors_of, gaussian_rows
from ctrlfast._diagnostics.frameworks import framework
from ctrlfast._diagnostics.isolation import Worker
from ctrlfast._diagnostics.reports import microseconds

EPS_SQ = 0.5
LIBRARIES = ("PyTorch", "JAX")
# Shapes beside the standard ones, none of which is a multiple of a vector's length.
NEIGHBOURS = [
    Case(*shape, normalize=True) for shape in [(3, 70, 300), (1, 1500, 100), (3000, 50, 28)]
]
PADDED = 64, 128, 768
PENALTIES = [(1000, 128, 10), (1000, 128, 100), (256, 512, 4)]

Loss = Callable[[Any], Any]


def _differentiated(name: str, loss: Loss) -> Callable[[Any], tuple[Any, Any]]:
    """The value and gradient of a scalar loss, by the framework's own differentiation."""
    xp = framework(name, "cpu").xp
    if name == "JAX":
        return xp.value_and_grad(loss)

    def run(Z: Any) -> tuple[Any, Any]:
        is_inner = Z.requires_grad
        Z = Z if is_inner else Z.detach().requires_grad_()
        value = loss(Z)
        return value, xp.autograd.grad(value, Z, create_graph=is_inner)[0]

    return run


def _seconds(name: str, steps: list[Callable[..., Any]], *inputs: np.ndarray) -> list[float]:
    library = framework(name, "cpu")
    arrays = [library.put(x) for x in inputs]
    compiled = [library.compile(step) for step in steps]
    timers = [library.eager_timer(lambda step=step: step(*arrays)) for step in compiled]
    return timing.best_turns(timers, 0.04, 7, at_least=2)


def _check(
    name: str, step: Callable[..., Any], exact: tuple[Any, Any], *inputs: np.ndarray
) -> None:
    library = framework(name, "cpu")
    outputs = library.compile(step)(*map(library.put, inputs))
    errors = errors_of([to_host(x) for x in outputs], exact)
    if not errors.worst < 1e-3:
        raise AssertionError(f"a step is wrong in {name}: {errors}")


def through_autograd(name: str, case: Case) -> float:
    """Seconds for the normalised rate when the framework asks for its gradient."""
    Z = 3 * gaussian_rows(case.batch, case.n, case.d, dtype="float32")
    Z = Z[0] if case.batch == 1 else Z

    def loss(Z: Any) -> Any:
        rates = cf.coding_rate(Z, eps_sq=EPS_SQ, normalize=True)
        return rates.sum() if rates.ndim else rates

    step = _differentiated(name, loss)
    rates, gradient = cf.coding_rate(
        Z.astype(float), eps_sq=EPS_SQ, normalize=True, return_grad=True
    )
    _check(name, step, (np.sum(rates), gradient), Z)
    return _seconds(name, [step], Z)[0]


def padded(name: str) -> list[float]:
    """Seconds with no mask, and with one that keeps from 16 rows to all of them."""
    batch, n, _ = PADDED
    Z = gaussian_rows(*PADDED, dtype="float32")
    mask = np.arange(n) < np.linspace(16, n, batch).round()[:, None]

    def masked(Z: Any, mask: Any, **options: Any) -> Any:
        return cf.coding_rate(Z, mask=mask, eps_sq=EPS_SQ, return_grad=True, **options)

    _check(name, masked, masked(Z.astype(float), mask, backend="reference"), Z, mask)
    return _seconds(name, [lambda Z, _: masked(Z, None), masked], Z, mask)


def penalty(name: str, n: int, d: int, k: int) -> list[float]:
    """Seconds for ΔR + ‖∇ΔR‖² and its gradient, in plain operations and with ctrlfast."""
    library = framework(name, "cpu")
    xp = library.xp.numpy if name == "JAX" else library.xp
    Z, labels = gaussian_rows(n, d, dtype="float32"), np.random.default_rng(0).permutation(n) % k
    y = library.put(labels)
    classes = [library.put(np.flatnonzero(labels == j)) for j in range(k)]

    def rate(Z: Any) -> Any:
        gram = Z @ Z.T if len(Z) < d else Z.T @ Z
        shifted = xp.eye(len(gram), dtype=Z.dtype) + d / (len(Z) * EPS_SQ) * gram
        return xp.log(xp.linalg.cholesky(shifted).diagonal()).sum()

    def plain(Z: Any) -> Any:
        if name == "JAX":  # A loop over the classes would be slower.
            return rate(Z) - library.xp.vmap(rate)(Z[xp.stack(classes)]).mean()
        return rate(Z) - sum(rate(Z[rows]) for rows in classes) / k

    def ours(Z: Any) -> Any:
        return cf.rate_reduction(Z, y, n_classes=k, eps_sq=EPS_SQ)

    def step_of(loss: Loss) -> Callable[[Any], Any]:
        def penalised(Z: Any) -> Any:
            value, gradient = _differentiated(name, loss)(Z)
            return value + (gradient**2).sum()

        return _differentiated(name, penalised)

    steps = [step_of(plain), step_of(ours)]
    _check(name, steps[1], tuple(map(to_host, steps[0](library.put(Z)))), Z)
    return _seconds(name, steps, Z)


def _cells(baseline: float | None, *ours: float | None) -> list[str]:
    ratios = [baseline / seconds if baseline and seconds else None for seconds in ours]
    return [
        microseconds(baseline),
        microseconds(ours[0]),
        f"**{times(ratios[0])}**",
        *map(times, ratios[1:]),
    ]


def measure(worker: Worker, only: str) -> tuple[str, dict[Case, Timings]]:
    """The two tables, and the timings of the first."""
    results, rows = {}, []
    for case in (case for case in (*WHOLE_STEP, *NEIGHBOURS) if only in case.name):
        found = results[case] = Timings(bench.measure(worker, case, "cpu", LIBRARIES, quick=True))
        row = [f"{case.batch}, {case.n}, {case.d}"]
        for name in LIBRARIES:
            automatic = worker.run(through_autograd, name, case)
            row += _cells(found.seconds(name, "tuned"), found.seconds(name), automatic)
        rows.append(row)
        print(*row, sep=" | ", flush=True)
    header = ["Rate, normalised", "Tuned PyTorch", "Tensors", "Ratio", "By autograd"]
    header += ["Tuned JAX", "JAX arrays", "Ratio", "By `jax.grad`"]
    text = report.table(header, rows)

    work = {"masked rate {}, {}, {}".format(*PADDED): (padded, ())}
    work |= {"gradient penalty {}, {}, {}".format(*shape): (penalty, shape) for shape in PENALTIES}
    rows = [
        [label, *(c for name in LIBRARIES for c in _cells(*worker.run(job, name, *shape)))]
        for label, (job, shape) in work.items()
        if only in label
    ]
    header = [
        "Work",
        "Baseline, PyTorch",
        "Tensors",
        "Ratio",
        "Baseline, JAX",
        "JAX arrays",
        "Ratio",
    ]
    return f"{text}\n\n{report.table(header, rows)}", results


def chart(results: dict[Case, Timings], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for offset, name, colour in zip((-0.2, 0.2), LIBRARIES, ("#3b75af", "#e1812c"), strict=True):
        ratios = [found.ratio(name, name) for found in results.values()]
        places = np.arange(len(ratios)) + offset
        bars = axes.barh(places, ratios, 0.4, color=colour, label=f"Over hand-tuned {name}")
        axes.bar_label(bars, [*map(times, ratios)], padding=3, fontsize=8)
    axes.axvline(1, color="#c03d3e", linewidth=1, label="Equally fast")
    axes.set_yticks(range(len(results)), [f"{c.batch} × {c.n} × {c.d}" for c in results])
    axes.set(
        xlabel=f"Speed, from raw rows to their gradient. One core of {report.processor()}",
        ylabel="batch × rows × columns",
    )
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)
