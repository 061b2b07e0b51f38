"""Run the suite of test_targets.py, and turn its results into a table and a chart."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from bench import report
from bench.kernels.cases import CASES
from bench.kernels.contenders import OURS, TUNED
from bench.timing import in_turns

Results = dict[str, dict[str, dict[str, Any]]]


def _one_core() -> None:
    # XLA sizes its thread pool by the cores that it may use.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])


def measure(device: str) -> Results:
    """By case and implementation: seconds, error and, on a GPU, eager seconds."""
    one_thread = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "results.json")
        options = f"-q -rfE --device={device} --benchmark-quiet --benchmark-max-time=0.1"
        subprocess.run(
            [
                *(sys.executable, "-m", "pytest", str(Path(__file__).parent), *options.split()),
                *("--benchmark-min-rounds=3", f"--benchmark-json={output}"),
            ],
            env={**os.environ, **one_thread, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            preexec_fn=_one_core if device == "cpu" else None,
            check=True,
        )
        entries = json.loads(output.read_text())["benchmarks"]
    results: Results = defaultdict(dict)
    for entry in entries:
        info = entry["extra_info"]
        seconds = entry["stats"]["median"] / info["steps"]
        found = results[entry["group"]]
        if info["name"] not in found or seconds < found[info["name"]]["seconds"]:
            found[info["name"]] = {**info, "seconds": seconds}
    return results


def _ceilings(device: str) -> tuple[dict[str, float], float]:
    """Float32 operations a second in a large product, by library, and bytes a second in a copy."""
    size = 2048 if device == "cpu" else 8192
    A, source = torch.rand(size, size, device=device), torch.rand(2**26, device=device)
    target = torch.empty_like(source)
    products = {"PyTorch": lambda: A @ A}
    if device == "cpu":
        products["NumPy"] = lambda: A.numpy() @ A.numpy()
    *seconds, copy = in_turns([*products.values(), lambda: target.copy_(source)], device)
    flops = {name: 2 * size**3 / s for name, s in zip(products, seconds, strict=True)}
    return flops, 2 * source.nbytes / copy


def _tuned(found: dict[str, dict[str, Any]], device: str, key: str = "seconds") -> float:
    names = TUNED if device == "cpu" else (*TUNED, "jax")
    return min(found[name][key] for name in names if key in found.get(name, {}))


def table(results: Results, device: str) -> str:
    flops, bandwidth = _ceilings(device)
    others, rows = ["usual", "mcr2", "reference", "jax"], []
    for case in CASES:
        found, target = results[case.name], case.target(device)
        ours, tuned = found[OURS], _tuned(found, device)
        ratio = tuned / ours["seconds"]
        times = [found[name]["seconds"] if name in found else None for name in others]
        times += [tuned, ours["seconds"], case.floor(max(flops.values()), bandwidth)]
        if device == "cuda":
            times += [_tuned(found, device, "eager"), ours["eager"]]
        verdict = "" if target is None else f"{target:g}×{'' if ratio >= target else ' (missed)'}"
        cells = map(report.microseconds, times)
        rows.append([case.name, *cells, f"**{ratio:.1f}×**", verdict, f"{ours['error']:.0e}"])
    eager = ["tuned, eager", "ctrlfast, eager"] if device == "cuda" else []
    header = ["Case", *others, "tuned", OURS, "floor", *eager, "Over tuned", "Target", "Error"]
    rates = ", ".join(f"{value / 1e9:,.0f} GFLOP/s in {name}" for name, value in flops.items())
    machine = (
        f"One core of {report.processor()}" if device == "cpu" else torch.cuda.get_device_name()
    )
    return (
        f"{machine}, PyTorch {torch.__version__}. Float32 product: {rates}. "
        f"Copy: {bandwidth / 1e9:,.0f} GB/s. Times in µs.\n\n{report.table(header, rows)}"
    )


def chart(results: Results, device: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5), layout="constrained")
    axes = figure.subplots()
    names = [case.name for case in CASES]
    ratios = [_tuned(results[name], device) / results[name][OURS]["seconds"] for name in names]
    axes.barh(names, ratios, color="#3b75af")
    targets = [case.target(device) or float("nan") for case in CASES]
    axes.plot(targets, names, "|", color="black", markersize=13, markeredgewidth=2, label="target")
    for row, (ratio, target) in enumerate(zip(ratios, targets, strict=True)):
        axes.text(max(ratio, target), row, f"  {ratio:.1f}×", va="center")
    axes.axvline(1, color="#c03d3e", linewidth=1, label="tuned baseline")
    where = "one CPU core" if device == "cpu" else torch.cuda.get_device_name()
    axes.set(xlabel=f"Speed over the tuned baseline, value and gradient, {where}")
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, dpi=110)
