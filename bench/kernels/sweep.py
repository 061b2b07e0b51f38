"""A search for cliffs: all orders, awkward classes, the redo, threads, overhead and memory."""

import functools
import multiprocessing
import resource
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ctrlfast as cf
from bench import baselines, report
from bench.kernels.cases import CASES, EPS_SQ
from bench.kernels.contenders import ours, relative_error, unit_rows
from bench.timing import graphed, in_turns, median_seconds

ORDERS = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 23, 32, 33, 47, 64, 65, 97, 128, 129, 191, 193, 256]
ORDERS += [257, 383, 512, 513, 769, 1024, 1025, 1537, 2048]
BANDS = [(1, 8), (9, 32), (33, 128), (129, 512), (513, 2048)]
OPTIONS: dict[str, Any] = {"eps_sq": EPS_SQ, "return_grad": True, "backend": "native"}


def _race(
    call: Callable[[], Any], rivals: Iterable[Callable[[], Any]], exact: Any, device: str
) -> tuple[float, float]:
    """Seconds for `call`, which is checked first, and for the fastest rival."""
    error = relative_error(call(), exact)
    if not error < 1e-3:
        raise AssertionError(f"ctrlfast is off by {error}")
    repeats = 1 if device == "cpu" else 5
    call, *others = (f if device == "cpu" else graphed(f, repeats) for f in (call, *rivals))
    first = in_turns(others, device, budget=0.01, turns=1)
    fastest = others[np.argmin(first)]
    seconds, tuned = in_turns([call, fastest], device, budget=0.01, turns=3)
    return seconds / repeats, min(tuned, *first) / repeats


def _methods(device: str) -> tuple[str, ...]:
    # On a GPU, PyTorch's batched cholesky_solve and cholesky_inverse may refuse to be captured.
    return tuple(m for m in baselines.METHODS if device == "cpu" or m.startswith("triangular"))


def _rate_race(Z: Tensor, device: str) -> tuple[float, float]:
    exact = baselines.tuned_rate(Z.double(), EPS_SQ, "cholesky_inverse")(Z.double())
    rivals = [functools.partial(baselines.tuned_rate(Z, EPS_SQ, m), Z) for m in _methods(device)]
    return _race(functools.partial(cf.coding_rate, ours(Z), **OPTIONS), rivals, exact, device)


def orders(device: str) -> str:
    rows = []
    for dtype in (torch.float32, torch.float64):
        for label, batched in (("one term", False), ("a batch", True)):
            ratios = {}
            for m in ORDERS:
                batch = min(4096, 2**18 // m**2) if batched else 1
                for n, d in [(2 * m, m), (m, 2 * m)] if batch > batched else []:
                    seconds = _rate_race(unit_rows(batch, n, d, device=device, dtype=dtype), device)
                    ratios[m, n, d] = seconds[1] / seconds[0]
            cells = []
            for low, high in BANDS:
                band = {key: ratio for key, ratio in ratios.items() if low <= key[0] <= high}
                worst = min(band, key=band.__getitem__, default=None)
                cells.append(f"{band[worst]:.1f}× ({worst[1]}×{worst[2]})" if worst else "")
            rows.append([f"{str(dtype).removeprefix('torch.')}, {label}", *cells])
    return report.table(["Worst ratio at order", *(f"{a}–{b}" for a, b in BANDS)], rows)


def _reduction_race(Z: Tensor, sizes: list[int], device: str) -> tuple[float, float]:
    k = len(sizes)
    y = torch.repeat_interleave(torch.tensor(sizes)).to(device)
    exact = baselines.tuned_ragged_reduction(Z.double(), sizes, EPS_SQ, "cholesky_solve")(
        Z.double()
    )
    rivals = [
        functools.partial(baselines.tuned_ragged_reduction(Z, sizes, EPS_SQ, method), Z)
        for method in _methods(device)
    ]
    order = torch.randperm(len(Z)).to(device)
    call = functools.partial(
        cf.rate_reduction, ours(Z[order]), ours(y[order]), n_classes=k, **OPTIONS
    )
    return _race(call, rivals, (exact[0], exact[1][order]), device)


def _collapsed(sizes: list[int], d: int, rank: int, device: str) -> Tensor:
    bases = unit_rows(len(sizes), rank, d, device=device)
    parts = [
        unit_rows(n, rank, device=device) @ basis for n, basis in zip(sizes, bases, strict=True)
    ]
    return torch.nn.functional.normalize(torch.cat(parts), dim=1)


def classes(device: str) -> str:
    long_tail = [max(1, 400 // rank) for rank in range(1, 101)]
    problems = [
        ("200,000×32, 90% in one of 11 classes", [180_000] + [2000] * 10, 32, None),
        (f"{sum(long_tail):,}×128, 100 classes of 4 to 400 rows", long_tail, 128, None),
        ("1,000×128, 10 classes of rank 12", [100] * 10, 128, 12),
        ("1,000×128, 10 classes on lines (float64 redo)", [100] * 10, 128, 1),
        ("10,000×128, 10 classes on lines (float64 redo)", [1000] * 10, 128, 1),
    ]
    rows = []
    for label, sizes, d, rank in problems:
        Z = _collapsed(sizes, d, rank, device) if rank else unit_rows(sum(sizes), d, device=device)
        cells = []
        for rows_of_type in (Z, Z.double()):
            seconds, tuned = _reduction_race(rows_of_type, sizes, device)
            cells += [report.microseconds(seconds), f"{tuned / seconds:.1f}×"]
        rows.append([label, *cells])
    return report.table(
        ["Reduction", "float32, µs", "Over tuned", "float64, µs", "Over tuned"], rows
    )


def _second_thread() -> list[list[str]]:
    rows = []
    for case in CASES:
        if case.kind == "rate" and case.shape[0] >= 100:
            call = functools.partial(
                cf.coding_rate, ours(unit_rows(*case.shape, device="cpu")), **OPTIONS
            )
            seconds: dict[int, list[float]] = {1: [], 2: []}
            for threads in [2, 1] * 10:
                cf.set_num_threads(threads)
                seconds[threads].append(median_seconds(call, budget=0.15))
            gain = min(seconds[1]) / min(seconds[2])
            rows.append([f"Second thread, {case.name}", f"{gain:.2f}×", "1.7×"])
    return rows


def _overhead(device: str) -> list[list[str]]:
    """The whole time of a call that has next to no arithmetic, on the host."""
    xp = np if device == "cpu" else __import__("cupy")
    Z, y = xp.ones((2, 1), "float32"), xp.arange(2)
    calls = {
        "coding_rate": functools.partial(cf.coding_rate, Z, **OPTIONS),
        "rate_reduction": functools.partial(cf.rate_reduction, Z, y, n_classes=2, **OPTIONS),
    }
    target = "10 µs" if device == "cpu" else "25 µs"
    seconds = in_turns(list(calls.values()), budget=0.02, turns=100)
    return [
        [f"Whole `{name}` call on 2×1, {xp.__name__}", f"{report.microseconds(s)} µs", target]
        for name, s in zip(calls, seconds, strict=True)
    ]


def _extra_memory(device: str) -> float:
    """Peak memory beyond the input, over the input. It includes the gradient."""
    Z, y = (
        torch.randn(10**6, 128, device=device).div_(128**0.5),
        torch.arange(10**6, device=device) % 1000,
    )

    def peak() -> int:
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return on_host if device == "cpu" else torch.cuda.max_memory_allocated()

    before = peak()
    cf.rate_reduction(ours(Z), ours(y), n_classes=1000, **OPTIONS)
    return (peak() - before) / Z.nbytes


def resources(device: str) -> str:
    # A process that is forked from a small one starts with a peak of its own.
    with multiprocessing.get_context("forkserver").Pool(1) as fresh:
        memory = fresh.apply(_extra_memory, (device,))
    label = "Extra memory over the input, gradient included, reduction 1000000, 128, 1000"
    rows = [*_overhead(device), [label, f"{memory:.2f}×", "under 3×"]]
    return report.table(
        ["Measure", "Result", "Target"], rows + (_second_thread() if device == "cpu" else [])
    )
