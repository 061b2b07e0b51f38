"""`ctrlfast check`: every backend, route and framework that is present, against float64."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ctrlfast import _native
from ctrlfast._diagnostics import frameworks, routes
from ctrlfast._diagnostics.cases import LIMITS
from ctrlfast._diagnostics.isolation import Failure, Unavailable, Worker
from ctrlfast._diagnostics.reports import ResultTable, error_cell, machine
from ctrlfast._diagnostics.routes import Route
from ctrlfast._io.old_paths import old_names

__getattr__ = old_names(__name__)


@dataclass(frozen=True)
class RouteResult:
    device: str
    input: str  # whose arrays go in and come out
    route: str
    # Against the float64 reference, by input type: the largest of any value or gradient.
    float32_error: float | None = None
    float64_error: float | None = None
    status: str = "ok"  # or "wrong", "failed" or "skipped"
    note: str = ""

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "failed")

    def cells(self) -> list[str]:
        errors = map(error_cell, (self.float32_error, self.float64_error))
        status = self.status.upper() if self.failed else self.status
        remark = f"{status}: {self.note}" if self.note else status
        return [self.device, self.input, self.route, *errors, remark]


class Item(NamedTuple):
    """A row of the table, before it has run."""

    row: RouteResult
    routes: tuple[Route, ...] = ()
    isa: str | None = None

    def run(self, worker: Worker) -> RouteResult:
        row = self.row
        if not self.routes:
            return row
        try:
            errors = worker.run(routes.worst_errors, self.routes, row.input, row.device, self.isa)
        except Unavailable as reason:
            return replace(row, status="skipped", note=str(reason))
        except Failure as failure:
            return replace(row, status="failed", note=str(failure))
        right = all(errors[dtype].within(limits) for dtype, limits in LIMITS.items())
        if not right:
            worker.stop()  # What gave a wrong result may have damaged its process.
        worst: dict[str, Any] = {f"{dtype}_error": found.worst for dtype, found in errors.items()}
        return replace(row, **worst, status="ok" if right else "wrong")


def _items_on(device: str, main_library: str) -> Iterator[Item]:
    """The kernels' own routes take the arrays of `main_library`."""
    kernels = routes.KERNEL_ROUTES[device] + routes.TENSOR_CORE_ROUTES * (device == "cuda")
    for library in frameworks.present(device):
        own = list(routes.FRAMEWORK_ROUTES[library])
        if device == "cuda" and library != "JAX":
            own.insert(0, routes.REPLAY)
        if library == main_library:
            own[:0] = [route for route in kernels if route.cases[0].runs_in(library)]
        yield from (Item(RouteResult(device, library, route.name), (route,)) for route in own)
        for isa in _native.cpu_isas() if library == "NumPy" else ():
            if isa != _native.cpu_isa():
                yield Item(RouteResult(device, library, f"every route, with {isa}"), kernels, isa)


def _gpu_items(timeout: float) -> list[Item]:
    if not (reason := frameworks.missing_gpu()):
        try:
            with Worker(timeout) as worker:
                return list(_items_on("cuda", frameworks.first_on_gpu(worker)))
        except Unavailable as error:
            reason = str(error)
    return [Item(RouteResult("cuda", "", "every route", status="skipped", note=reason))]


def _matches(row: RouteResult, words: str) -> bool:
    text = f"{row.device} {row.input} {row.route}".lower()
    return all(word in text for word in words.lower().split())


def check(only: str = "", *, timeout: float = 90, verbose: bool = True) -> ResultTable[RouteResult]:
    """Run every backend, route and installed framework, and compare each with float64.

    A route is one way through the kernels or a framework, such as that for long classes. The
    routes run in child processes, so one that crashes or hangs costs its own row alone.

    Parameters
    ----------
    only : str, default=""
        Run only the rows that have all these words, such as "jax cuda".
    timeout : float, default=90
        Seconds after which a route counts as hung.
    verbose : bool, default=True
        Print each row when it is ready.

    Returns
    -------
    table
        Has ``rows``, ``to_json()`` and ``ok``. It is true if no route was wrong or failed, and
        ``str`` gives it as Markdown.
    """
    items = [*_items_on("cpu", "NumPy"), *_gpu_items(timeout)]
    items = [item for item in items if _matches(item.row, only)]
    if not any(item.routes for item in items):
        why = frameworks.missing_gpu() if "cuda" in only.lower() else None
        raise ValueError(f"no route that can run here matches {only!r}{f': {why}' if why else ''}")

    with contextlib.ExitStack() as stack:
        # Most of the time goes to importing and compiling, so the libraries run side by side.
        queues = {}
        for library in dict.fromkeys(item.row.input for item in items):
            thread = stack.enter_context(ThreadPoolExecutor(1))
            queues[library] = thread, stack.enter_context(Worker(timeout))
        for thread, _ in queues.values():
            # After Ctrl-C, drop the routes that wait, so that none starts another child.
            stack.callback(thread.shutdown, wait=False, cancel_futures=True)
        pending = [
            queues[item.row.input][0].submit(item.run, queues[item.row.input][1]) for item in items
        ]
        width = max(len(item.row.route) for item in items)
        columns = {"Device": 0, "Input": 7, "Route": width, "float32": 0, "float64": 0, "Result": 0}
        report = ResultTable[RouteResult](machine(), columns, verbose)
        for future in pending:
            report.add(future.result())

    counts = [f"{n} {status}" for status, n in Counter(row.status for row in report.rows).items()]
    report.say(f"\nRelative errors against the float64 reference: {', '.join(counts)}.")
    return report
