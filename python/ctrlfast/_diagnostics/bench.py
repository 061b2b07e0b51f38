"""`ctrlfast bench`: ctrlfast beside the reference and the frameworks' own losses."""

import argparse
import math
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ctrlfast._diagnostics import cases, frameworks
from ctrlfast._diagnostics.cases import Case
from ctrlfast._diagnostics.contenders import Timing, heats, race
from ctrlfast._diagnostics.isolation import Failure, Unavailable, Worker
from ctrlfast._diagnostics.reports import Report, machine
from ctrlfast._util.memory import check_memory


def measure(
    worker: Worker,
    case: Case,
    device: str,
    libraries: Sequence[str] | None = None,
    quick: bool = False,
    budget: float = 0.04,
    turns: int = 7,
) -> Iterator[Timing]:
    """Time a case with the arrays of these libraries, or of all that are installed.

    A heat that crashes or runs out of time gives rows that say so.
    """
    for library in libraries or frameworks.present(device):
        ours = None
        for names in heats(case, library)[: 1 if quick else None]:
            try:
                if problem := _too_large(case):
                    raise Unavailable(problem)
                own_turns = turns if names[0] == "ctrlfast" else min(turns, 3)
                rows = worker.run(race, case, library, device, names, budget, own_turns)
            except (Failure, Unavailable) as error:
                status = "failed" if isinstance(error, Failure) else "skipped"
                blank = Timing(case.name, library, "", status=status, note=str(error))
                rows = [replace(blank, implementation=name) for name in names]
            if device == "cuda" and any(row.note and row.status != "skipped" for row in rows):
                worker.stop()  # An error may have poisoned its CUDA context.
            for row in rows:
                ours = row.seconds if row.implementation == "ctrlfast" else ours
                ratio = row.seconds / ours if row.seconds and ours else None
                yield replace(row, over_ctrlfast=ratio, on_gpu=device == "cuda")


def _too_large(case: Case) -> str | None:
    try:
        check_memory(case.n_bytes, f"timing {case.name}", "try a smaller shape")
    except ValueError as error:
        return str(error)
    return None


def _own_case(shape: Sequence[int], classes: int | None) -> Case:
    sizes = [operator.index(size) for size in shape]
    if len(sizes) != 3 or min(sizes) < 1:
        raise ValueError(f"shape must be three positive sizes (batch, n, d), not {tuple(shape)}")
    case = Case(sizes[0], sizes[1], sizes[2])
    if classes is not None and not 2 <= operator.index(classes) <= case.n:
        raise ValueError(f"classes must be between 2 and n = {case.n}, not {classes}")
    if classes and not _too_large(case):
        case = replace(case, sizes=cases.even_sizes(case.n, classes))
    if problem := _too_large(case):
        raise ValueError(problem)
    return case


def bench(
    shape: Sequence[int] | None = None,
    *,
    classes: int | None = None,
    device: str = "cpu",
    dtype: str = "float32",
    eps_sq: float = 0.5,
    threads: int = 1,
    library: str | None = None,
    quick: bool = False,
    timeout: float = 120,
    verbose: bool = True,
) -> Report[Timing]:
    """Time value plus gradient beside the reference and the usual and tuned framework losses.

    Each installed library's arrays go to ctrlfast and to that library's own losses. The rows are
    unit Gaussians, and every answer is compared with the float64 reference first.

    Args:
        shape: (batch, n, d). Without it, the standard shapes run, which takes minutes.
        classes: Time the rate reduction over so many classes, in place of the coding rate.
        device: "cpu" or "cuda".
        dtype: "float32" or "float64".
        eps_sq: The squared distortion ε².
        threads: The cores that each contender may use on the CPU.
        library: Time only the arrays of "numpy", "cupy", "torch" or "jax".
        quick: Leave out the reference and the usual losses, which take most of the time.
        timeout: Seconds after which one measurement is given up.
        verbose: Print each row when it is ready.

    Returns:
        A report with `rows`, `to_json()`, and `ok`, which is false if ctrlfast was wrong or failed.
    """
    if device not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if dtype not in cases.LIMITS:
        raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
    if not 0 < eps_sq < math.inf:
        raise ValueError(f"eps_sq must be positive and finite, not {eps_sq}")
    cores = os.cpu_count() or 1
    if not 1 <= operator.index(threads) <= cores:
        raise ValueError(f"threads must be between 1 and {cores}, not {threads}")
    if shape is None and classes is not None:
        raise ValueError("classes needs a shape, such as 1,1000,128")
    chosen = cases.STANDARD if shape is None else [_own_case(shape, classes)]
    if device == "cuda":
        frameworks.require_gpu("timing on cuda")
    installed = {frameworks.FRAMEWORKS[name].module: name for name in frameworks.present(device)}
    if library not in (None, *installed):
        raise ValueError(f"library must be one of {list(installed)} here, not {library!r}")
    libraries = [name for module, name in installed.items() if library in (None, module)]

    facts = machine() | {"device": device, "dtype": dtype, "eps_sq": float(eps_sq)}
    facts |= {"threads": threads} if device == "cpu" else {}
    columns = {"Case": max(len(case.name) for case in chosen), "Input": 7, "Code": 9, "µs": 10}
    columns |= {"Eager, µs": 10} if device == "cuda" else {}
    columns |= {"Over ctrlfast": 0, "Error": 5, "Note": 18}
    with Worker(timeout, threads if device == "cpu" else None) as worker:
        report = Report[Timing](facts, columns, verbose)
        for case in chosen:
            case = replace(case, dtype=dtype, eps_sq=float(eps_sq))
            for row in measure(worker, case, device, libraries, quick):
                report.add(row)
    return report


def run(args: argparse.Namespace) -> int:
    names = ("classes", "device", "dtype", "eps_sq", "threads", "library", "quick", "timeout")
    report = bench(args.shape, verbose=not args.json, **{name: vars(args)[name] for name in names})
    if args.json:
        print(report.to_json())
    return 0 if report else 1
