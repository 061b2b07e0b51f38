"""`ctrlfast bench`: ctrlfast beside the reference and the frameworks' own losses."""

import math
import operator
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ctrlfast._data.parameters import check_choice
from ctrlfast._diagnostics import cases, frameworks, timing
from ctrlfast._diagnostics.cases import Case, Errors, Workload
from ctrlfast._diagnostics.frameworks import Framework, framework
from ctrlfast._diagnostics.implementations import Implementation, check_size, groups, variants
from ctrlfast._diagnostics.isolation import Failure, Unavailable, Worker, describe
from ctrlfast._diagnostics.reports import ResultTable, error_cell, machine, microseconds

# A method whose first timing is this much slower than the best method's is not timed again.
_TOO_SLOW = 1.4
# A baseline may win by a method that is less accurate than ctrlfast, up to this error.
_USABLE_ERROR = 0.1
# A call of so many seconds on a CPU needs no warm-up and few repeats.
_LONG_CALL = 0.5


@dataclass(frozen=True)
class Timing:
    case: str
    input: str  # whose arrays go in and come out
    implementation: str
    seconds: float | None = None  # of a call or a decoder step; of a replay, where there is a graph
    eager_seconds: float | None = None  # where there is a graph
    over_ctrlfast: float | None = None  # this time over ctrlfast's on the same input
    error: float | None = None  # against the float64 reference: the larger for value and gradient
    method: str = ""
    status: str = "ok"  # or "wrong", "failed" or "skipped"
    note: str = ""
    on_gpu: bool = field(default=False, repr=False)

    @property
    def failed(self) -> bool:
        """Only ctrlfast's own faults fail a run."""
        ours = self.implementation in ("ctrlfast", "reference")
        return ours and self.status in ("wrong", "failed")

    def cells(self) -> list[str]:
        ratio = "" if self.over_ctrlfast is None else f"{self.over_ctrlfast:,.1f}×"
        times = [self.seconds, *[self.eager_seconds] * self.on_gpu]
        status = "" if self.status == "ok" else self.status
        remark = ": ".join(filter(None, [status, self.note or self.method]))
        names = [self.case, self.input, self.implementation]
        return [*names, *map(microseconds, times), ratio, error_cell(self.error), remark]


class _Candidate:
    """One method of an implementation, with its errors and a first timing."""

    def __init__(
        self, name: str, one: Implementation, workload: Workload, library: Framework, budget: float
    ) -> None:
        self.name, self.method, self.steps = name, one.method, one.steps
        start = time.perf_counter()
        outputs = (one.checked_call or one.call)()
        self.seconds, self.eager_seconds = time.perf_counter() - start, None
        self.errors: Errors = workload.errors(outputs, one.shuffled)
        del outputs
        self.timer = library.eager_timer(one.call)
        needs_warm_up = library.device != "cpu" or library.module == "jax" or one.checked_call
        if needs_warm_up or self.seconds <= 2 * _LONG_CALL:
            self.seconds = timing.median(self.timer, budget)
        if library.has_graphs:
            self.eager_seconds = self.seconds
            if one.capturable:
                self.timer = library.replay_timer(library.capture(one.call)[0])
                self.seconds = timing.median(self.timer, budget, at_least=3)


def benchmark(
    case: Case, library_name: str, device: str, names: Sequence[str], budget: float, turns: int
) -> list[Timing]:
    """Check these implementations, then time them in turns of `budget` seconds.

    One with several methods is given the time of the fastest that is usable.
    """
    library, workload = framework(library_name, device, case.dtype), cases.workload_of(case)
    limits, faults, eager = cases.LIMITS[case.dtype], {}, {}
    finalists: list[_Candidate] = []
    for name in names:
        tried = []
        for variant in variants(workload, library, name):
            try:
                tried.append(_Candidate(name, variant, workload, library, budget))
            except Exception as error:
                faults[name] = describe(error)
        tried = [one for one in tried if one.errors.worst < _USABLE_ERROR] or tried
        best = min((one.seconds for one in tried), default=math.inf)
        finalists += [one for one in tried if one.seconds <= _TOO_SLOW * best]
        eager[name] = min((one.eager_seconds for one in tried if one.eager_seconds), default=None)

    if any(one.seconds > _LONG_CALL for one in finalists):
        turns = -(-turns // 4) if "ctrlfast" in names else 0
    if turns:
        times = timing.best_turns([one.timer for one in finalists], budget, turns)
        for one, seconds in zip(finalists, times, strict=True):
            one.seconds = min(one.seconds, seconds)

    results = []
    for name in names:
        row = Timing(case.name, library_name, name, status="failed", note=faults.get(name, ""))
        if own := [one for one in finalists if one.name == name]:
            fastest, eager_seconds = min(own, key=lambda one: one.seconds), eager[name]
            row = replace(
                row,
                seconds=fastest.seconds / fastest.steps,
                eager_seconds=eager_seconds and eager_seconds / fastest.steps,
                error=fastest.errors.worst,
                method=fastest.method,
                status="ok" if fastest.errors.within(limits) else "wrong",
                note=row.note and f"one method failed: {row.note}",
            )
        results.append(row)
    return results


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

    A group that crashes or runs out of time gives rows that say so.
    """
    for library in libraries or frameworks.present(device):
        ours = None
        for names in groups(case, library)[: 1 if quick else None]:
            try:
                check_size(case, device, names[0])
                own_turns = turns if names[0] == "ctrlfast" else min(turns, 3)
                rows = worker.run(benchmark, case, library, device, names, budget, own_turns)
            except (Failure, Unavailable, ValueError) as error:
                status = "failed" if isinstance(error, Failure) else "skipped"
                blank = Timing(case.name, library, "", status=status, note=str(error))
                rows = [replace(blank, implementation=name) for name in names]
            if device == "cuda" and any(row.note and row.status != "skipped" for row in rows):
                worker.stop()  # An error may have poisoned its CUDA context.
            for row in rows:
                ours = row.seconds if row.implementation == "ctrlfast" else ours
                ratio = row.seconds / ours if row.seconds and ours else None
                yield replace(row, over_ctrlfast=ratio, on_gpu=device == "cuda")


def _own_case(shape: Sequence[int], classes: int | None) -> Case:
    sizes = [operator.index(size) for size in shape]
    if len(sizes) != 3 or min(sizes) < 1:
        raise ValueError(f"shape must be three positive sizes (batch, n, d), not {tuple(shape)}")
    case = Case(sizes[0], sizes[1], sizes[2])
    if classes is not None and not 2 <= operator.index(classes) <= case.n:
        raise ValueError(f"classes must be between 2 and n = {case.n}, not {classes}")
    case.check_memory()
    if classes:
        case = replace(case, sizes=cases.even_sizes(case.n, classes))
        case.check_memory()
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
    normalize: bool = False,
) -> ResultTable[Timing]:
    """Time value plus gradient beside the reference and the usual and tuned framework losses.

    Each installed library's arrays go to ctrlfast and to that library's own losses. The rows are
    Gaussian, and every answer is compared with the float64 reference first.

    Parameters
    ----------
    shape : sequence of three ints, optional
        ``(batch, n, d)``. Without it, the standard shapes run, which takes minutes.
    classes : int, optional
        Time the rate reduction over so many classes, in place of the coding rate.
    device : {"cpu", "cuda"}, default="cpu"
        Where the arrays lie.
    dtype : {"float32", "float64"}, default="float32"
        The type of the rows.
    eps_sq : float, default=0.5
        The squared distortion ε².
    threads : int, default=1
        The cores that each implementation may use on the CPU.
    library : {"numpy", "cupy", "torch", "jax"}, optional
        Time only this library's arrays.
    quick : bool, default=False
        Leave out the reference and the usual losses, which take most of the time.
    timeout : float, default=120
        Seconds after which one measurement is given up.
    verbose : bool, default=True
        Print each row when it is ready.
    normalize : bool, default=False
        Time the whole step, from rows of any length to the gradient at those rows. ctrlfast is
        called with ``normalize=True``, and the baselines normalise too. Otherwise the rows have
        unit length already.

    Returns
    -------
    table
        Has ``rows``, ``to_json()``, and ``ok``, which is false if ctrlfast was wrong or failed.
    """
    check_choice("device", device, ("cpu", "cuda"))
    check_choice("dtype", dtype, tuple(cases.LIMITS))
    if not 0 < eps_sq < math.inf:
        raise ValueError(f"eps_sq must be positive and finite, not {eps_sq}")
    cores = os.cpu_count() or 1
    if not 1 <= operator.index(threads) <= cores:
        raise ValueError(f"threads must be between 1 and {cores}, not {threads}")
    if shape is None and classes is not None:
        raise ValueError("classes needs a shape, such as 1,1000,128")
    standard = cases.WHOLE_STEP if normalize else cases.STANDARD
    chosen = standard if shape is None else [_own_case(shape, classes)]
    chosen = [replace(c, dtype=dtype, eps_sq=float(eps_sq), normalize=normalize) for c in chosen]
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
        report = ResultTable[Timing](facts, columns, verbose)
        for case in chosen:
            for row in measure(worker, case, device, libraries, quick):
                report.add(row)
    return report
