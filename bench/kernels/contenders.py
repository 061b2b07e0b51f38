"""One call per implementation of a case, and its error against float64."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor

import ctrlfast as cf
from bench import baselines
from bench.kernels.cases import EPS_SQ, Case
from ctrlfast._rates import native

OURS, TUNED = "ctrlfast", tuple(f"tuned {method}" for method in baselines.METHODS)
NAMES = (OURS, *TUNED, "jax", "usual", "mcr2", "reference")
DECODER_RATE = 1e-3


@dataclass
class Contender:
    call: Callable[[], Any]
    error: float
    steps: int = 1  # decoder steps in one call


def unit_rows(*shape: int, device: str, dtype: torch.dtype = torch.float32) -> Tensor:
    rows = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=dtype)
    return torch.nn.functional.normalize(rows, dim=-1).to(device)


def ours(x: Tensor) -> Any:
    """ctrlfast is given NumPy arrays on the CPU, and tensors, which can be captured, on a GPU."""
    return x.numpy() if x.is_cpu else x


def as_tensor(x: Any) -> Tensor:
    return torch.tensor(x) if isinstance(x, np.generic) else torch.from_dlpack(x)


def relative_error(actual: Any, exact: tuple[Tensor, ...]) -> float:
    """The largest over the outputs, in the Frobenius norm. It is NaN if any is."""
    pairs = zip(map(as_tensor, actual), exact, strict=True)
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max())


@functools.lru_cache(maxsize=1)
def _problem(case: Case, device: str) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """The rows, sorted by class, and the exact value and gradient."""
    if case.kind == "rate":
        Z = unit_rows(*case.shape, device=device)
        return Z, baselines.tuned_rate(Z.double(), EPS_SQ, "cholesky_solve")(Z.double())
    n, d, k = case.shape
    Z = unit_rows(n, d, device=device)
    return Z, baselines.tuned_reduction(Z.double(), k, EPS_SQ, "cholesky_solve")(Z.double())


def _rate(case: Case, name: str, device: str) -> Contender:
    Z, exact = _problem(case, device)
    call: Callable[[], Any]
    k = case.shape[2] if case.kind == "reduction" else None
    y = torch.arange(len(Z), device=device) // (len(Z) // (k or 1))
    if name in (OURS, "reference"):
        if k:  # The baselines get sorted classes, and ctrlfast shuffled ones.
            order = torch.randperm(len(Z), generator=torch.Generator().manual_seed(0)).to(device)
            Z, y, exact = Z[order], y[order], (exact[0], exact[1][order])
        backend = "native" if name == OURS else name
        options = {"eps_sq": EPS_SQ, "return_grad": True, "backend": backend}
        convert = ours if name == OURS or device == "cpu" else pytest.importorskip("cupy").asarray
        call = functools.partial(cf.coding_rate, convert(Z), **options)
        if k:
            call = functools.partial(
                cf.rate_reduction, convert(Z), convert(y), n_classes=k, **options
            )
    elif name in TUNED:
        method = name.split()[1]
        tuned = (
            baselines.tuned_reduction(Z, k, EPS_SQ, method)
            if k
            else baselines.tuned_rate(Z, EPS_SQ, method)
        )
        call = functools.partial(tuned, Z)
    elif name == "jax":
        call = pytest.importorskip("bench.kernels.jax_baseline").tuned(Z, k, EPS_SQ)
    else:
        loss = functools.partial(baselines.usual_rate, eps_sq=EPS_SQ)
        if name == "mcr2":
            reduction = pytest.importorskip("mcr2.primitives.coding_rate").DeltaR
            one_hot = torch.nn.functional.one_hot(y).float()
            loss = functools.partial(reduction, y_onehot=one_hot, eps=EPS_SQ**0.5)
        elif k:
            loss = functools.partial(baselines.usual_reduction, y=y, n_classes=k, eps_sq=EPS_SQ)
        call = functools.partial(baselines.with_autograd, loss, Z)
    return Contender(call, relative_error(call(), exact))


def _decoder(case: Case, name: str, device: str) -> Contender:
    """The error is that of the distance travelled in the first five steps."""
    n, D, d, k = case.shape
    Z, F, start = (unit_rows(*shape, device=device) for shape in [(n, d), (d, D), (D, d)])
    tuned = functools.partial(baselines.tuned_decoder_step, eps_sq=EPS_SQ, rate=DECODER_RATE)
    exact, G = start.double(), start.clone()
    exact_step = tuned(Z.double(), k, F.double(), exact)
    for _ in range(5):
        exact_step()

    if name in TUNED:
        step = tuned(Z, k, F, G, method=name.split()[1])
        for _ in range(5):
            step()
        return Contender(step, relative_error([G - start], (exact - start,)))

    y, first, second = torch.arange(n, device=device) // (n // k), 0 * G, 0 * G
    inputs = (ours(Z), ours(y), k, n // k, ours(F), ours(G), ours(first), ours(second))

    def phase(steps: int) -> None:
        G.copy_(start), first.zero_(), second.zero_()
        native.decoder_phase(
            *inputs, eps_sq=EPS_SQ, rate=DECODER_RATE, steps_taken=0, steps=steps, stiefel=False
        )

    phase(5)
    steps = 1000 if d <= 40 else 200  # the paper's phases
    return Contender(lambda: phase(steps), relative_error([G - start], (exact - start,)), steps)


def runs(case: Case, name: str, device: str) -> bool:
    """Whether this implementation has a figure for the case."""
    if case.kind == "decoder":
        return name == OURS or name in TUNED
    if name == "mcr2":
        return case.kind == "reduction" and case.shape[0] < 10**6
    # On a CPU, a gradient the size of Z for each of a thousand classes would take many minutes.
    return not (device == "cpu" and case.shape[0] == 10**6 and name in ("usual", "reference"))


def contender(case: Case, name: str, device: str) -> Contender:
    return (_decoder if case.kind == "decoder" else _rate)(case, name, device)
