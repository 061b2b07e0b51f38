"""A search for cliffs: all orders, awkward classes, the redo, threads, overhead and memory."""

import functools
import os
import resource
from dataclasses import replace

import numpy as np

import ctrlfast as cf
from bench import report
from bench.kernels.results import Timings, pairings, times
from ctrlfast._diagnostics import bench, timing
from ctrlfast._diagnostics.cases import STANDARD, Case, gaussian_rows, reduction
from ctrlfast._diagnostics.frameworks import framework
from ctrlfast._diagnostics.isolation import Worker
from ctrlfast._diagnostics.reports import microseconds

ORDERS = [1, 2, 3, 5, 8, 9, 16, 17, 23, 32, 33, 47, 64, 65, 97, 128, 129, 193, 256, 257, 383, 512]
ORDERS += [513, 1025, 2048]
BANDS = [(1, 8), (9, 32), (33, 128), (129, 512), (513, 2048)]
OPTIONS = {"eps_sq": 0.5, "return_grad": True, "backend": "native"}


def _shapes(m: int, dtype: str) -> list[tuple[int, int]]:
    """JAX compiles for each shape, and the largest take seconds a call, so not all pairs run."""
    wide, tall = (m, 2 * m), (2 * m, m)
    if m == ORDERS[-1]:
        return [wide] if dtype == "float32" else []
    return [wide, tall] if dtype == "float32" else [wide]


class Sweep:
    """Prints a line for each shape as it is timed, and keeps what went wrong."""

    def __init__(self, worker: Worker, device: str, only: str) -> None:
        self.worker, self.device, self.only = worker, device, only
        self.pairings = pairings(device)
        self.faults: list[str] = []

    def _benchmark(self, case: Case) -> Timings:
        label = f"{case.name}, {case.dtype}"
        if self.only not in label:
            return Timings([])
        options = {"quick": True, "budget": 0.003, "turns": 3}
        found = Timings(bench.measure(self.worker, case, self.device, **options))
        ratios = [f"{p.input} {times(found.ratio(*p[:2])):>6}" for p in self.pairings]
        print(f"{label:<38}", " | ".join(ratios), *found.faults, flush=True)
        self.faults += found.faults
        return found

    def _band(self, low: int, high: int, dtype: str, batched: bool) -> list[str]:
        """For each input type, its worst ratio in this band of orders, and where that falls."""
        found = {}
        for m in (m for m in ORDERS if low <= m <= high):
            batch = min(4096, 2**18 // m**2) if batched else 1
            for n, d in _shapes(m, dtype) if batch > 1 or not batched else []:
                found[n, d] = self._benchmark(Case(batch, n, d, dtype=dtype))
        cells = []
        for library, baseline, _ in self.pairings:
            ratios = [(t.ratio(library, baseline), shape) for shape, t in found.items()]
            ratio, (n, d) = min((pair for pair in ratios if pair[0]), default=(None, (0, 0)))
            cells.append(f"{times(ratio)} ({n}×{d})" if ratio else "")
        return cells

    def orders(self) -> str:
        bands = {
            f"{dtype}, {label}": [self._band(*band, dtype, batched) for band in BANDS]
            for dtype in ("float32", "float64")
            for label, batched in (("one term", False), ("a batch", True))
        }
        rows = [
            [pairing.label if first == 0 else "", kind, *(band[i] for band in cells)]
            for i, pairing in enumerate(self.pairings)
            for first, (kind, cells) in enumerate(bands.items())
        ]
        return report.table(["Worst ratio", "At order", *(f"{a}–{b}" for a, b in BANDS)], rows)

    def classes(self) -> str:
        tail = (400, 200, *[100] * 3, *[50] * 6, *[25] * 12, *[12] * 25, *[4] * 52)
        lines = replace(reduction(10_000, 128, 10), rank=1)
        problems = {
            "200,000×32, 90% in one of 11 classes": Case(1, 200_000, 32, (180_000, *[2000] * 10)),
            f"{sum(tail):,}×128, 100 classes of 4 to 400 rows": Case(1, sum(tail), 128, tail),
            "1,000×128, 10 classes of rank 12": replace(reduction(1000, 128, 10), rank=12),
            "1,000×128, 10 classes on lines": replace(reduction(1000, 128, 10), rank=1),
            "10,000×128, 10 classes on lines": lines,
            "The same at ε² = 0.001 (float64 redo)": replace(lines, eps_sq=1e-3),
        }
        rows = []
        for label, case in problems.items():
            float32, float64 = (
                self._benchmark(replace(case, dtype=t)) for t in ("float32", "float64")
            )
            rows.append([label])
            for library, baseline, _ in self.pairings:
                cells = [
                    times(found.ratio(library, baseline)) + "†" * found.is_wrong(baseline, "tuned")
                    for found in (float32, float64)
                ]
                rows[-1].append(", ".join(filter(None, cells)))
        header = ["Reduction: float32, float64", *(pairing.label for pairing in self.pairings)]
        text = report.table(header, rows)
        return text + "\n\n† Tuned misses the accuracy that ctrlfast keeps." * ("†" in text)


def _second_thread(case: Case) -> float:
    Z = gaussian_rows(case.batch, case.n, case.d, dtype="float32")
    timer = timing.wall_timer(functools.partial(cf.coding_rate, Z, **OPTIONS))

    def time_on(threads: int) -> float:
        cf.set_num_threads(threads)
        return timer()

    one, two = timing.best_turns([functools.partial(time_on, n) for n in (1, 2)], 0.1, 7, 3)
    return one / two


def _overheads(name: str, device: str) -> dict[str, float]:
    """The whole time of a call that has next to no arithmetic, on the host."""
    Z, y = map(framework(name, device).put, (np.ones((2, 1), "float32"), np.arange(2)))
    calls = {
        "coding_rate": functools.partial(cf.coding_rate, Z, **OPTIONS),
        "rate_reduction": functools.partial(cf.rate_reduction, Z, y, n_classes=2, **OPTIONS),
    }
    seconds = timing.best_turns([*map(timing.wall_timer, calls.values())], 0.01, 30)
    return dict(zip(calls, seconds, strict=True))


def _extra_memory(device: str) -> float:
    """Peak memory beyond the input, over the input. Run it in a fresh process."""
    library = framework("NumPy" if device == "cpu" else "PyTorch", device)
    Z, y = map(library.put, (gaussian_rows(10**6, 128, dtype="float32"), np.arange(10**6) % 1000))

    def peak() -> int:
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return on_host if device == "cpu" else library.xp.cuda.max_memory_allocated()

    before = peak()
    cf.rate_reduction(Z, y, n_classes=1000, **OPTIONS)
    return (peak() - before) / Z.nbytes


def resources(device: str) -> str:
    threads = min(2, os.cpu_count() or 1) if device == "cpu" else None
    plain = pairings(device)[0].input
    with Worker(120, threads) as worker:
        label = "Extra memory over the input, gradient included, reduction 1000000, 128, 1000"
        rows = [[label, f"{worker.run(_extra_memory, device):.2f}×"]]
        for name, seconds in worker.run(_overheads, plain, device).items():
            rows.append([f"Whole `{name}` call on 2×1, {plain}", f"{microseconds(seconds)} µs"])
        for case in STANDARD if threads == 2 else ():
            if case.batch >= 100:
                gain = worker.run(_second_thread, case)
                rows.append([f"Second thread, {case.name}, {plain}", f"{gain:.2f}×"])
    return report.table(["Measure", "Result"], rows)
