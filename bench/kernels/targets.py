"""The standard shapes: a line for each as it is timed, then the tables."""

from collections.abc import Callable

import numpy as np

from bench import report
from bench.kernels.cases import floor, target
from bench.kernels.results import Timings, pairings, times
from ctrlfast._diagnostics import bench, timing
from ctrlfast._diagnostics.cases import STANDARD, Case
from ctrlfast._diagnostics.frameworks import framework
from ctrlfast._diagnostics.isolation import Worker
from ctrlfast._diagnostics.reports import error_cell, machine, microseconds

Results = dict[Case, Timings]


def _line(case: Case, found: Timings, device: str) -> str:
    parts = []
    for library, baseline, _ in pairings(device):
        # On a GPU the targets are for graph replays, over the faster of the two baselines.
        replayed = device == "cuda" and library != "JAX"
        ratio = found.over_the_faster(library) if replayed else found.ratio(library, baseline)
        if seconds := found.seconds(library):
            goal = target(case, library, device) if replayed or device == "cpu" else 1
            parts.append(f"{library} {microseconds(seconds):>9} µs {times(ratio):>6} of {goal:<4g}")
    remarks = [
        f"\n    {row.input}, {row.implementation}: {row.status} {row.note}"
        for row in found.rows.values()
        if row.status != "ok" or row.note
    ]
    return f"{case.name:<29}{' | '.join(parts)} | {error_cell(found.error)}{''.join(remarks)}"


def measure(worker: Worker, device: str, quick: bool, only: str) -> Results:
    print("By input type: ctrlfast's time, and its ratio over tuned beside the target. Error last.")
    results = {}
    for case in STANDARD:
        if only in case.name:
            rows = bench.measure(worker, case, device, quick=quick)
            results[case] = Timings(rows)
            print(_line(case, results[case], device), flush=True)
    return results


def ceilings(device: str) -> tuple[dict[str, float], float]:
    """Float32 operations a second in a large product, by library, and bytes a second in a copy."""

    def seconds(name: str, call: Callable[[], object]) -> float:
        return timing.best_turns([framework(name, device).eager_timer(call)], 0.1, 3, 2)[0]

    size, flops = 2048 if device == "cpu" else 8192, {}
    for name in ["PyTorch", "NumPy"] if device == "cpu" else ["PyTorch"]:
        A = framework(name, device).put(np.random.default_rng(0).random((size, size), np.float32))
        flops[name] = 2 * size**3 / seconds(name, lambda A=A: A @ A)
    source = framework("PyTorch", device).put(np.ones(2**26, np.float32))
    copy = source.clone()
    return flops, 2 * source.nbytes / seconds("PyTorch", lambda: copy.copy_(source))


def _hardware(device: str) -> str:
    return f"One core of {report.processor()}" if device == "cpu" else str(machine()["gpu"])


def caption(device: str) -> str:
    facts = machine()
    versions = [f"{name} {facts[name]}" for name in ("torch", "jax") if name in facts]
    return f"{', '.join([_hardware(device), *versions])}. Times in µs."


def against_tuned(results: Results, device: str) -> str:
    plain, tensors, jax = pairings(device)
    header = ["Case", "Tuned PyTorch", "Tensors", "Ratio", f"{plain.input} arrays", "Ratio"]
    header += ["Tuned JAX", "JAX arrays", "Ratio", "Error"]
    header += ["Tuned PyTorch, eager", "Tensors, eager"] * (device == "cuda")
    rows = []
    for case, found in results.items():
        cells = [case.name]
        for library, baseline, _ in (tensors, plain, jax):
            ratio = times(found.ratio(library, baseline))
            cells += [microseconds(found.seconds(baseline, "tuned"))] * (library == baseline)
            cells += [microseconds(found.seconds(library)), ratio and f"**{ratio}**"]
        cells.append(error_cell(found.error))
        for code in ("tuned", "ctrlfast") * (device == "cuda"):
            cells.append(microseconds(found.seconds("PyTorch", code, eager=True)))
        rows.append(cells)
    return f"{caption(device)}\n\n{report.table(header, rows)}"


def against_the_rest(results: Results, device: str, flops: dict[str, float], copy: float) -> str:
    plain, rows = pairings(device)[0].input, []
    for case, found in results.items():
        cells = [case.name]
        for library, code in [("PyTorch", "usual"), ("PyTorch", "mcr2"), ("JAX", "usual")]:
            seconds, ratio = found.seconds(library, code), found.ratio(library, library, code)
            cells.append(f"{microseconds(seconds)} ({times(ratio)})" if ratio else "")
        least = floor(case, max(flops.values()), copy)
        rows.append([*cells, *map(microseconds, [found.seconds(plain, "reference"), least])])
    header = ["Case", "Usual PyTorch (over tensors)", "mcr2 (over tensors)"]
    header += ["Usual JAX (over JAX arrays)", f"Reference, {plain}", "Floor"]
    rates = ", ".join(f"{value / 1e9:,.0f} GFLOP/s in {name}" for name, value in flops.items())
    return (
        f"{report.table(header, rows)}\n\nFloat32 product: {rates}. Copy: {copy / 1e9:,.0f} GB/s."
    )
