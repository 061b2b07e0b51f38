"""What `precision="auto"` costs on a CPU, and whether it holds its contract where float32 ends.

Random rows hide the cost, since they are never redone. So this trains features first.
"""

import argparse
import collections
import functools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import threadpoolctl
import torch

import ctrlfast as cf
from bench import baselines, hard_terms, report, timing
from ctrlfast import _native
from ctrlfast._diagnostics.reports import microseconds
from ctrlfast._rates import native
from ctrlfast.torch import MCR2Loss

PARTS = ("trained", "redone", "hard")
TIMED_STEPS = (30, 300, 900)


def trained_features(mnist: Path, eps_sq: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """Batches of 1,000 unit rows of 128 that a two-layer network gives at `TIMED_STEPS`."""
    X, y = map(torch.from_numpy, cf.datasets.load_mnist(mnist))
    torch.manual_seed(0)
    layers = torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 128)
    network, loss = torch.nn.Sequential(*layers), MCR2Loss(eps_sq=eps_sq)
    optimiser, batches = torch.optim.Adam(network.parameters(), 1e-3), []
    for step in range(max(TIMED_STEPS) + 1):
        rows = torch.randint(len(X), (1000,))
        Z = torch.nn.functional.normalize(network(X[rows]))
        if step in TIMED_STEPS:
            batches.append((Z.detach().numpy(), y[rows].numpy()))
        optimiser.zero_grad()
        loss(Z, y[rows]).backward()
        optimiser.step()
    return batches


def _reduction(Z: np.ndarray, y: np.ndarray, eps_sq: float, **options: str) -> functools.partial:
    return functools.partial(cf.rate_reduction, Z, y, eps_sq=eps_sq, return_grad=True, **options)


def _error(gradient: np.ndarray, Z: np.ndarray, y: np.ndarray, eps_sq: float) -> float:
    exact = _reduction(Z.astype(np.float64), y, eps_sq, backend="reference")()[1]
    return float(np.linalg.norm(gradient - exact) / np.linalg.norm(exact))


def _terms_redone(Z: np.ndarray, y: np.ndarray, eps_sq: float) -> int:
    """A term was redone if its gradient is as accurate as float64 makes it."""
    rate = functools.partial(cf.coding_rate, eps_sq=eps_sq, return_grad=True)
    count = 0
    for rows in Z, *(Z[y == j] for j in np.unique(y)):
        exact = rate(rows.astype(np.float64))[1]
        count += np.linalg.norm(rate(rows)[1] - exact) < hard_terms.FLOAT64_ERROR * np.linalg.norm(
            exact
        )
    return count


def _trained_step(Z: np.ndarray, y: np.ndarray, eps_sq: float) -> list[float]:
    calls = [_reduction(Z, y, eps_sq, precision=name) for name in ("float32", "auto")]
    calls += [functools.partial(call, return_grad=False) for call in calls]
    forced, auto, forced_value, auto_value = timing.in_turns(calls, budget=0.02, turns=15)
    error = _error(calls[1]()[1], Z, y, eps_sq)
    return [_terms_redone(Z, y, eps_sq), auto / forced, auto_value / forced_value, error]


def trained(mnist: Path) -> str:
    """Each figure is the worst of `TIMED_STEPS`."""
    rows = []
    for eps_sq in (0.5, 0.1, 0.01):
        steps = [_trained_step(Z, y, eps_sq) for Z, y in trained_features(mnist, eps_sq)]
        count, ratio, of_value, error = np.max(steps, axis=0)
        rows.append(
            [eps_sq, f"{count:.0f} of 11", f"{ratio:.2f}×", f"{of_value:.2f}×", f"{error:.0e}"]
        )
    header = ["ε²", "Terms redone", '"auto" over "float32"', "For the value alone"]
    return report.table([*header, "Gradient error"], rows)


def _redone_row(n: int, rank: int, eps_sq: float) -> list[object]:
    rng, size = np.random.default_rng(0), n // 10
    # One subspace holds every class, so the pooled term collapses too.
    Z = rng.standard_normal((10, size, rank)) @ rng.standard_normal((10, rank, rank + 2))
    Z = Z.reshape(n, -1) @ rng.standard_normal((rank + 2, 128))
    Z = (Z / np.linalg.norm(Z, axis=1, keepdims=True)).astype(np.float32)
    y, order = np.arange(n) // size, rng.permutation(n)
    ours = _reduction(torch.from_numpy(Z[order]), torch.from_numpy(y[order]), eps_sq)

    def tuned(dtype: torch.dtype) -> functools.partial:
        rows = torch.from_numpy(Z)[None].to(dtype)
        calls = [
            functools.partial(baselines.tuned_reduction(rows, [size] * 10, eps_sq, method), rows)
            for method in baselines.METHODS
        ]
        return calls[np.argmin(timing.in_turns(calls, budget=0, turns=2))]

    calls = [ours, tuned(torch.float32), tuned(torch.float64)]
    seconds, in_float32, in_float64 = timing.in_turns(calls, budget=0.03, turns=9)
    return [
        f"{n:,}×128, rank {rank}, ε² = {eps_sq}",
        f"{_terms_redone(Z, y, eps_sq)} of 11",
        microseconds(seconds),
        f"{_error(ours()[1].numpy(), Z[order], y[order], eps_sq):.0e}",
        f"{in_float32 / seconds:.1f}×",
        f"{_error(calls[1]()[1][0].numpy(), Z, y, eps_sq):.0e}",
        f"{in_float64 / seconds:.1f}×",
    ]


def redone() -> str:
    cases = [(1000, 1, 0.001), (10_000, 1, 0.001), (10_000, 12, 0.0001), (10_000, 64, 0.00001)]
    header = ["10 collapsed classes", "Terms redone", "µs", "Gradient error"]
    header += ["Over tuned float32", "Its error", "Over tuned float64"]
    return report.table(header, [_redone_row(*case) for case in cases])


def _shim_search(seeds: range, steps: int) -> Iterator[hard_terms.Trial]:
    """Searches each route of the CUDA kernels, as `make test` builds them for the host."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from cuda_devices import ROUTES, Device, ShimMemory, shim_module

    device, share = Device(ShimMemory(), shim_module(), lambda x: x), len(seeds) // len(ROUTES)
    with mock.patch.multiple(native, _native=device.module, library_of=lambda _: device.library):
        for number, (route, settings) in enumerate(ROUTES.items()):
            device.set(**settings)
            largest_order = {"warp": 32, "block": 128}.get(route, 200)
            own = seeds[number * share : (number + 1) * share]
            yield from hard_terms.search(device, own, largest_order, 600, steps)


def _cpu_search(seeds: range, steps: int) -> Iterator[hard_terms.Trial]:
    isas = _native.cpu_isas()
    for number, isa in enumerate(reversed(isas)):
        _native.set_cpu_isa(isa)
        own = seeds[number * len(seeds) // len(isas) : (number + 1) * len(seeds) // len(isas)]
        yield from hard_terms.search(hard_terms.CpuKernels(), own, 200, 600, steps)


def hard(first: int, on_cpu: int, under_shim: int) -> str:
    """Prints the worst errors by family and route, and returns those by backend."""
    searches = {"CPU": _cpu_search(range(first, first + on_cpu), steps=100)}
    if under_shim:
        seeds = range(first + on_cpu, first + on_cpu + under_shim)
        searches["CUDA, under the host shim"] = _shim_search(seeds, steps=12)
    found: dict[str, list[tuple[bool, float, float]]] = collections.defaultdict(list)
    for backend, trials in searches.items():
        for trial in trials:
            if trial.share > 1:
                raise AssertionError(f"a term breaks the contract ({backend}): {trial}")
            for group in trial.term.family, f"route: {trial.term.route}", backend:
                found[group].append((trial.redone, trial.value_error, trial.gradient_error))

    def table(title: str, groups: Iterable[str]) -> str:
        rows = []
        for group in groups:
            redone, value, gradient = np.transpose(found[group])
            counts = f"{len(redone):,}", f"{int(sum(1 - redone)):,}"
            rows.append([group, *counts, f"{value.max():.1e}", f"{gradient.max():.1e}"])
        header = [title, "Terms", "Not redone", "Worst value error", "Worst gradient error"]
        return report.table(header, rows)

    print(table("Rows", sorted(found.keys() - searches.keys())), end="\n\n")
    return table("Kernels", searches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, metavar="FOLDER", help="MNIST's IDX files")
    parser.add_argument("--part", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--seeds", type=int, default=30_000, help="each gives 7 hard terms")
    parser.add_argument("--shim-seeds", type=int, default=0, help="the same for the CUDA kernels")
    parser.add_argument("--first-seed", type=int, default=1_000_000)
    parser.add_argument("--publish", action="store_true", help="write into docs/results.md")
    arguments = parser.parse_args()
    if "trained" in arguments.part and not arguments.mnist:
        parser.error("the part `trained` needs --mnist")
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)

    tables = {
        "trained": lambda: trained(arguments.mnist),
        "redone": redone,
        "hard": lambda: hard(arguments.first_seed, arguments.seeds, arguments.shim_seeds),
    }
    for part in arguments.part:
        text = f"One core of {report.processor()}.\n\n{tables[part]()}"
        print(text, end="\n\n", flush=True)
        if arguments.publish:
            report.publish(f"precision-{part}", text)


if __name__ == "__main__":
    main()
